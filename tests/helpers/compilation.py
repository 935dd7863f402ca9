"""Compiles kernels for GPUs that are absent, through the real launch code, and describes their machine code.

    (kernel,) = compile_kernels("sm_90", launch_my_kernel, head_size=64)
    assert kernel.spilled_bytes == 0

Triton's compiler cannot share a process with its interpreter, so each target has a worker process.
"""

import dataclasses
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor

import fmkernels as fm
from tests.helpers.mock_gpu import install_mock_gpu_driver

launched_kernels = []


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    shared_bytes: int
    thread_count: int
    binary: bytes = dataclasses.field(repr=False)

    def _disassemble(self, option):
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

    @functools.cached_property
    def opcodes(self):
        """The SASS instructions. After the last EXIT come only padding and the slow path of division."""
        sass = self._disassemble("-sass")
        return re.findall(r"^\s+/\*\w{4,}\*/\s+(?:@\S+ )?([\w.]+)", sass[: sass.rindex("EXIT") + 4], re.M)

    @functools.cached_property
    def resources(self):
        """The registers as REG, and the bytes of each kind of memory."""
        return {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", self._disassemble("-res-usage"))}

    @property
    def spilled_bytes(self):
        return self.resources["STACK"] + self.resources["LOCAL"]

    def count_instructions(self, *prefixes):
        return sum(opcode.startswith(prefixes) for opcode in self.opcodes)

    @property
    def wide_accesses(self):
        """The number of 128-bit loads and stores of global memory."""
        return sum(opcode.startswith(("LDG", "STG")) and ".128" in opcode for opcode in self.opcodes)

    @property
    def narrow_accesses(self):
        return self.count_instructions("LDG", "STG") - self.wide_accesses


def _start_worker(target):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    install_mock_gpu_driver(target, lambda kernel, grid, arguments: launched_kernels.append(kernel))


def _run_launches(launch):
    launched_kernels.clear()
    with fm.use_backend("triton"):
        launch()
    return [
        Kernel(x.name, x.metadata.shared, x.metadata.num_warps * x.metadata.target.warp_size, x.kernel)
        for x in dict.fromkeys(launched_kernels)
    ]


@functools.cache
def _get_worker(target):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # The workers share one import of torch, and none of Triton.
    return ProcessPoolExecutor(1, context, _start_worker, (target,))


def compile_kernels(target, launch, *args, **kwargs):
    """Returns the distinct kernels that `launch(*args, **kwargs)` launches on the mock driver of `target`.

    `launch` must be picklable, and create its own CPU tensors. Its errors are raised here, such as those for
    too much shared memory and for an invalid grid.
    """
    return _get_worker(target).submit(_run_launches, functools.partial(launch, *args, **kwargs)).result()
