"""Partitions an iteration space into blocks and tiles, which csrc/elementwise/kernel.h defines."""

import math
from typing import NamedTuple

import torch

from fmkernels.backends.layout import IterationSpace, KernelSpec

LONG_ROW_LENGTH = 512
"""The interpreter gets a tile for each row of at least this length, so that its coefficients are uniform."""

_MAX_CHUNK_SIZE = 128
"""The interpreter's chunk size with AVX-512. It is a multiple of that of each other instruction set."""

_LINE_SIZE = 16
_GRAIN_SIZE = 32768  # kGrainSize of csrc/elementwise/kernel.cpp.

# If the batch is innermost, a block has this many samples where the batch size allows. Narrower blocks waste
# memory bandwidth, and the column accumulators of wider ones overflow the L2 cache.
_MIN_BLOCK_WIDTH, _MAX_BLOCK_WIDTH = 64, 512


class Tiling(NamedTuple):
    space: IterationSpace
    block_shape: list[int]  # An extent for each axis of `space`.
    tile_shape: list[int]  # Planes, rows and columns: the extents along its last three axes.
    is_batch_innermost: bool = False


def _choose_tile_shape(space: IterationSpace, max_tile_size: int, long_row_length: int) -> list[int]:
    """A tile has an extent above 1 along an axis only if it spans all later axes, or is being transposed."""
    plane_count, row_count, column_count = space.sizes[-3:]
    if space.transposed and row_count * column_count > max_tile_size:
        height = min(row_count, max(max_tile_size // column_count, 128 if row_count <= 128 else 64))
        if height * column_count <= max_tile_size:
            return [1, height, column_count]
        max_width = max_tile_size // height // _LINE_SIZE * _LINE_SIZE
        divisors = (x for x in range(max_width, max_width // 2, -_LINE_SIZE) if column_count % x == 0)
        return [1, height, next(divisors, max_width)]
    if column_count >= long_row_length and not space.transposed:
        return [1, 1, min(column_count, max_tile_size)]
    max_height = max_tile_size // column_count
    height_alignment = _MAX_CHUNK_SIZE // math.gcd(_MAX_CHUNK_SIZE, column_count)
    height = min(row_count, max_height // height_alignment * height_alignment or max_height)
    return [min(plane_count, max_height // height) if height == row_count else 1, height, column_count]


def choose_unbuffered_tile_size(space: IterationSpace) -> int:
    """Returns a tile size for long rows that need no staging buffer. Each thread gets as many tiles."""
    row_count, row_length = math.prod(space.sizes[:-1]), space.sizes[-1]
    tiles_per_row, thread_count = -(-row_length // _GRAIN_SIZE), torch.get_num_threads()
    if row_count * row_length > _GRAIN_SIZE and row_count * tiles_per_row < 8 * thread_count:
        multiple = thread_count // math.gcd(thread_count, row_count)
        tiles_per_row = -(-tiles_per_row // multiple) * multiple
    return -(-row_length // (tiles_per_row * _MAX_CHUNK_SIZE)) * _MAX_CHUNK_SIZE


def _prefers_batch_innermost(spec: KernelSpec) -> bool:
    """Whether iterating over the batch innermost is faster than gathering the fields that store it so."""
    fields = [x for name, x in zip(spec.names, spec.inputs) if spec.program.roles.get(name) == "field"]
    if any(field.kind == "noise" for field in fields):  # Noise is generated only in logical order.
        return False
    count = sum(0 < x.strides[0] < min(filter(None, x.strides[1:]), default=0) for x in fields if x.strides)
    # The other fields are transposed, which is vectorized only if the batch fills a vector.
    return count > 0 and (2 * count >= len(fields) or spec.shape[0] >= _LINE_SIZE)


def _choose_block_width(batch_size: int, segment_count: int, samples_per_tile: int) -> int:
    """The sample count of a block: as large as the caches allow while each thread gets a block."""
    width_per_thread = -(-batch_size * segment_count // torch.get_num_threads())
    max_width = max(min(width_per_thread, _MAX_BLOCK_WIDTH), _MIN_BLOCK_WIDTH, samples_per_tile)
    min_split_count = -(-batch_size // max_width)
    # Operands are accessed in place only if the width divides the batch size.
    divisors = (count for count in range(min_split_count, 2 * min_split_count + 1) if batch_size % count == 0)
    return -(-batch_size // next(divisors, min_split_count))


def _move_batch_innermost(tiling: Tiling, batch_axis: int, max_tile_size: int) -> Tiling:
    """Reorders `tiling` so that each column is a sample.

    A block covers the same segment of a sample as a tile of `tiling` does. So a sample has the same partial
    sums in both, and its sum is bitwise independent of the batch size and of the batch's stride.
    """
    space, batch_size = tiling.space, tiling.space.sizes[batch_axis]
    axes = [*range(batch_axis), *range(batch_axis + 1, len(space.sizes)), batch_axis]
    sizes = [space.sizes[axis] for axis in axes]
    strides = [x and tuple(x[axis] for axis in axes) for x in space.strides]
    segment_shape = [tiling.block_shape[axis] for axis in axes[:-1]]

    segment_count = math.prod(-(-size // extent) for size, extent in zip(sizes, segment_shape))
    width = _choose_block_width(batch_size, segment_count, max_tile_size // math.prod(segment_shape))
    max_height = max_tile_size // width
    if segment_shape[-1] > max_height:  # A power of two is a multiple or a divisor of the chunk size.
        tile_shape = [1, 1 << (max_height.bit_length() - 1), width]
    else:
        max_plane_count = max_height // segment_shape[-1] if segment_shape[-1] == sizes[-2] else 1
        tile_shape = [min(segment_shape[-2], max_plane_count), segment_shape[-1], width]
    reordered = space._replace(sizes=sizes, strides=strides, batch_axis=len(axes) - 1, transposed=False)
    return Tiling(reordered, [*segment_shape, width], tile_shape, is_batch_innermost=True)


def make_tiling(spec: KernelSpec, space: IterationSpace, max_tile_size: int, long_row_length: int) -> Tiling:
    """The blocks and tiles of `space`, whose batch axis it may move innermost."""
    tile_shape = _choose_tile_shape(space, max_tile_size, long_row_length)
    tiling = Tiling(space, [1] * (len(space.sizes) - 3) + tile_shape, tile_shape)
    if space.batch_axis is not None and _prefers_batch_innermost(spec):
        return _move_batch_innermost(tiling, space.batch_axis, max_tile_size)
    return tiling
