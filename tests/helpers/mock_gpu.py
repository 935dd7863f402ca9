"""A mock GPU driver: CPU tensors go through the real launch code, to kernels compiled for a real target."""

import types

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fmkernels import backends
from fmkernels.backends.layout import KernelSpec

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def install_mock_gpu_driver(target, on_launch=None, check_times_on_host=False):
    """Makes each launch call `on_launch(compiled_kernel, grid, arguments)`. The interpreter must be off."""

    def launch(x, y, z, stream, kernel, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        if on_launch:
            on_launch(kernel, (x, y, z), arguments)

    if not check_times_on_host:  # As on a GPU, where reading a time would synchronize.
        KernelSpec.find_time_tensors = lambda spec: []

    def load_kernel(kernel):
        kernel.function, kernel._run = kernel, launch

    driver = types.SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: target,
        utils=types.SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": 227 * 1024}),
        get_current_stream=len,  # A C function of the device, as the real one is.
    )
    triton.runtime.driver.set_active(driver)
    CompiledKernel._init_handles = load_kernel
    get_reason = backends._get_unsupported_reason
    backends._get_unsupported_reason = lambda name, device: (
        None if name == "triton" else get_reason(name, device)
    )
