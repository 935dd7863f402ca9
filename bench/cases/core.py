"""The training ops and the guided Euler step, against eager PyTorch and torch.compile."""

import functools

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload

LARGE_SHAPES = [(128, 3, 32, 32), (8, 16, 128, 128), (4, 16, 21, 90, 160)]
SMALL_SHAPE = (512, 2)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
NOISE_DRAWN, NOISE_GIVEN = "training ops, noise drawn", "training ops, noise given"
GUIDED_STEP = "guided Euler step"


def format_size(shape, dtype_name):
    return f"{dtype_name} [{','.join(map(str, shape))}]"


def assert_near(actual, expected, dtype):
    """The tolerance admits a baseline that computes in `dtype`. A wrong formula has an error near 1."""
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < 8 * torch.finfo(dtype).eps + 1e-6, error


def interpolate_eager(noise, data, t):
    """The fewest torch ops. In bf16 this rounds t, which fmkernels does not."""
    return torch.lerp(noise, data, t.view(-1, *[1] * (data.ndim - 1)).to(data.dtype))


def draw_and_interpolate_eager(data, t):
    noise = torch.randn_like(data)
    return noise, interpolate_eager(noise, data, t)


def compute_eager_loss(pred, noise, data):
    return F.mse_loss(pred, data - noise)


def build_training_ops(shape, dtype, draws_noise, device):
    """x_t, the loss and its gradient. A network would run before the loss, so the two compile separately."""
    data, given_noise, pred = (torch.randn(shape, device=device).to(dtype) for _ in range(3))
    pred.requires_grad_()
    t = fm.sample_time(shape[0], device=device)

    def run_ours():
        noise = fm.lazy_noise(data) if draws_noise else given_noise
        x_t = fm.interpolate(noise, data, t)
        loss = fm.flow_matching_loss(pred, noise, data, t)
        return noise, x_t, loss, torch.autograd.grad(loss, pred)[0]

    def run_baseline(draw_and_interpolate, interpolate, compute_loss):
        if draws_noise:
            noise, x_t = draw_and_interpolate(data, t)
        else:
            noise, x_t = given_noise, interpolate(given_noise, data, t)
        loss = compute_loss(pred, noise, data)
        return noise, x_t, loss, torch.autograd.grad(loss, pred)[0]

    def check_result(_, result):
        noise, x_t, loss, gradient = result
        expected_x_t, target = fm.reference.sample_path(noise, data, t)
        residual = pred.detach().float() - target
        assert_near(x_t, expected_x_t, dtype)
        assert_near(loss, residual.double().square().mean(), torch.float16 if dtype.itemsize == 4 else dtype)
        assert_near(gradient, residual * (2 / data.numel()), dtype)

    eager = (draw_and_interpolate_eager, interpolate_eager, compute_eager_loss)
    implementations = {
        OURS: run_ours,
        "eager": functools.partial(run_baseline, *eager),
        "compiled": functools.partial(run_baseline, *(torch.compile(f, dynamic=False) for f in eager)),
    }
    return Workload(implementations, check_result, data.nbytes * (5 if draws_noise else 7))


def compute_eager_step(x, velocity, uncond, dt, guidance):
    return x + dt * (uncond + guidance * (velocity - uncond))


def build_guided_step(shape, dtype, device):
    x, velocity, uncond = (torch.randn(shape, device=device).to(dtype) for _ in range(3))
    dt, guidance, compiled = 0.02, 3.5, torch.compile(compute_eager_step, dynamic=False)
    implementations = {
        OURS: lambda: fm.euler_step(x, velocity, dt, uncond=uncond, guidance=guidance, dtype=dtype),
        "eager": lambda: compute_eager_step(x, velocity, uncond, dt, guidance),
        "lerp, add": lambda: torch.add(x, torch.lerp(uncond, velocity, guidance), alpha=dt),
        "compiled": lambda: compiled(x, velocity, uncond, dt, guidance),
    }
    expected = fm.reference.euler_step(x, velocity, dt, uncond=uncond, guidance=guidance)
    return Workload(implementations, lambda _, actual: assert_near(actual, expected, dtype), 4 * x.nbytes)


CASES, TARGETS = [], []
for name, dtype in DTYPES.items():
    for shape in [SMALL_SHAPE, *LARGE_SHAPES]:
        size, baselines = format_size(shape, name), ["eager", "compiled"]
        CASES += [
            Case(NOISE_DRAWN, size, baselines, functools.partial(build_training_ops, shape, dtype, True)),
            Case(NOISE_GIVEN, size, baselines, functools.partial(build_training_ops, shape, dtype, False)),
            Case(
                GUIDED_STEP,
                size,
                [*baselines, "lerp, add"],
                functools.partial(build_guided_step, shape, dtype),
            ),
        ]
    large_sizes, small_sizes = (
        [format_size(shape, name) for shape in LARGE_SHAPES],
        [format_size(SMALL_SHAPE, name)],
    )
    TARGETS += [
        Target(NOISE_DRAWN, large_sizes, ["eager", "compiled"], 4 if name == "fp32" else 6),
        Target(NOISE_GIVEN, large_sizes, ["eager"], 2),
        Target(NOISE_GIVEN, large_sizes, ["compiled"], 1.4),
        Target(GUIDED_STEP, large_sizes, ["eager"], 3),
        Target(GUIDED_STEP, large_sizes, ["lerp, add"], 1.3),
        Target(GUIDED_STEP, large_sizes, ["compiled"], 1.2),
        *(
            Target(operation, small_sizes, ["eager"], 1)
            for operation in (NOISE_DRAWN, NOISE_GIVEN, GUIDED_STEP)
        ),
    ]
