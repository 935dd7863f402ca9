"""Symbolic elementwise arithmetic on named inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


class Expr:
    """An operation and its arguments. Division by zero gives zero, so an empty mean is 0."""

    __slots__ = ("args", "op")

    def __init__(self, op: str, *args: Any) -> None:
        """`args` is (name, role, component shape) for an input, a constant's value, or else expressions."""
        self.op = op
        self.args = args

    def __add__(self, other: Expr | float) -> Expr:
        other = to_expr(other)
        if is_constant(self, 0) or is_constant(other, 0):
            return other if is_constant(self, 0) else self
        # Fusing here, not in a backend, keeps the rounding the same in every program that shares a term.
        if other.op == "mul":
            return Expr("fma", *other.args, self)
        return Expr("fma", *self.args, other) if self.op == "mul" else Expr("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        other = to_expr(other)
        return self + -other if other.op in ("mul", "constant") else Expr("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        other = to_expr(other)
        if self.op == other.op == "constant":
            return to_expr(self.args[0] * other.args[0])
        if is_constant(self, 1) or is_constant(other, 1):
            return other if is_constant(self, 1) else self
        return Expr("mul", self, other)

    def __neg__(self) -> Expr:
        # The first factor is by convention the coefficient, which is cheaper to negate than a tensor.
        return -self.args[0] * self.args[1] if self.op == "mul" else to_expr(-1) * self

    def __truediv__(self, other: Expr | float) -> Expr:
        return Expr("div", self, to_expr(other))

    def __abs__(self) -> Expr:
        return Expr("abs", self)

    def __radd__(self, other: float) -> Expr:
        return to_expr(other) + self

    def __rsub__(self, other: float) -> Expr:
        return to_expr(other) - self

    def __rmul__(self, other: float) -> Expr:
        return to_expr(other) * self

    def __rtruediv__(self, other: float) -> Expr:
        return to_expr(other) / self


def is_constant(expr: Expr, value: float) -> bool:
    return expr.op == "constant" and expr.args[0] == value


def to_expr(value: Expr | float) -> Expr:
    """A number written in a formula is compiled in. One that varies must be a `coefficient`."""
    return value if isinstance(value, Expr) else Expr("constant", float(value))


def field(name: str, component_shape: tuple[int, ...] = ()) -> Expr:
    """Reads a floating-point tensor, or lazy noise. All of a program's fields have one shape.

    A vector field is a tensor with the further axes `component_shape`. `get_components` reads it.
    """
    return Expr("input", name, "field", component_shape)


def get_components(vector_field: Expr) -> list[Expr]:
    """Returns the components of a field in row-major order. A scalar field is its own only component."""
    if not (component_shape := vector_field.args[2]):
        return [vector_field]
    return [Expr("component", vector_field, to_expr(i)) for i in range(math.prod(component_shape))]


def stack(components: Sequence[Expr]) -> Expr:
    """Groups the components of a result, for `store`. No other operation can read the group."""
    return Expr("stack", *components)


def coefficient(name: str) -> Expr:
    """Reads a number, or a tensor aligned with the fields from the left."""
    return Expr("input", name, "coefficient", ())


def mask(name: str) -> Expr:
    """Reads a boolean coefficient as 0 or 1."""
    return Expr("input", name, "mask", ())


def time(name: str) -> Expr:
    """Reads a coefficient in [0, 1]. Any other value raises on the CPU, and reads as NaN on a GPU."""
    return Expr("input", name, "time", ())


def propagate_nan(value: Expr, t: Expr) -> Expr:
    """Returns `value`, or NaN where `t` is NaN, which exposes an invalid time that `value` does not read."""
    if value.op in ("mul", "fma"):  # Applied to the coefficient, it adds no work for each element.
        return Expr(value.op, propagate_nan(value.args[0], t), *value.args[1:])
    return Expr("propagate_nan", value, t)


def where(condition: Expr, value: Expr | float) -> Expr:
    """Returns `value` where `condition` is not zero, and elsewhere 0, even where `value` is NaN."""
    value = to_expr(value)
    return value if is_constant(value, 0) else Expr("where", condition, value)


def less(a: Expr | float, b: Expr | float) -> Expr:
    """Returns 1 where a < b, and elsewhere 0."""
    return Expr("less", to_expr(a), to_expr(b))


def minimum(a: Expr | float, b: Expr | float) -> Expr:
    """Returns the smaller of the two, or NaN where `a` is NaN."""
    return Expr("min", to_expr(a), to_expr(b))


def maximum(a: Expr | float, b: Expr | float) -> Expr:
    """Returns the larger of the two, or NaN where `a` is NaN."""
    return -minimum(-a, -b)


def select(condition: Expr, if_true: Expr | float, if_false: Expr | float) -> Expr:
    """Chooses by a `condition` that is 0 or 1. A NaN in the other value does not reach the result."""
    return where(condition, if_true) + where(1 - condition, if_false)


def detach(value: Expr) -> Expr:
    """Returns `value`, and passes no gradient to it."""
    return Expr("detach", value)


def row_sum(value: Expr) -> Expr:
    """Sums each row of [N, D] fields. A program that has one must go through `rows.split_passes`."""
    return Expr("row_sum", value)


def row_element(value: Expr, index: int) -> Expr:
    """Reads element 0 or 1 of each row of `value`, which must not depend on a `row_sum`."""
    return Expr("row_element", value, to_expr(index))


def sqrt(value: Expr) -> Expr:
    return Expr("sqrt", value)


def hypot(a: Expr, b: Expr) -> Expr:
    """Returns sqrt(a^2 + b^2), without overflow in the squares."""
    return Expr("hypot", a, b)


def round_to_integer(value: Expr) -> Expr:
    """Rounds to the nearest integer, and a tie to the even one."""
    return Expr("round", value)


def remainder(value: Expr, divisor: Expr) -> Expr:
    """Returns `value` modulo a positive `divisor`. As in torch, rounding can make it equal to `divisor`."""
    return Expr("remainder", value, divisor)


def sin(angle: Expr) -> Expr:
    return Expr("sin", angle)


def cos(angle: Expr) -> Expr:
    return Expr("cos", angle)


def atan2(y: Expr, x: Expr) -> Expr:
    return Expr("atan2", y, x)


def log1p(value: Expr) -> Expr:
    return Expr("log1p", value)


def expm1(value: Expr) -> Expr:
    return Expr("expm1", value)
