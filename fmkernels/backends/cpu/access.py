"""Chooses how each operand is accessed within a tile, and builds the offset tables for it."""

import functools
import math
from collections.abc import Iterable

import torch

from fmkernels.backends.cpu.tiling import Tiling
from fmkernels.backends.layout import KernelSpec, Strides, get_contiguous_strides


class TileAccess:
    """`modes` names an `AccessMode` of csrc/elementwise/kernel.h for each input and then each result.

    A tile is executed as lines of `line_size` elements. An operand whose lines are contiguous is accessed in
    place, through a table of their offsets. Any other is staged through a buffer, which is much slower.
    """

    def __init__(self, spec: KernelSpec, tiling: Tiling, line_size: int) -> None:
        self.space, self.tile_shape, self.line_size = tiling.space, tiling.tile_shape, line_size
        self.operands = spec.inputs + spec.results
        self.table_indices: dict[tuple[int, ...], int] = {}
        width, indices = self.tile_shape[2], range(len(self.operands))
        # One table serves all tiles only if they have the same width.
        self.supports_tables = width >= line_size and self.space.sizes[-1] % width == 0
        # Overlapping lines would update an aliased input twice, and would make the noise noncontiguous.
        self.has_overlapping_lines = (
            width % line_size != 0
            and not any(spec.is_user_output)
            and all(operand.kind != "noise" for operand in self.operands)
            and any(self._has_indexable_rows(i) and not self.is_dense(i) for i in indices)
        )
        self.modes = [self._choose_mode(i, is_output=i >= len(spec.inputs)) for i in indices]

    def _get_tile_strides(self, index: int) -> Strides:
        """The operand's strides within a tile: 0 along an axis of extent 1."""
        strides = self.space.strides[index][-3:] or (0, 0, 0)
        return tuple(stride if extent > 1 else 0 for extent, stride in zip(self.tile_shape, strides))

    def is_dense(self, index: int, spacing: int = 1) -> bool:
        """Whether the operand's elements in a tile are in order, and `spacing` elements apart."""
        strides_by_axis = zip(
            self._get_tile_strides(index),
            get_contiguous_strides(self.tile_shape),
            get_contiguous_strides(self.space.sizes[-3:]),
        )
        return all(
            a == b * spacing == c * spacing
            for extent, (a, b, c) in zip(self.tile_shape, strides_by_axis)
            if extent > 1
        )

    def _is_broadcast_across_tiles(self, index: int) -> bool:
        """Whether consecutive tiles have the same values, so that the operand is staged only once."""
        extents = [1] * (len(self.space.sizes) - 3) + self.tile_shape
        axes = zip(self.space.strides[index], self.space.sizes, extents)
        return [stride for stride, size, extent in axes if extent < size][-1:] == [0]

    def _has_indexable_rows(self, index: int) -> bool:
        """Whether its rows are contiguous floats that are best accessed through a table of int32 offsets."""
        operand, strides = self.operands[index], self._get_tile_strides(index)
        return (
            self.supports_tables
            and operand.kind == "tensor"
            and operand.dtype != torch.bool
            and strides[2] == 1
            and sum(map(math.prod, zip(self.tile_shape, strides))) < 2**31
            and not self._is_broadcast_across_tiles(index)
        )

    def _choose_mode(self, index: int, is_output: bool) -> str:
        operand, strides = self.operands[index], self._get_tile_strides(index)
        if not is_output and operand.kind != "noise" and not any(strides):
            return "uniform"
        if operand.dtype != torch.bool and self.is_dense(index):
            return "direct"
        no_line_crosses_a_row = self.has_overlapping_lines or self.tile_shape[2] % self.line_size == 0
        if no_line_crosses_a_row and self._has_indexable_rows(index):
            return "direct"
        return "per_row" if self.supports_tables and not is_output and strides[2] == 0 else "staged"

    @functools.cached_property
    def _line_starts(self) -> list[tuple[int, int]]:
        """The (row, column) of each line's first element. Rows are numbered consecutively across planes."""
        row_count, width = self.tile_shape[0] * self.tile_shape[1], self.tile_shape[2]
        if not self.has_overlapping_lines:
            return [divmod(start, width) for start in range(0, row_count * width, self.line_size)]
        columns = [min(column, width - self.line_size) for column in range(0, width, self.line_size)]
        return [(row, column) for row in range(row_count) for column in columns]

    def _intern_table(self, offsets: Iterable[int]) -> int:
        return self.table_indices.setdefault(tuple(offsets), len(self.table_indices))

    @functools.cached_property
    def per_row_table_index(self) -> int:
        """The table for a buffer of one line per row. A line that crosses rows reads from two of them."""
        last_start_within_row = self.tile_shape[2] - self.line_size
        return self._intern_table(
            row * self.line_size + max(column - last_start_within_row, 0) for row, column in self._line_starts
        )

    def get_table_index(self, index: int, mode: str) -> int:
        """The index of the offset table that operand `index` needs in `mode`, or -1 if it needs none."""
        if mode == "per_row":
            return self.per_row_table_index
        is_strided_in_place = mode == "direct" and not self.is_dense(index)
        if mode == "uniform" or not (self.has_overlapping_lines or is_strided_in_place):
            return -1
        height = self.tile_shape[1]
        plane_stride, row_stride, _ = (
            self._get_tile_strides(index) if mode == "direct" else get_contiguous_strides(self.tile_shape)
        )
        return self._intern_table(
            row // height * plane_stride + row % height * row_stride + column
            for row, column in self._line_starts
        )
