"""The time tensors that a model receives. Each call gets its own memory, which the model may write."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fmkernels.model.writes import is_traced
from fmkernels.ops import validation

_MAX_TABLE_ROWS, _MAX_TABLE_ELEMENTS = 64, 1 << 18
_MIN_TABLE_ROWS = 5  # A table costs about as much host time as four fills.
_ROW_ALIGNMENT = 4  # In elements. A compiled model copies an input that is not aligned to 16 bytes.


def get_time_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """Returns float64 if any of `tensors` is float64, and otherwise fp32."""
    return torch.float64 if torch.float64 in [tensor.dtype for tensor in tensors] else torch.float32


def to_batch_times(name: str, t: Tensor | float, like: Tensor) -> Tensor:
    """Returns the caller's time `t` in fp32 or better. A number or a scalar tensor is expanded to [B].

    The result may share memory with `t`. `ModelCall` copies it for the model.
    """
    validation.check_time_type(name, t)
    batch_shape, dtype = like.shape[:1], get_time_dtype([like])
    if not isinstance(t, Tensor):
        return torch.full(batch_shape, t, dtype=dtype, device=like.device)
    return t.to(dtype) if t.ndim else t.to(like.device, dtype).expand(batch_shape)


def _make_table(
    times: Sequence[float],
    shape: tuple[int, ...],
    row_stride: int,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, ...]:
    values = torch.tensor(times, dtype=dtype, device="cpu").to(device, non_blocking=True)
    storage = values.new_empty(capacity * row_stride)  # Its size is independent of the step count.
    table = storage.as_strided((len(times), row_stride), (row_stride, 1))
    table.copy_(values.unsqueeze_(1))
    if not shape:
        return table[:, 0].unbind()
    # The results of an unsafe split are not autograd views. torch.compile guards on the base of a view with
    # dynamic shapes, so a model would recompile for the plain times that it gets during CUDA graph capture.
    if padding := row_stride - shape[0]:
        return table.view(-1).unsafe_split_with_sizes([shape[0], padding] * len(times))[::2]
    return table.view(-1).unsafe_split(row_stride)


class TimeTensors:
    """Makes a tensor of the shape `shape`, which is [] or [B], from each time."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._planned_rows: Iterator[tuple[float, Tensor]] | None = None

    def make(self, t: Tensor | float) -> Tensor:
        """Returns a copy of a tensor `t`, or a tensor that is filled with a number `t`."""
        if self._planned_rows is not None and type(t) is float:
            for planned_time, row in self._planned_rows:
                if planned_time == t:
                    return row
        if isinstance(t, Tensor):
            return t.clone()
        return torch.full(self._shape, t, dtype=self._dtype, device=self._device)

    def plan(self, times: Sequence[float]) -> None:
        """Declares the arguments of later `make` calls in order, so that one launch fills up to 64 results.

        Those calls may skip times.
        """
        if not self._can_use_table():
            return
        row_stride = -(-max((*self._shape, 1)) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        capacity = min(_MAX_TABLE_ROWS, _MAX_TABLE_ELEMENTS // row_stride)
        if min(capacity, len(times)) >= _MIN_TABLE_ROWS:
            # A generator that referred to `self` would keep the last table until garbage collection.
            layout = self._shape, row_stride, capacity, self._dtype, self._device
            tables = (_make_table(batch, *layout) for batch in itertools.batched(times, capacity))
            self._planned_rows = zip(times, itertools.chain.from_iterable(tables))

    def _can_use_table(self) -> bool:
        # Scalar rows share one version counter, so writing one would invalidate those saved for backward.
        if is_traced() or torch.is_grad_enabled():
            return False
        # A CUDA graph would keep the address of the host memory that the times are copied from.
        device_type = self._device.type
        return device_type == "cpu" or (
            device_type == "cuda" and not torch.cuda.is_current_stream_capturing()
        )
