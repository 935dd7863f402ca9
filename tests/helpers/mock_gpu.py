"""A mock GPU driver: CPU tensors go through the real launch code, to kernels compiled for a real target.

Triton's own `CompiledKernel` loads each kernel, and so enforces the target's shared memory and tensor memory.
The driver rejects a launch of an unloaded function, and a grid that the hardware would reject.
"""

import itertools
import types
import weakref
from typing import NamedTuple

from fmkernels import backends
from fmkernels.backends.layout import KernelSpec


class Target(NamedTuple):
    backend: str
    architecture: int | str
    warp_size: int
    shared_memory_kib: int  # The most that one block can request.


TARGETS = {
    "sm_75": Target("cuda", 75, 32, 64),
    "sm_80": Target("cuda", 80, 32, 163),
    "sm_86": Target("cuda", 86, 32, 99),
    "sm_90": Target("cuda", 90, 32, 227),
    "sm_100": Target("cuda", 100, 32, 227),
    "sm_120": Target("cuda", 120, 32, 99),
    "gfx942": Target("hip", "gfx942", 64, 64),
}
MAX_GRID = (2**31 - 1, 65_535, 65_535)


def install_mock_gpu_driver(target_name, on_launch=None, check_times_on_host=False):
    """Makes each launch call `on_launch(compiled_kernel, grid, arguments)`. The interpreter must be off."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    target, handles = TARGETS[target_name], itertools.count(1)
    loaded_kernels = {}  # A weak reference for each function handle, which is also its module's handle.
    load_kernel = CompiledKernel._init_handles

    def load_and_register_kernel(kernel):
        load_kernel(kernel)
        loaded_kernels[kernel.function] = weakref.ref(kernel)

    def load_binary(name, binary, shared_bytes, device):
        handle = next(handles)
        return handle, handle, 0, 0, 1024  # The last three are the registers, spills and most threads.

    def launch(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        if function not in loaded_kernels or (kernel := loaded_kernels[function]()) is None:
            raise RuntimeError("Triton Error [CUDA]: invalid resource handle: the module was unloaded")
        if x > MAX_GRID[0] or y > MAX_GRID[1] or z > MAX_GRID[2]:
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: {kernel.name} has the grid {x, y, z}")
        if enter_hook is not None:
            enter_hook(launch_metadata)
        if on_launch and x * y * z:
            on_launch(kernel, (x, y, z), arguments)
        if exit_hook is not None:
            exit_hook(launch_metadata)

    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1024 * TARGETS[device].shared_memory_kib},
        load_binary=load_binary,
        unload_module=lambda module: loaded_kernels.pop(module, None),
    )
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target[:3]),
        get_current_device=lambda: target_name,
        get_current_stream=len,  # A C function of the device, as the real one is.
        launcher_cls=lambda source, metadata: launch,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    CompiledKernel._init_handles = load_and_register_kernel
    if not check_times_on_host:  # As on a GPU, where reading a time would synchronize.
        KernelSpec.find_time_tensors = lambda spec: []
    get_reason = backends._get_unsupported_reason
    backends._get_unsupported_reason = lambda name, device: (
        None if name == "triton" else get_reason(name, device)
    )
