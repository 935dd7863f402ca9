"""Whole solves with a zero-cost model, against a plain loop, flow_matching, torchdiffeq and diffusers."""

import functools
import math

import torch

import fmkernels as fm
from bench.cases.core import DTYPES, format_size
from bench.harness import OURS, Case, Target, Workload

SHAPES = [(256, 2), (1, 16, 128, 128), (1, 16, 21, 90, 160)]
STEPS, GUIDANCE_SCALE, REVERSED = 50, 3.5, fm.LinearPath().reversed()
EULER, GUIDED, TWO_TENSORS, RK4, UNIPC = (
    f"{name}, {STEPS} steps"
    for name in (
        "Euler",
        "guided Euler",
        "Euler on two tensors",
        "RK4",
        "UniPC",
    )
)
DOPRI5 = "dopri5"
PLAIN_LOOP, TWO_SOLVES, UNFUSED_GUIDANCE = "plain loop", "two solves", "diffusers, u + w(c - u)"


def identity_model(x, t):
    """dx/dt = x costs nothing to evaluate, and the result depends on every step."""
    return x


def make_workload(implementations, expected, discretization_error=0.0):
    def check_result(name, actual):
        error = (actual.float() - expected).norm() / expected.norm()
        bf16_error = 0.01 if name in (OURS, TWO_SOLVES) else 0.25  # The other libraries keep a bf16 state.
        assert error < discretization_error + (bf16_error if actual.dtype == torch.bfloat16 else 1e-4), error

    return Workload(implementations, check_result)


def run_scheduler(scheduler, model, x, **grid):
    scheduler.set_timesteps(STEPS, device=x.device, **grid)
    scheduler.set_begin_index(0)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t), t, x, return_dict=False)[0]
    return x


def run_plain_loop(model, x):
    for index in range(STEPS):
        x = x - model(x, torch.full((len(x),), 1 - index / STEPS, device=x.device)) / STEPS
    return x


def make_euler_baselines(model, x):
    """Each imports its library on the first call, so that a missing one skips only itself."""
    endpoints, sigmas = (
        torch.tensor([1.0, 0.0], device=x.device),
        fm.time_grid(STEPS, path=REVERSED)[:-1].tolist(),
    )

    @functools.cache
    def get_solver():
        from flow_matching.solver import ODESolver

        return ODESolver(model)

    @functools.cache
    def get_scheduler():
        from diffusers import FlowMatchEulerDiscreteScheduler

        return FlowMatchEulerDiscreteScheduler()

    return {
        PLAIN_LOOP: lambda: run_plain_loop(model, x),
        "flow_matching": lambda: get_solver().sample(x, 1 / STEPS, "euler", time_grid=endpoints),
        "diffusers": lambda: run_scheduler(get_scheduler(), model, x, sigmas=sigmas),
    }


def build_euler(shape, dtype, device):
    x = torch.randn(shape, device=device).to(dtype)
    ours = {OURS: lambda: fm.sample(identity_model, x, steps=STEPS, path=REVERSED)}
    return make_workload(ours | make_euler_baselines(identity_model, x), x.float() * (1 - 1 / STEPS) ** STEPS)


def build_guided_euler(shape, dtype, device):
    """Only `sample` copies the first of two outputs, in case the second call overwrites it."""
    x, constant = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
    guidance = {"guidance": GUIDANCE_SCALE, "uncond": lambda x, t: constant}
    implementations = {
        OURS: lambda: fm.sample(identity_model, x, steps=STEPS, path=REVERSED, **guidance),
        **make_euler_baselines(lambda x, t: torch.lerp(constant, x, GUIDANCE_SCALE), x),
        # diffusers' pipelines guide with three ops. torch.lerp is the faster form.
        UNFUSED_GUIDANCE: make_euler_baselines(lambda x, t: constant + GUIDANCE_SCALE * (x - constant), x)[
            "diffusers"
        ],
    }
    fixed_point = constant.float() * (1 - 1 / GUIDANCE_SCALE)
    return make_workload(
        implementations, fixed_point + (x.float() - fixed_point) * (1 - GUIDANCE_SCALE / STEPS) ** STEPS
    )


def build_two_tensors(shape, dtype, device):
    video, audio = (torch.randn(size, device=device).to(dtype) for size in (shape, (shape[0], 8, 16)))
    solve = functools.partial(fm.sample, identity_model, steps=STEPS)
    implementations = {
        OURS: lambda: solve((video, audio))[0],
        TWO_SOLVES: lambda: (solve(video), solve(audio))[0],
    }
    return make_workload(implementations, video.float() * (1 + 1 / STEPS) ** STEPS)


def build_runge_kutta(method, shape, dtype, device):
    """dopri5 chooses its own steps, for a tolerance that the dtype can meet."""
    x, endpoints = torch.randn(shape, device=device).to(dtype), torch.tensor([0.0, 1.0], device=device)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-3
    options = {"steps": STEPS} if method == "rk4" else {"rtol": tolerance, "atol": tolerance}
    baseline_options = {"options": {"step_size": 1 / STEPS}} if method == "rk4" else options

    def run_torchdiffeq():
        from torchdiffeq import odeint

        return odeint(lambda t, x: x, x, endpoints, method=method, **baseline_options)[-1]

    implementations = {
        OURS: lambda: fm.sample(identity_model, x, method=method, **options),
        "torchdiffeq": run_torchdiffeq,
    }
    return make_workload(implementations, x.float() * math.e)


def build_unipc(shape, dtype, device):
    from diffusers import UniPCMultistepScheduler

    x = torch.randn(shape, device=device).to(dtype)
    scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    scheduler.set_timesteps(STEPS)
    times = scheduler.sigmas
    implementations = {
        OURS: lambda: fm.sample(identity_model, x, times=times, method="unipc", path=REVERSED),
        "diffusers": lambda: run_scheduler(scheduler, identity_model, x),
    }
    return make_workload(implementations, x.float() / math.e, discretization_error=2e-3)


LIBRARIES = ["flow_matching", "diffusers"]
# The operation, its builder, its shapes, the baselines of its CPU target, that speedup, and other baselines.
OPERATIONS = [
    (EULER, build_euler, SHAPES, LIBRARIES, 2, [PLAIN_LOOP]),
    (GUIDED, build_guided_euler, SHAPES, LIBRARIES, 3, [UNFUSED_GUIDANCE, PLAIN_LOOP]),
    (TWO_TENSORS, build_two_tensors, SHAPES[:2], [TWO_SOLVES], 1, []),
    (RK4, functools.partial(build_runge_kutta, "rk4"), SHAPES, ["torchdiffeq"], 3, []),
    (DOPRI5, functools.partial(build_runge_kutta, "dopri5"), SHAPES, ["torchdiffeq"], 3, []),
    (UNIPC, build_unipc, SHAPES, ["diffusers"], 6, []),
]
CASES = [
    Case(
        operation,
        format_size(shape, name),
        baselines + other_baselines,
        functools.partial(build, shape, dtype),
    )
    for operation, build, shapes, baselines, _, other_baselines in OPERATIONS
    for name, dtype in DTYPES.items()
    for shape in shapes
]
TARGETS = [
    *(
        Target(operation, [format_size(shape, name) for shape in shapes], baselines, speedup)
        for operation, _, shapes, baselines, speedup, _ in OPERATIONS
        for name in DTYPES
    ),
    *(
        Target(EULER, [format_size(shape, name) for shape in SHAPES], [PLAIN_LOOP], 1.5, "cuda")
        for name in DTYPES
    ),
]
