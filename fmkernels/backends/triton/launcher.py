"""Launches a compiled Triton kernel directly, without the JIT's argument binding and cache lookup."""

import functools
import sys
from collections.abc import Callable, Sequence
from math import gcd

import triton
from torch import Tensor
from triton.compiler.compiler import CompiledKernel, max_shared_mem

get_address = Tensor.data_ptr
_runtime_knobs = triton.knobs.runtime


def get_shared_memory_limit() -> int:
    """Returns the bytes of shared memory that one program may use on the current GPU."""
    if _runtime_knobs.interpret:
        return sys.maxsize
    return max_shared_mem(triton.runtime.driver.active.get_current_device())


def _has_launch_hooks() -> bool:
    """Whether a profiler observes launches. Each knob holds a chain of hooks, one function, or None."""
    enter_hook, exit_hook = _runtime_knobs.launch_enter_hook, _runtime_knobs.launch_exit_hook
    return bool(getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook))


class Launcher:
    """One kernel with a fixed grid and fixed trailing arguments, on the device that is current.

    The JIT specializes on the device, each argument's type, and each pointer's 16-byte alignment. The
    launcher keys on alignment. Its owner must keep the device, dtypes and tensor extents fixed, and the
    kernel must not specialize on the values of `scalars`.
    """

    def __init__(
        self, kernel: triton.JITFunction, program_count: int, constants: Sequence[object], warp_count: int
    ) -> None:
        self.kernel, self.program_count, self.constants = kernel, program_count, tuple(constants)
        self.options = {"num_warps": warp_count, "enable_fp_fusion": True}
        # Each entry holds its CompiledKernel, whose destructor unloads the function.
        self.compiled_by_alignment: dict[object, tuple[CompiledKernel, Callable, Callable[[], int]]] = {}

    def precompile(self, arguments: Sequence[object]) -> CompiledKernel:
        """Compiles without launching. `arguments` has a dtype in place of each aligned tensor."""
        return self.kernel.warmup(*arguments, *self.constants, grid=(self.program_count,), **self.options)

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float] = ()) -> None:
        addresses = [*map(get_address, tensors)]
        if 0 in addresses:
            raise ValueError("a tensor has elements but no storage: was its storage freed?")
        alignment = gcd(16, *addresses) == 16 or tuple([address % 16 == 0 for address in addresses])
        if (entry := self.compiled_by_alignment.get(alignment)) is None or _has_launch_hooks():
            return self._launch_through_jit(alignment, tensors, scalars)
        compiled, run, get_stream = entry
        # The three Nones are the launch metadata and the enter and exit hooks.
        run(
            self.program_count, 1, 1, get_stream(), compiled.function, compiled.packed_metadata,
            None, None, None,
            *addresses, *scalars, *self.constants,
        )  # fmt: skip

    def _launch_through_jit(
        self, alignment: object, tensors: Sequence[Tensor], scalars: Sequence[float]
    ) -> None:
        compiled = self.kernel[(self.program_count,)](*tensors, *scalars, *self.constants, **self.options)
        if compiled is not None:  # Triton's interpreter compiles nothing.
            driver = triton.runtime.driver.active
            get_stream = functools.partial(driver.get_current_stream, driver.get_current_device())
            self.compiled_by_alignment[alignment] = compiled, compiled.run, get_stream
