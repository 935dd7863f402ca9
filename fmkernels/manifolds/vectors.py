"""Vectors of formula expressions."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from fmkernels.formula import Expr, less, row_element, row_sum, select, sqrt
from fmkernels.formula.expression import is_constant, to_expr


def _multiply(scalar: Expr, component: Expr) -> Expr:
    """The constant zeros of a coordinate axis need no arithmetic."""
    return component if is_constant(component, 0) else scalar * component


class Vector:
    """An expression for each component. A scalar multiplies it from the right."""

    def __init__(self, components: Iterable[Expr | float]) -> None:
        self.components = tuple(map(to_expr, components))

    def __iter__(self) -> Iterator[Expr]:
        return iter(self.components)

    def apply(self, function: Callable[..., Expr], *others: "Vector") -> Self:
        """Applies `function` to the corresponding components of this vector and of `others`."""
        return type(self)(map(function, self, *others))

    def __add__(self, other: "Vector") -> Self:
        return self.apply(operator.add, other)

    def __sub__(self, other: "Vector") -> Self:
        return self.apply(operator.sub, other)

    def __mul__(self, scalar: Expr | float) -> Self:
        return self.apply(lambda component: _multiply(to_expr(scalar), component))

    def __truediv__(self, scalar: Expr) -> Self:
        return self.apply(lambda component: component / scalar)

    def sum(self) -> Expr:
        return sum(self.components[1:], self.components[0])

    def get_component(self, index: int) -> Expr:
        return self.components[index]

    def dot(self, other: "Vector") -> Expr:
        return self.apply(_multiply, other).sum()

    def cross(self, other: "Vector") -> "Vector":
        (a, b, c), (x, y, z) = self, other
        return Vector([b * z - c * y, c * x - a * z, a * y - b * x])

    def select(self, condition: Expr, otherwise: "Vector") -> Self:
        """Returns this vector where `condition` is 1, and `otherwise` where it is 0."""
        return self.apply(lambda a, b: select(condition, a, b), otherwise)


class RowVector(Vector):
    """A vector of any length, as one expression on the rows of [N, D] fields."""

    def sum(self) -> Expr:
        return row_sum(self.components[0])

    def get_component(self, index: int) -> Expr:
        return row_element(self.components[0], index)


def compute_norm(squared_norm: Expr) -> Expr:
    """Returns the square root, with a gradient of 0 at 0."""
    is_positive = less(0, squared_norm)
    return is_positive * sqrt(squared_norm + (1 - is_positive))
