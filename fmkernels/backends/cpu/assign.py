"""The native assignment solver and its cost matrices, on float32 or float64 CPU tensors."""

import torch

from fmkernels.backends.cpu import library

_GEOMETRY_KINDS = ("torus", "sphere", "rotation")


def assign(cost: torch.Tensor) -> torch.Tensor:
    """Returns the column of each row, for costs [batch, n, n]."""
    cost = cost.contiguous()
    batch_size, row_count, _ = cost.shape
    columns = torch.empty(batch_size, row_count, dtype=torch.int64, device="cpu")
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


def pair_with_conditions(
    noise: torch.Tensor, data: torch.Tensor, conditions: torch.Tensor, eligible_count: int
) -> torch.Tensor | None:
    """Pairs one block with float64 `conditions` [B, C]. Returns None if float32 cannot resolve its costs."""
    noise, data, conditions = noise.contiguous(), data.contiguous(), conditions.contiguous()
    index = torch.empty(len(data), dtype=torch.int64, device="cpu")
    is_solved = library.load().pair_with_conditions(
        library.instruction_set,
        noise.data_ptr(),
        data.data_ptr(),
        data.dtype == torch.float64,
        *data.shape,
        conditions.data_ptr(),
        conditions.shape[1],
        eligible_count,
        index.data_ptr(),
    )
    return index if is_solved else None


def compute_geodesic_costs(
    geometry: str, period: float, noise: torch.Tensor, data: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """Sums squared distances over float64 points [B, P, ...] and a mask [B, P]. The data are the rows."""
    noise, data = noise.contiguous(), data.contiguous()
    mask = None if mask is None else mask.cpu().contiguous()
    cost = data.new_empty(len(data), len(data))
    library.load().fill_geodesic_costs(
        library.instruction_set,
        _GEOMETRY_KINDS.index(geometry),
        period,
        noise.data_ptr(),
        data.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        *data.shape[:2],
        data.shape[2:].numel(),
        cost.data_ptr(),
    )
    return cost
