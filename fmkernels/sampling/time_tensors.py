"""The time tensors that a model receives. Each call gets its own memory, which the model may write."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.model.writes import is_traced
from fmkernels.sampling.solver import Solver

_MAX_TABLE_ROWS, _MAX_TABLE_ELEMENTS = 64, 1 << 18
_MIN_TABLE_ROWS = 5  # A table costs about as much host time as four fills.
_ROW_ALIGNMENT = 4  # In elements. A compiled model copies an input that is not aligned to 16 bytes.


def _can_use_table(device: torch.device) -> bool:
    # Scalar rows share one version counter, so writing one would invalidate those saved for backward.
    if is_traced() or torch.is_grad_enabled():
        return False
    # A CUDA graph would keep the address of the host memory that the times are copied from.
    return device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())


def _make_table(
    times: Sequence[float], shape: tuple[int, ...], row_stride: int, capacity: int, options: dict
) -> tuple[Tensor, ...]:
    values = torch.tensor(times, dtype=options["dtype"], device="cpu")
    values = values.to(options["device"], non_blocking=True)
    storage = torch.empty(capacity * row_stride, **options)  # Its size is independent of the step count.
    table = storage.as_strided((len(times), row_stride), (row_stride, 1))
    table.copy_(values.unsqueeze_(1))
    if not shape:
        return table[:, 0].unbind()
    # The results of an unsafe split are not autograd views. torch.compile guards on the base of a view with
    # dynamic shapes, so a model would recompile for the plain times that it gets during CUDA graph capture.
    if padding := row_stride - shape[0]:
        return table.view(-1).unsafe_split_with_sizes([shape[0], padding] * len(times))[::2]
    return table.view(-1).unsafe_split(row_stride)


def _generate_adaptive_times(solver: Solver, shape: tuple[int, ...], options: dict) -> Iterator[Tensor]:
    while not solver.done:
        yield torch.full(shape, solver.t, **options)


def iterate_time_tensors(solver: Solver, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """A tensor of shape [] or [B] for each stage of `solver`, filled with the time of that stage.

    Those of a fixed-step solve are the rows of a table, so that one launch fills up to 64 of them.
    """
    device = solver.leaves[0].visible.device
    options: dict[str, Any] = {"dtype": solver.flow.time_dtype, "device": device}
    if solver.stages is None:
        return _generate_adaptive_times(solver, shape, options)
    row_stride = capacity = 0
    if _can_use_table(device):
        row_stride = -(-max((*shape, 1)) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        capacity = min(_MAX_TABLE_ROWS, _MAX_TABLE_ELEMENTS // row_stride)
    if min(capacity, len(solver.stages)) < _MIN_TABLE_ROWS:
        return (torch.full(shape, stage.t, **options) for stage in solver.stages)
    batches = itertools.batched([stage.t for stage in solver.stages], capacity)
    return itertools.chain.from_iterable(
        _make_table(times, shape, row_stride, capacity, options) for times in batches
    )
