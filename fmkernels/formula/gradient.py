"""Reverse-mode differentiation of a program, into another program."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fmkernels.formula.expression import (
    Expr,
    coefficient,
    cos,
    field,
    get_components,
    hypot,
    less,
    round_to_integer,
    sin,
    stack,
    to_expr,
    where,
)
from fmkernels.formula.graph import Program, Result, ResultKind, get_input, program, to_expressions

SHAPE_REFERENCE = "shape_reference"
"""A field that gives only the shape, for a gradient that reads no field."""


class GradientSpec(NamedTuple):
    """An input that requires a gradient, and the kind and dtype of the result that holds it."""

    name: str
    kind: ResultKind
    dtype: str


# From (the node's gradient, the node, its arguments) to each argument's gradient. Each rule multiplies by
# coefficients before fields, so that most of the work is done once for a row.
_VJP_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda grad, out, a, b: (grad, grad),
    "sub": lambda grad, out, a, b: (grad, -grad),
    "mul": lambda grad, out, a, b: (2 * grad * a, None) if a is b else (grad * b, a * grad),
    "fma": lambda grad, out, a, b, c: (*_VJP_RULES["mul"](grad, out, a, b), grad),
    "div": lambda grad, out, a, b: (grad / b, -(grad / b) * out),
    "sqrt": lambda grad, out, a: (0.5 * grad / out,),
    "hypot": lambda grad, out, a, b: (grad * (a / out), grad * (b / out)),
    "abs": lambda grad, out, a: (grad * (less(0, a) - less(a, 0)),),
    "min": lambda grad, out, a, b: (where(1 - less(b, a), grad), where(less(b, a), grad)),
    "where": lambda grad, out, condition, a: (None, where(condition, grad)),
    "propagate_nan": lambda grad, out, a, t: (grad, None),
    "sin": lambda grad, out, a: (grad * cos(a),),
    "cos": lambda grad, out, a: (-grad * sin(a),),
    "atan2": lambda grad, out, y, x: _differentiate_atan2(grad, y, x),
    "log1p": lambda grad, out, a: (grad / (1 + a),),
    "expm1": lambda grad, out, a: (grad * (out + 1),),
    "remainder": lambda grad, out, a, b: (grad, grad * round_to_integer((out - a) / b)),
    "less": lambda grad, out, a, b: (None, None),
    "round": lambda grad, out, a: (None,),
    "detach": lambda grad, out, a: (None,),
}


def _differentiate_atan2(grad: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
    radius = hypot(y, x)
    return (grad / radius) * (x / radius), -(grad / radius) * (y / radius)


def _sort_topologically(roots: Sequence[Expr]) -> list[Expr]:
    ordered: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in ordered:
            for arg in expr.args:
                if isinstance(arg, Expr):
                    visit(arg)
            ordered[expr] = None

    for root in roots:
        visit(root)
    return list(ordered)


def _get_adjoint_key(expr: Expr) -> Expr | tuple[str, int]:
    """An input, or one of its components, is identified by its name, since several nodes may read it."""
    if expr.op == "component":
        return expr.args[0].args[0], int(expr.args[1].args[0])
    return (expr.args[0], 0) if expr.op == "input" else expr


def _backpropagate(
    results: list[Result[Expr]], grad_output_names: dict[int, str], inputs: list[Expr]
) -> list[Expr]:
    """Returns the gradient of each of `inputs`: a `stack` for a vector field."""
    adjoints: dict[Expr | tuple[str, int], Expr] = {}

    def accumulate(expr: Expr, grad: Expr) -> None:
        key = _get_adjoint_key(expr)
        adjoints[key] = adjoints[key] + grad if key in adjoints else grad

    def get_gradient(expr: Expr) -> Expr:
        components = [adjoints.get(_get_adjoint_key(x), to_expr(0)) for x in get_components(expr)]
        return stack(components) if expr.args[2] else components[0]

    roots = [results[index] for index in grad_output_names]
    values = [root.value / coefficient(root.divisor) if root.divisor else root.value for root in roots]
    for root, value, name in zip(roots, values, grad_output_names.values()):
        grad_output = field(name, root.component_shape) if root.kind == "store" else coefficient(name)
        components = value.args if root.component_shape else [value]
        for component, component_grad in zip(components, get_components(grad_output)):
            accumulate(component, component_grad)
    for expr in reversed(_sort_topologically(values)):
        if expr in adjoints and expr.op in _VJP_RULES:
            for arg, grad in zip(expr.args, _VJP_RULES[expr.op](adjoints[expr], expr, *expr.args)):
                if grad is not None:
                    accumulate(arg, grad)
    return [get_gradient(expr) for expr in inputs]


def _build_gradient_results(
    gradients: list[Expr], specs: tuple[GradientSpec, ...], inputs: list[Expr]
) -> list[Result[Expr]]:
    loaded = [expr.args for expr in _sort_topologically(gradients) if expr.op == "input"]
    fields = [name for name, role, _ in loaded if role == "field"] or [SHAPE_REFERENCE]
    return [
        Result(spec.kind, value, spec.dtype, spec.name if spec.name in fields else fields[0], "", x.args[2])
        for spec, value, x in zip(specs, gradients, inputs)
    ]


@functools.cache
def get_grad_output_names(forward: Program) -> tuple[str, ...]:
    """Returns an input name for the gradient of each result, distinct from the program's input names."""
    prefix = "grad_output"
    while any(name.startswith(prefix) for name in forward.roles):
        prefix = f"grad_{prefix}"
    return tuple(f"{prefix}_{index}" for index in range(len(forward.results)))


@functools.cache
def differentiate(
    forward: Program,
    result_indices: tuple[int, ...],
    specs: tuple[GradientSpec, ...],
    *,
    include_forward_outputs: bool = False,
) -> Program:
    """Builds the program that backpropagates from the results at `result_indices` to the inputs in `specs`.

    With `include_forward_outputs`, it returns the results of `forward` first.
    """
    results, names = to_expressions(forward), get_grad_output_names(forward)
    inputs = [get_input(forward, spec.name) for spec in specs]
    values = _backpropagate(results, {index: names[index] for index in result_indices}, inputs)
    gradients = _build_gradient_results(values, specs, inputs)
    if not include_forward_outputs:
        return program(*gradients, name=f"{forward.name}_backward")
    checked = [get_input(forward, name) for name in forward.roles]
    return program(*results, *gradients, name=f"{forward.name}_forward", checked=checked)
