"""Builds a program on the points and tangent vectors of a manifold."""

from typing import NamedTuple

import torch

from fmkernels.formula import (
    Expr,
    Result,
    field,
    get_components,
    mask,
    program,
    reduce_sum,
    stack,
    store,
    where,
)
from fmkernels.formula.rows import Pass, split_passes
from fmkernels.manifolds.geometry import ROWS, Geometry
from fmkernels.manifolds.vectors import Vector
from fmkernels.ops import validation
from fmkernels.ops.scalars import nan_where

POINT_MASK = "mask"
"""The name of the operand that selects the points of a masked program."""


class GeometrySpec(NamedTuple):
    """The properties of a manifold and its tensors that select a program."""

    geometry_type: type[Geometry]
    size: int
    dtype: torch.dtype
    counts_invalid: bool  # Whether the program counts invalid points for the host, or gives NaN for them.


class PointProgram(NamedTuple):
    passes: tuple[Pass, ...]  # There is one pass, unless the vectors are rows.
    result_count: int  # A count of invalid points is one further result.
    field_names: tuple[str, ...]
    checked_names: tuple[str, ...]  # These fields must be valid points.
    is_masked: bool


class ProgramBuilder:
    """Records the fields that a formula loads, and which of them must lie on the manifold.

    With `is_masked`, each vector that the mask excludes is replaced as it is loaded, so that padding reaches
    no value, gradient or check.
    """

    def __init__(self, spec: GeometrySpec, *, is_masked: bool = False) -> None:
        self.spec, self.is_masked = spec, is_masked
        self.geometry = spec.geometry_type(spec.size, spec.dtype)
        self.fields: list[Expr] = []
        self._invalid_flags: dict[str, Expr] = {}

    def load(self, name: str, component_shape: tuple[int, ...]) -> Vector:
        self.fields.append(field(name, component_shape))
        return self.geometry.vector_type(get_components(self.fields[-1]))

    def load_point(self, name: str, *, is_checked: bool = True) -> Vector:
        x = self.load(name, self.geometry.point_shape)
        if self.is_masked:
            x = x.select(mask(POINT_MASK), self.geometry.make_placeholder())
        if is_checked and self.geometry.has_constraint:
            self._invalid_flags[name] = self.geometry.is_invalid(x)
        return x

    def load_tangent(self, name: str) -> Vector:
        return self.load(name, self.geometry.tangent_shape).apply(self.apply_mask)

    def apply_mask(self, value: Expr) -> Expr:
        return where(mask(POINT_MASK), value) if self.is_masked else value

    def _count_invalid(self) -> Expr:
        return Vector(self._invalid_flags.values()).sum()

    def propagate_invalid(self, value: Expr) -> Expr:
        """Returns `value`, or NaN where a point is invalid, unless the host raises an error for that."""
        if self.spec.counts_invalid or not self._invalid_flags:
            return value
        return value + nan_where(self._count_invalid())

    def store(
        self, vector: Vector, component_shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Result[Expr]:
        """Stores `vector` in the layout of the first field."""
        validation.check_dtype(dtype)
        components = vector.apply(self.propagate_invalid).components
        value = stack(components) if component_shape else components[0]
        return store(value, self.fields[0], dtype, component_shape)

    def store_point(self, x: Vector, dtype: torch.dtype) -> Result[Expr]:
        validation.check_dtype(dtype)
        return self.store(self.geometry.prepare_rounding(x, dtype), self.geometry.point_shape, dtype)

    def store_tangent(self, u: Vector, dtype: torch.dtype | None = None) -> Result[Expr]:
        return self.store(u, self.geometry.tangent_shape, dtype)

    def build(self, name: str, *results: Result[Expr]) -> PointProgram:
        has_count = self.spec.counts_invalid and self._invalid_flags
        counts = [reduce_sum(self._count_invalid())] if has_count else []
        whole = program(*results, *counts, name=name, checked=self.fields)
        passes = split_passes(whole) if self.spec.size == ROWS else (Pass(whole, (), ()),)
        field_names = tuple(x.args[0] for x in self.fields)
        return PointProgram(passes, len(results), field_names, tuple(self._invalid_flags), self.is_masked)
