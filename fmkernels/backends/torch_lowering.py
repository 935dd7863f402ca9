"""Rewrites a program into fewer PyTorch ops, since each op has a fixed cost of microseconds.

The rewritten program has these further operations, which only the reference backend runs:

| Operation | Value |
|---|---|
| `compare(a, b)` | a < b, as a boolean tensor |
| `to_float(condition, like)` | 0 or 1, in the dtype of `like` |
| `select(condition, a, b)` | `a` where the boolean `condition` is true, and elsewhere `b` |
| `fnma(a, b, c)` | c - a b |
| `max(a, b)` | the larger of the two, or NaN where `a` is NaN |
| `div_nonzero(a, b)` | a / b, for a `b` that cannot be 0 |
"""

import functools

import torch

from fmkernels.formula import Expr, Program, program
from fmkernels.formula.expression import is_constant, to_expr
from fmkernels.formula.graph import to_expressions

_ZERO = to_expr(0)


def _is_negation(expr: Expr) -> bool:
    return expr.op == "mul" and is_constant(expr.args[0], -1)


def _negate(expr: Expr) -> Expr:
    if expr.op == "constant":
        return to_expr(-expr.args[0])
    return expr.args[1] if _is_negation(expr) else Expr("mul", to_expr(-1), expr)


def _is_nonnegative(expr: Expr) -> bool:
    """Whether `expr` is a sum of squares."""
    if expr.op not in ("mul", "fma"):
        return False
    return expr.args[0] is expr.args[1] and (expr.op == "mul" or _is_nonnegative(expr.args[2]))


def _is_positive(expr: Expr, dtype: torch.dtype) -> bool:
    """Whether `expr` is positive or NaN for all inputs of `dtype`."""
    if expr.op == "constant":
        return expr.args[0] >= torch.finfo(dtype).tiny
    if expr.op == "add":
        return _is_nonnegative(expr.args[0]) and _is_positive(expr.args[1], dtype)
    if expr.op == "max":
        return expr.args[1].op == "constant" and _is_positive(expr.args[1], dtype)
    return expr.op == "sqrt" and _is_positive(expr.args[0], dtype)


def _lower_where(condition: Expr, value: Expr) -> Expr:
    if condition.op == "to_float":
        return Expr("select", condition.args[0], value, _ZERO)
    if condition.op == "sub" and is_constant(condition.args[0], 1) and condition.args[1].op == "to_float":
        return Expr("select", condition.args[1].args[0], _ZERO, value)
    return Expr("where", condition, value)


def _lower_node(expr: Expr, dtype: torch.dtype) -> Expr:
    match expr.op, expr.args:
        case "less", (a, b):
            return Expr("to_float", Expr("compare", a, b), _ZERO)
        case "where", (condition, value):
            return _lower_where(condition, value)
        case "add", (a, b) if a.op == b.op == "select" and a.args[0] is b.args[0]:
            if a.args[2] is b.args[1] is _ZERO:
                return Expr("select", a.args[0], a.args[1], b.args[2])
        case "mul", (_, value) if _is_negation(expr) and value.op == "min" and _is_negation(value.args[0]):
            return Expr("max", *map(_negate, value.args))
        case "propagate_nan", (value, t) if value is t:
            return value
        case "fma", (a, b, c) if _is_negation(a):
            return Expr("fnma", a.args[1], b, c)
        case "div", (a, b) if _is_positive(b, dtype):
            return Expr("div_nonzero", a, b)
    return expr


@functools.cache
def lower_program(source: Program, dtype: torch.dtype) -> Program:
    """Returns a program with the same results as `source`, for arithmetic in `dtype`."""
    return program(*to_expressions(source, lambda _, expr: _lower_node(expr, dtype)), name=source.name)
