"""Selects rows of [..., V] tensors of any strides by flat token index, and splits them into chunks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

CHUNK_ELEMENTS = {"cpu": 1 << 20}  # The fp32 temporaries of a chunk fit in a CPU's cache.
DEFAULT_CHUNK_ELEMENTS = 1 << 25

LOG2_E = math.log2(math.e)  # On an AMD CPU, exp2 takes half the time of exp.

type Rows = Tensor | slice
"""Flat token indices: an int64 tensor, or a slice with both bounds."""


def get_compute_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def get_chunk_row_count(logits: Tensor) -> int:
    return max(CHUNK_ELEMENTS.get(logits.device.type, DEFAULT_CHUNK_ELEMENTS) // logits.shape[-1], 1)


def find_rows(is_selected: Tensor) -> Tensor:
    """Returns the flat indices where `is_selected` is True. On a GPU this synchronizes."""
    return is_selected.flatten().nonzero()[:, 0]


def split_rows(rows: Tensor | int, max_row_count: int) -> Sequence[Rows]:
    """Splits row indices, or the range up to a row count, into the fewest chunks of nearly equal size."""
    row_count = rows if isinstance(rows, int) else len(rows)
    chunk_count = -(-row_count // max_row_count)
    bounds = [
        slice(row_count * i // chunk_count, row_count * (i + 1) // chunk_count) for i in range(chunk_count)
    ]
    return bounds if isinstance(rows, int) else [rows[chunk] for chunk in bounds]


def take_rows(values: Tensor, rows: Rows) -> Tensor:
    """Returns [n, V] rows of [..., V] values. The result may be a view, so it must not be written."""
    if values.ndim == 2 or values.is_contiguous():
        matrix = values.flatten(0, -2)
        if isinstance(rows, slice):
            return matrix[rows]
        if matrix.is_contiguous():  # For other strides, index_select may copy the whole tensor.
            return matrix.index_select(0, rows)
    if isinstance(rows, slice):
        outer_index, start = divmod(rows.start, values.shape[-2])
        if values.ndim == 3 and (stop := start + rows.stop - rows.start) <= values.shape[1]:
            return values[outer_index, start:stop]
        rows = torch.arange(rows.start, rows.stop, device=values.device)
    # Unlike torch.unravel_index, this copies nothing from the host, so a CUDA graph can capture it.
    shape = values.shape[:-1]
    return values[tuple(rows // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))]
