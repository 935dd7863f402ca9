"""Launches a compiled Triton kernel directly, without the JIT's argument binding and cache lookup."""

import functools
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import triton
from torch import Tensor

get_address = Tensor.data_ptr


class Launcher:
    """One kernel with a fixed grid and fixed trailing arguments, on the device that is current.

    The JIT specializes on the device, each argument's type, and each pointer's 16-byte alignment. The
    launcher keys on alignment. Its owner must keep the device, dtypes and tensor extents fixed, and the
    kernel must not specialize on the values of `scalars`.
    """

    def __init__(self, kernel: Any, program_count: int, constants: Sequence[Any], warp_count: int) -> None:
        self.kernel, self.program_count, self.constants = kernel, program_count, tuple(constants)
        self.options = {"num_warps": warp_count, "enable_fp_fusion": True}
        self.compiled_by_alignment: dict[object, tuple[Callable, Callable[[], int], Any, Any]] = {}

    def precompile(self, arguments: Sequence[Any]) -> None:
        """Compiles without launching. `arguments` has a dtype in place of each aligned tensor."""
        self.kernel.warmup(*arguments, *self.constants, grid=(self.program_count,), **self.options)

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float] = ()) -> None:
        addresses = [*map(get_address, tensors)]
        if 0 in addresses:
            raise ValueError("a tensor has elements but no storage: was its storage freed?")
        alignment = gcd(16, *addresses) == 16 or tuple([address % 16 == 0 for address in addresses])
        if (compiled := self.compiled_by_alignment.get(alignment)) is None:
            return self._launch_through_jit(alignment, tensors, scalars)
        run, get_stream, function, metadata = compiled
        # The three Nones are the launch metadata and the profiler's enter and exit hooks.
        run(
            self.program_count, 1, 1, get_stream(), function, metadata, None, None, None,
            *addresses, *scalars, *self.constants,
        )  # fmt: skip

    def _launch_through_jit(
        self, alignment: object, tensors: Sequence[Tensor], scalars: Sequence[float]
    ) -> None:
        compiled = self.kernel[(self.program_count,)](*tensors, *scalars, *self.constants, **self.options)
        if compiled is not None:  # Triton's interpreter compiles nothing.
            driver = triton.runtime.driver.active
            get_stream = functools.partial(driver.get_current_stream, driver.get_current_device())
            entry = compiled.run, get_stream, compiled.function, compiled.packed_metadata
            self.compiled_by_alignment[alignment] = entry
