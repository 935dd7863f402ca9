"""The native assignment solver, on float32 or float64 CPU tensors."""

import math
from typing import NamedTuple

import torch

from fmkernels.backends.cpu import library

_GEOMETRIES = ("euclidean", "torus", "sphere", "rotation")


class NativeFactor(NamedTuple):
    """Contiguous points [B, P, width] of one dtype, and whether each point of `data` counts [B, P]."""

    geometry: str
    period: float
    noise: torch.Tensor
    data: torch.Tensor
    mask: torch.Tensor | None


def assign(cost: torch.Tensor) -> torch.Tensor:
    """Returns the column of each row, for costs [..., n, n]."""
    cost = cost.contiguous()
    *batch_shape, row_count, _ = cost.shape
    batch_size = math.prod(batch_shape)
    columns = torch.empty(*batch_shape, row_count, dtype=torch.int64, device="cpu")
    is_double = cost.dtype == torch.float64
    library.load().assign(
        library.instruction_set, cost.data_ptr(), is_double, batch_size, row_count, columns.data_ptr()
    )
    return columns


def pair_blocks(noise: torch.Tensor, data: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    """Returns the noise index of each data row. Both are [B, D] of one dtype, split at `offsets`."""
    noise, data = noise.contiguous(), data.contiguous()
    batch_size, dimension = data.shape
    index = torch.empty(batch_size, dtype=torch.int64, device="cpu")
    is_double = data.dtype == torch.float64
    library.load().pair_blocks(
        library.instruction_set,
        noise.data_ptr(),
        data.data_ptr(),
        is_double,
        dimension,
        offsets,
        index.data_ptr(),
    )
    return index


def pair_factors(
    factors: list[NativeFactor], conditions: torch.Tensor | None, rows: range, eligible_count: int
) -> torch.Tensor | None:
    """Pairs one block of `rows`, with contiguous float64 `conditions` [B, C].

    Returns:
        Indices into the block, or None if a point may be invalid or the costs are out of the solver's range.
    """

    def get_address(tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        return tensor.data_ptr() + rows.start * tensor.stride(0) * tensor.itemsize

    descriptions = [
        (
            *(_GEOMETRIES.index(geometry), period, get_address(noise), get_address(data)),
            *(data.dtype == torch.float64, get_address(mask), *data.shape[1:]),
        )
        for geometry, period, noise, data, mask in factors
    ]
    index = torch.empty(len(rows), dtype=torch.int64, device="cpu")
    is_solved = library.load().pair_factors(
        library.instruction_set,
        descriptions,
        len(rows),
        get_address(conditions),
        0 if conditions is None else conditions.shape[1],
        eligible_count,
        index.data_ptr(),
    )
    return index if is_solved else None
