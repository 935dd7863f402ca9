"""Splits a program that contains `row_sum` into passes that the backends can run.

The fields are [N, D] rows. A row pass computes the sums that depend only on earlier ones. A scalar pass then
computes, on [N] fields, each function of those sums that a later row pass reads as a coefficient.
"""

from typing import NamedTuple

from fmkernels.formula.expression import Expr, coefficient, field, get_components
from fmkernels.formula.graph import Program, Result, program, reduce_sum, rewrite_nodes, store

PREFIX_LENGTH = 2
"""A scalar pass reads the first elements of each row as a vector field of this length."""

PREFIX_SUFFIX = "_prefix"
"""The name of that field is the name of the rows, followed by this suffix."""


class Pass(NamedTuple):
    program: Program
    input_names: tuple[str, ...]  # Fields are first.
    result_names: tuple[str, ...]  # Later passes read the results under these names.


def get_result_name(index: int) -> str:
    """Returns the name that the passes give to result `index` of the program that was split."""
    return f"result_{index}"


def _make_pass(name: str, results: dict[str, Result[Expr]], first_field: Expr) -> Pass:
    built = program(*results.values(), name=name, checked=[first_field])
    return Pass(built, tuple(sorted(built.roles, key=lambda x: built.roles[x] != "field")), tuple(results))


def _evaluate_at_column(value: Expr, column: int) -> Expr:
    """Returns `value` with each field replaced by element `column` of its rows."""
    if value.op == "input" and value.args[1] == "field":
        return get_components(field(value.args[0] + PREFIX_SUFFIX, (PREFIX_LENGTH,)))[column]
    if value.op in ("input", "constant"):
        return value
    return Expr(value.op, *(_evaluate_at_column(argument, column) for argument in value.args))


def split_passes(source: Program) -> tuple[Pass, ...]:
    """A result that depends on the fields only through row sums is stored as [N], or is summed over N."""
    nodes = source.nodes
    depths: list[int] = []  # The length of the longest chain of row sums that each node depends on.
    is_row: list[bool] = []  # Whether each node varies along a row.
    for node in nodes:
        is_reduction = node.op in ("row_sum", "row_element")
        depths.append(max((depths[i] for i in node.arguments), default=0) + is_reduction)
        is_field = source.roles.get(node.name) == "field"
        is_row.append(is_field or (not is_reduction and any(is_row[i] for i in node.arguments)))
    sums = [index for index, node in enumerate(nodes) if node.op == "row_sum"]
    row_arguments = {i for index, node in enumerate(nodes) if is_row[index] for i in node.arguments}
    scalars = [i for i in sorted(row_arguments) if depths[i] and not is_row[i]]

    # Each node is evaluated twice: as a row pass sees it, and as a scalar pass does.
    row_inputs = {i: coefficient(f"scalar_{i}") for i in scalars}
    row_values = rewrite_nodes(source, row_inputs.get)
    scalar_inputs = {i: field(f"scalar_{i}") for i in sums}

    def to_scalar(index: int, expr: Expr) -> Expr:
        if expr.op == "row_element":
            return _evaluate_at_column(expr.args[0], int(expr.args[1].args[0]))
        return scalar_inputs.get(index, expr)

    scalar_values = rewrite_nodes(source, to_scalar)

    first_row = field(next(name for name, role in source.roles.items() if role == "field"))
    passes = []
    for depth in range(max(depths) + 1):
        like = next((scalar_inputs[i] for i in sums if depths[i] == depth), first_row)
        scalar_results = {
            f"scalar_{i}": store(scalar_values[i], like)
            for i in scalars
            if depths[i] == depth and i not in sums
        }
        row_results = {
            f"scalar_{i}": reduce_sum(row_values[nodes[i].arguments[0]], per_sample=True)
            for i in sums
            if depths[i] == depth + 1
        }
        for index, result in enumerate(source.results):
            if is_row[result.value] and depth == max(depths):
                row_results[get_result_name(index)] = Result(
                    result.kind, row_values[result.value], *result[2:]
                )
            elif not is_row[result.value] and depth == depths[result.value]:
                value = scalar_values[result.value]
                is_stored = result.kind == "store"
                scalar_results[get_result_name(index)] = (
                    store(value, like) if is_stored else reduce_sum(value)
                )
        if scalar_results:
            passes.append(_make_pass(f"{source.name}_scalars", scalar_results, like))
        if row_results:
            passes.append(_make_pass(source.name, row_results, first_row))
    return tuple(passes)
