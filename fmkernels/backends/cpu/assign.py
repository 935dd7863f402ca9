"""The native assignment solver, on float32 or float64 CPU tensors."""

import torch

from fmkernels.backends.cpu import library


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
