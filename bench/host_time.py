"""Measures the Triton backend's host cost without a GPU: `python -m bench.host_time`.

CPU tensors go through the real launch path to a mock driver, whose launch does nothing. The baselines are
the torch ops that a call replaces, on tensors so small that their time is all dispatch and allocation.
"""

import argparse
import json
import os
import tempfile
import time

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from triton.runtime.jit import JITFunction

import fmkernels as fm
from bench.measure import measure_wall_time
from bench.report import format_table
from tests.helpers.mock_gpu import install_mock_gpu_driver

CPU = torch.device("cpu")


def build_calls(shape, dtype=torch.float32):
    """Returns our call and its baseline, by operation."""
    data, given_noise, pred = (torch.randn(shape, dtype=dtype) for _ in range(3))
    pred.requires_grad_()
    t, noise = torch.rand(shape[0]), fm.lazy_noise(data)

    def compute_loss():
        return fm.flow_matching_loss(pred, noise, data, t)

    def compute_eager_loss():
        return F.mse_loss(pred, data - given_noise)

    def run_eager_solve():
        x = data
        for step in range(50):
            torch.full((len(x),), step / 50)
            x = x + 0.02 * x
        return x

    return {
        "sample_time": (lambda: fm.sample_time(shape[0]), lambda: torch.rand(shape[0])),
        "interpolate": (
            lambda: fm.interpolate(noise, data, t),
            lambda: torch.lerp(torch.randn_like(data), data, t.view(-1, 1).to(dtype)),
        ),
        "loss": (compute_loss, compute_eager_loss),
        "loss and gradient": (
            lambda: torch.autograd.grad(compute_loss(), pred),
            lambda: torch.autograd.grad(compute_eager_loss(), pred),
        ),
        "guided Euler step": (
            lambda: fm.euler_step(data, given_noise, 0.02, uncond=data, guidance=3.5),
            lambda: torch.add(data, torch.lerp(data, given_noise, 3.5), alpha=0.02),
        ),
        "50 Euler steps": (lambda: fm.sample(lambda x, t: x, data, steps=50), run_eager_solve),
    }


def count_events(call, launched_kernels):
    """Returns the kernels, JIT entries, top-level torch ops and allocations of a repeated call."""
    call()
    launched_kernels.clear()
    run_jit, jit_calls = JITFunction.run, []
    JITFunction.run = lambda *args, **kwargs: jit_calls.append(None) or run_jit(*args, **kwargs)
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            call()
    finally:
        JITFunction.run = run_jit
    torch_ops = [
        event.name.removeprefix("aten::")
        for event in profiler.events()
        if event.name.startswith("aten::") and not getattr(event.cpu_parent, "name", "").startswith("aten::")
    ]
    memory_events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    return {
        "kernels": [kernel.name for kernel in launched_kernels],
        "jit_calls": len(jit_calls),
        "torch_ops": torch_ops,
        "allocations": sum(event.nbytes() > 0 for event in memory_events),
    }


def measure_cold_compilation():
    """Returns the seconds that the first call of the bf16 training ops takes, with an empty Triton cache."""
    calls = build_calls((8, 4096 * 64), torch.bfloat16)
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        calls["interpolate"][0](), calls["loss and gradient"][0]()
        seconds = time.perf_counter() - start
    del os.environ["TRITON_CACHE_DIR"]
    return seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("--counts", action="store_true", help="print each call's event counts as JSON")
    if parser.parse_args().counts:
        launched = []
        install_mock_gpu_driver("sm_90", lambda kernel, grid, arguments: launched.append(kernel))
        shapes = {"one block": (64, 2), "many blocks": (64, 1024)}
        counts = {
            size: {name: count_events(ours, launched) for name, (ours, _) in build_calls(shape).items()}
            for size, shape in shapes.items()
        }
        return print(json.dumps(counts))
    install_mock_gpu_driver("sm_90")
    print(f"First call of the training ops, compiling for sm_90: {measure_cold_compilation():.2f} s\n")
    rows = []
    for name, calls in build_calls((8, 2)).items():
        calls[0]()
        ours, baseline = (measure_wall_time(call, CPU, 0.5) for call in calls)
        rows.append([name, f"{ours * 1e6:.1f}", f"{baseline * 1e6:.1f}", f"{baseline / ours:.2f}x"])
    print(format_table(["Operation", "Ours, us", "torch ops, us", "Speedup"], rows))


if __name__ == "__main__":
    with fm.use_backend("triton"):
        main()
