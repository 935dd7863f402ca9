"""Public training loops against eager PyTorch, and each loss option against the default loss."""

import functools

import torch

import fmkernels as fm
from bench.cases.core import DTYPES, assert_near, format_size
from bench.harness import OURS, Case, Target, Workload
from tests.helpers.loops import LOOPS, run_step

SHAPE = (8, 16, 128, 128)
DEFAULT_LOSS = "default loss"
SMALL_LOOPS = ("pi0", "SmolVLA")


def build_loop_workload(loop, device):
    with torch.device(device):
        tensors = loop.make_tensors()
    expected = run_step(
        loop.eager, {k: x.float() if x.is_floating_point() else x for k, x in tensors.items()}
    )

    def check_result(_, actual):
        # Where a residual is near 0, rounding the target to bf16 flips the sign of L1's gradient.
        for actual_value, expected_value in zip(actual, expected):
            error = (actual_value - expected_value).abs().mean() / expected_value.abs().mean()
            assert error < (0.02 if loop.dtype == torch.bfloat16 else 1e-4), error

    implementations = {
        OURS: lambda: run_step(loop.fused, tensors),
        "eager": lambda: run_step(loop.eager, tensors),
    }
    return Workload(implementations, check_result, 7 * tensors["data"].nbytes)


# Each takes a function that draws a uniform tensor of a given shape.
OPTIONS = {
    "cosine path": lambda rand: {"path": fm.CosinePath()},
    "polynomial path": lambda rand: {"path": fm.PolynomialPath(2)},
    "VP path": lambda rand: {"path": fm.VPPath()},
    "linear VP path": lambda rand: {"path": fm.LinearVPPath().reversed()},
    "AffinePath": lambda rand: {"path": fm.AffinePath(lambda t: t**2, lambda t: 1 - t)},
    "data prediction": lambda rand: {"prediction": "data", "weighting": "jit"},
    "score prediction": lambda rand: {"prediction": "score", "path": fm.VPPath()},
    "weight per sample": lambda rand: {"weight": rand(8)},
    "weight per pixel": lambda rand: {"weight": rand(8, 1, 128, 128)},
    "adaptive weight": lambda rand: {"weighting": "adaptive"},
    "mask per channel": lambda rand: {"mask": rand(8, 16) < 0.7},
    "mask per pixel": lambda rand: {"mask": rand(8, 1, 128, 128) < 0.7},
}


def build_option_workload(make_options, dtype, device):
    """The loss and its backward pass."""
    pred, noise, data = (torch.randn(SHAPE, device=device).to(dtype) for _ in range(3))
    tensors = pred.requires_grad_(), noise, data, fm.sample_time(SHAPE[0], device=device)
    options = {OURS: make_options(lambda *shape: torch.rand(shape, device=device)), DEFAULT_LOSS: {}}

    def run_loss(name, ops=fm):
        loss = ops.flow_matching_loss(*tensors, **options[name])
        return loss, torch.autograd.grad(loss, pred)[0]

    def check_result(name, actual):
        for actual_value, expected in zip(actual, run_loss(name, fm.reference)):
            assert_near(actual_value, expected, dtype)

    return Workload(
        {name: functools.partial(run_loss, name) for name in options}, check_result, 4 * data.nbytes
    )


CASES, TARGETS = [], []
for name, loop in LOOPS.items():
    size = format_size(loop.shape, "bf16" if loop.dtype == torch.bfloat16 else "fp32")
    CASES.append(Case(f"loop: {name}", size, ["eager"], functools.partial(build_loop_workload, loop)))
    TARGETS.append(Target(f"loop: {name}", [size], ["eager"], 1 if name in SMALL_LOOPS else 2))
for name, make_options in OPTIONS.items():
    sizes = {format_size(SHAPE, dtype_name): dtype for dtype_name, dtype in DTYPES.items()}
    CASES += [
        Case(name, size, [DEFAULT_LOSS], functools.partial(build_option_workload, make_options, x))
        for size, x in sizes.items()
    ]
    TARGETS.append(Target(name, list(sizes), [DEFAULT_LOSS], 1 / 1.25))
