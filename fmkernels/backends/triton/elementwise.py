"""Runs a program as one generated kernel, followed by the reduction of any partial sums."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from fmkernels.backends.layout import KernelSpec, make_item_getter
from fmkernels.backends.triton.codegen import KernelGenerator
from fmkernels.backends.triton.launcher import Launcher
from fmkernels.backends.triton.reduction import NUMBER, PartialsReduction


def _supports_fast_math() -> bool:
    """The approximate logarithm, sine and cosine exist only in code compiled for NVIDIA GPUs."""
    interpreted = triton.knobs.runtime.interpret
    return not interpreted and triton.runtime.driver.active.get_current_target().backend == "cuda"


def _plan_reduction(
    spec: KernelSpec, position: int, partial_count: int
) -> tuple[Callable, PartialsReduction]:
    """A getter for the divisor, if any, of the sum at `position`, and the reduction of its partial sums."""
    result = spec.program.results[position - len(spec.inputs)]
    per_sample = result.kind == "sample_sum"
    divisor_positions = [spec.names.index(result.divisor)] if result.divisor else []
    divisor = spec.inputs[divisor_positions[0]] if result.divisor else NUMBER
    reduction = PartialsReduction(
        spec.shape[0] if per_sample else 1, partial_count, per_sample, spec.device, divisor
    )
    return make_item_getter(divisor_positions), reduction


class ElementwiseKernel:
    def __init__(self, spec: KernelSpec) -> None:
        generator = KernelGenerator(spec, _supports_fast_math())
        source, operands = generator.source, spec.inputs + spec.results
        self.launcher = Launcher(
            source.compile(),
            generator.program_count,
            [*source.integers.values()],
            generator.indexing.warp_count,
        )
        self.operands = operands
        self.get_tensors = make_item_getter(generator.tensor_positions)
        self.get_scalars = make_item_getter(generator.scalar_positions)
        self.seed_positions = [i for i in generator.tensor_positions if operands[i].kind == "noise"]
        # On a GPU, checking a time would synchronize, so the kernel turns an invalid one into NaN.
        self.host_time_positions = spec.find_time_tensors() if spec.device.type == "cpu" else []
        self.reductions = [
            (position, *_plan_reduction(spec, position, partial_count))
            for position, partial_count in generator.partial_counts.items()
            if partial_count > 1
        ]

    def precompile(self) -> None:
        dtypes = [torch.int64 if x.kind == "noise" else x.dtype for x in self.operands]
        for _, _, reduction in self.reductions:
            reduction.precompile()
        scalars = [0.0 for _ in self.get_scalars(self.operands)]
        self.launcher.precompile([*self.get_tensors(dtypes), *scalars])

    def __call__(self, values: list) -> int:
        """`values` are the inputs, then the results. Returns 0, or 1 + the position of an invalid time."""
        for position in self.host_time_positions:
            if not ((values[position] >= 0) & (values[position] <= 1)).all():
                return position + 1
        arguments = values.copy()
        for position in self.seed_positions:
            arguments[position] = values[position].seed
        for position, _, reduction in self.reductions:
            arguments[position] = reduction.allocate_partials()
        self.launcher.launch(self.get_tensors(arguments), [*map(float, self.get_scalars(values))])
        for position, get_divisor, reduction in self.reductions:
            reduction.reduce(arguments[position], values[position], *get_divisor(values))
        return 0


def compile_concurrently(device: torch.device, *kernels: Any) -> None:
    """Compiles `ElementwiseKernel`s on a thread each, which shortens the first call of an op with several."""
    device_index = device.index if device.type == "cuda" else -1
    with (
        # A pool takes no work after the main thread has ended. Each kernel then compiles when it is launched.
        contextlib.suppress(RuntimeError),
        torch.cuda.device(device_index),
        ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool),
    ):
        for kernel in kernels:
            kernel.precompile()
