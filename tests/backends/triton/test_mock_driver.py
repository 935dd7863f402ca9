"""The mock driver rejects what a real one does, so the tests that use it can fail."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers.compilation import compile_kernels, launched_kernels


def store_zero(pointer):
    tl.store(pointer, 0.0)


def launch_grid(grid):
    triton.jit(store_zero)[grid](torch.empty(1))


def launch_with_shared_memory(byte_count):
    compiled = triton.jit(store_zero).warmup(torch.float32, grid=(1,))
    compiled.metadata = compiled.metadata._replace(shared=byte_count)
    compiled[1, 1, 1](torch.empty(1))


def launch_unloaded_function():
    kernel = triton.jit(store_zero)
    compiled = kernel[(1,)](torch.empty(1))
    run, function = compiled.run, compiled.function
    del compiled
    kernel.device_caches.clear()
    launched_kernels.clear()
    run(1, 1, 1, 0, function, None, None, None, None)


def test_grid_limit():
    assert compile_kernels("sm_90", launch_grid, (70_000, 65_535))
    with pytest.raises(RuntimeError, match="has the grid"):
        compile_kernels("sm_90", launch_grid, (1, 65_536))


def test_shared_memory_limit():
    assert compile_kernels("sm_75", launch_with_shared_memory, 65_536)
    with pytest.raises(Exception, match="out of resource: shared memory"):
        compile_kernels("sm_75", launch_with_shared_memory, 65_537)


def test_module_lifetime():
    with pytest.raises(RuntimeError, match="the module was unloaded"):
        compile_kernels("sm_90", launch_unloaded_function)
