"""A cached launch bypasses Triton's JIT, and must still behave as a launch through it does."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import fmkernels as fm
from fmkernels.backends.triton.launcher import Launcher
from tests.helpers.compilation import compile_kernels, launched_kernels
from tests.helpers.subprocesses import run_python

LOSS_AFTER_MAIN_THREAD = """
import threading, torch, fmkernels as fm
from tests.helpers.mock_gpu import install_mock_gpu_driver

def run_loss():
    threading.main_thread().join()
    pred = torch.zeros(4, 8, requires_grad=True)
    with fm.use_backend("triton"):
        fm.flow_matching_loss(pred, pred.detach(), pred.detach(), 0.5).backward()

install_mock_gpu_driver("sm_90", lambda kernel, grid, arguments: print(kernel.name))
threading.Thread(target=run_loss).start()
"""


def store_one(pointer):
    tl.store(pointer, 1.0)


def launch_after_the_jit_drops_its_kernel():
    launcher, tensor = Launcher(triton.jit(store_one), 1, (), 1), torch.empty(1)
    launcher.launch([tensor])
    launcher.kernel.device_caches.clear()
    launched_kernels.clear()
    gc.collect()
    launcher.launch([tensor])


def launch_first_steps_in_threads():
    """Each thread compiles the same kernel, and replaces the previous one in the JIT's cache."""
    barrier, states = (
        threading.Barrier(4),
        [torch.zeros(16 * size, dtype=torch.half) for size in (1, 2, 3, 4)],
    )

    def take_step(x):
        barrier.wait()
        with fm.use_backend("triton"):
            fm.euler_step(x, x, 0.5, dtype=torch.bfloat16)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take_step, states))
        launched_kernels.clear()
        gc.collect()
        list(pool.map(take_step, states))


def check_hook_sees_each_launch(knob_name):
    x, names, hooks = torch.zeros(16), [], getattr(triton.knobs.runtime, knob_name)

    def record_launch(metadata):
        names.append(metadata.get()["name"])

    fm.euler_step(x, x, 0.5)
    hooks.add(record_launch)
    for _ in range(3):
        fm.euler_step(x, x, 0.5)
    hooks.remove(record_launch)
    fm.euler_step(x, x, 0.5)
    assert names == ["euler_step_kernel"] * 3


def test_launcher_keeps_its_kernel_loaded():
    assert [x.name for x in compile_kernels("sm_90", launch_after_the_jit_drops_its_kernel)] == ["store_one"]


def test_concurrent_first_calls_keep_their_kernels_loaded():
    assert {x.name for x in compile_kernels("sm_90", launch_first_steps_in_threads)} == {"euler_step_kernel"}


@pytest.mark.parametrize("knob_name", ["launch_enter_hook", "launch_exit_hook"])
def test_launch_hooks_see_cached_launches(knob_name):
    assert compile_kernels("sm_90", check_hook_sees_each_launch, knob_name)


def test_first_loss_compiles_after_the_main_thread_ends():
    kernel_names = run_python("-c", LOSS_AFTER_MAIN_THREAD).stdout.split()
    assert kernel_names == ["flow_matching_loss_forward_kernel", "flow_matching_loss_backward_kernel"]
