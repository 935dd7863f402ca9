"""Adds the partial sums of a kernel's blocks: in float64, in a fixed order, and without atomics."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels._torch_compat import get_allocator
from fmkernels.backends.layout import OperandSpec
from fmkernels.backends.triton.launcher import Launcher

NUMBER = OperandSpec("number")


@triton.jit(
    do_not_specialize=["total_count", "partial_count", "chunk_count", "divisor_stride"],
    do_not_specialize_on_alignment=["partials_ptr", "sums_ptr", "divisor"],
)
def reduce_partials_kernel(
    partials_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    divisor: tl.tensor,
    divisor_stride: tl.int64,
    total_count: tl.int32,
    partial_count: tl.int32,
    chunk_count: tl.int32,
    IS_DIVISOR_POINTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums chunks of COLUMNS in each row of [total_count, partial_count] into [total_count, chunk_count]."""
    chunk = tl.program_id(0) % chunk_count
    row = (tl.program_id(0) // chunk_count).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = chunk * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row[:, None] < total_count) & (column < partial_count)
    partials = tl.load(partials_ptr + row[:, None] * partial_count + column, mask=mask, other=0.0)
    if IS_DIVISOR_POINTER:
        divisors = tl.load(divisor + row * divisor_stride, mask=row < total_count).to(tl.float32)
    else:
        divisors = tl.full((ROWS,), divisor, tl.float32)
    sums = tl.sum(partials.to(tl.float64), axis=1) / tl.where(divisors != 0, divisors, 1.0)
    tl.store(sums_ptr + row * chunk_count + chunk, tl.where(divisors != 0, sums, 0.0), mask=row < total_count)


class PartialsReduction:
    """Reduces [total_count, partial_count] to [total_count], with one launch for each level of a tree.

    The first level divides by `divisor`, and gives 0 where that is 0.
    """

    def __init__(
        self,
        total_count: int,
        partial_count: int,
        per_sample: bool,
        device: torch.device,
        divisor: OperandSpec = NUMBER,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dtype, self.divisor, self.has_divisor_tensor = dtype, divisor, divisor.kind == "tensor"
        size = total_count * partial_count
        self.allocate_partials = functools.partial(get_allocator(device), (size,), (1,), dtype)
        rows, columns = (64, 32) if partial_count <= 32 and per_sample else (1, 4096)
        chunk_count = -(-partial_count // columns)
        sizes = (*divisor.strides, 0)[0], total_count, partial_count, chunk_count
        program_count = -(-total_count // rows) * chunk_count
        constants = *sizes, self.has_divisor_tensor, rows, columns
        self.launcher = Launcher(reduce_partials_kernel, program_count, constants, warp_count=8)
        self.next_level = None
        if chunk_count > 1:
            self.next_level = PartialsReduction(
                total_count, chunk_count, per_sample, device, NUMBER, torch.float64
            )

    def precompile(self) -> None:
        dtypes = self.dtype, torch.float64 if self.next_level else torch.float32
        self.launcher.precompile((*dtypes, self.divisor.dtype if self.has_divisor_tensor else 1.0))
        if self.next_level:
            self.next_level.precompile()

    def reduce(self, partials: Tensor, totals: Tensor, divisor: Tensor | float = 1.0) -> None:
        sums = totals if self.next_level is None else self.next_level.allocate_partials()
        if isinstance(divisor, Tensor):
            self.launcher.launch((partials, sums, divisor))
        else:
            self.launcher.launch((partials, sums), (float(divisor),))
        if self.next_level is not None:
            self.next_level.reduce(sums, totals)
