"""Rewrites a program whose fields have components into one whose inputs and results are all scalars."""

import functools

from fmkernels.formula.expression import Expr, field, time
from fmkernels.formula.graph import Program, program, to_expressions


def get_component_name(name: str, index: int) -> str:
    return f"{name}.{index}"


@functools.cache
def split_components(source: Program) -> Program:
    """Returns `source` with a field for each component that is read, and a result for each one stored."""

    def rewrite(_: int, expr: Expr) -> Expr:
        if expr.op != "component":
            return expr
        vector, index = expr.args
        return field(get_component_name(vector.args[0], int(index.args[0])))

    results = [
        result._replace(value=value, like="", component_shape=())
        for result in to_expressions(source, rewrite)
        for value in (result.value.args if result.component_shape else [result.value])
    ]
    times = [time(name) for name, role in source.roles.items() if role == "time"]
    return program(*results, name=source.name, checked=times)
