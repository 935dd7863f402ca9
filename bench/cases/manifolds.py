"""Geodesics, their losses and their solves, against plain PyTorch and Meta's flow_matching."""

import functools
import math

import torch
from torch.nn import functional

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from fmkernels.reference.geodesics import compute_exp

META, EAGER = "flow_matching", "eager"
MANIFOLDS = {
    "FlatTorus": fm.manifolds.FlatTorus(),
    "SO3": fm.manifolds.SO3(),
    "Sphere": fm.manifolds.Sphere(),
    "PoincareBall": fm.manifolds.PoincareBall(),
}
STEP_COUNT = 20


@functools.cache
def make_meta_path(name):
    from flow_matching.path import GeodesicProbPath, scheduler
    from flow_matching.utils import manifolds

    return GeodesicProbPath(scheduler.CondOTScheduler(), getattr(manifolds, name)())


def follow_wrapped_difference(noise, data, t):
    difference = (data - noise + math.pi) % math.tau - math.pi
    return (noise + t * difference) % math.tau, difference


def slerp(x, y, t):
    """Returns the point and the angle."""
    angle = (x * y).sum(-1, keepdim=True).clamp(-1, 1).acos()
    return (((1 - t) * angle).sin() * x + (t * angle).sin() * y) / angle.sin(), angle


def slerp_quaternions(q, p, t):
    p = torch.where((q * p).sum(-1, keepdim=True) < 0, -p, p)
    x_t, angle = slerp(q, p, t)
    axis = q[..., :1] * p[..., 1:] - p[..., :1] * q[..., 1:] - torch.linalg.cross(q[..., 1:], p[..., 1:])
    return x_t, axis * (2 * angle / angle.sin())


def slerp_vectors(x, y, t):
    x_t, angle = slerp(x, y, t)
    return x_t, ((t * angle).cos() * y - ((1 - t) * angle).cos() * x) * (angle / angle.sin())


def make_eager_path(name, shape):
    """Returns the shortest PyTorch code for x_t and the target. It is inaccurate at 0 and at an antipode."""
    if name == "PoincareBall" or (name == "SO3" and shape[-1] == 3):
        return functools.partial(fm.reference.sample_path, path=fm.GeodesicPath(MANIFOLDS[name]))
    return {"FlatTorus": follow_wrapped_difference, "SO3": slerp_quaternions, "Sphere": slerp_vectors}[name]


def make_inputs(name, shape, device):
    """Returns the path, noise, data, [B] times, and those times with data's rank."""
    manifold = MANIFOLDS[name]
    if name == "PoincareBall":
        noise, data = 0.5 * torch.rand(2, *shape, device=device) / math.sqrt(shape[-1])
    else:
        noise, data = manifold.sample_uniform((2, *shape), device=device)
    t = fm.sample_time(shape[0], device=device)
    return fm.GeodesicPath(manifold), noise, data, t, t.reshape(-1, *[1] * (len(shape) - 1))


def check_median_error(actual, expected):
    assert (actual - expected).abs().median() < 1e-4  # The baselines are inaccurate near an antipode.


def build_geodesic_workload(name, shape, device):
    path, noise, data, t, aligned_t = make_inputs(name, shape, device)
    eager_path, expected = (
        make_eager_path(name, shape),
        fm.reference.target_velocity(noise, data, t, path=path),
    )

    def run_meta():
        sample = make_meta_path(name).sample(noise, data, t)
        return sample.x_t, sample.dx_t

    implementations = {
        OURS: lambda: fm.sample_path(noise, data, t, path=path),
        EAGER: lambda: eager_path(noise, data, aligned_t),
    }
    if name == "Sphere":
        implementations[META] = run_meta
    bytes_moved = 4 * (3 * data.numel() + expected.numel())
    return Workload(implementations, lambda _, actual: check_median_error(actual[1], expected), bytes_moved)


def build_training_workload(name, shape, device):
    path, noise, data, t, aligned_t = make_inputs(name, shape, device)
    eager_path = make_eager_path(name, shape)
    pred = torch.randn(path.manifold.get_tangent_shape(shape), device=device, requires_grad=True)

    def run_ours():
        x_t = fm.interpolate(noise, data, t, path=path)
        return x_t, *torch.autograd.grad(fm.flow_matching_loss(pred, noise, data, t, path=path), pred)

    def run_eager():
        x_t, target = eager_path(noise, data, aligned_t)
        return x_t, *torch.autograd.grad(functional.mse_loss(pred, target), pred)

    expected, count = run_eager()[1], pred.numel()
    return Workload(
        {OURS: run_ours, EAGER: run_eager},
        lambda _, actual: check_median_error(count * actual[1], count * expected),
    )


def build_solve_workload(name, shape, device):
    path, noise, *_ = make_inputs(name, shape, device)
    velocity = torch.randn(path.manifold.get_tangent_shape(shape), device=device)

    def run_eager():
        x = noise
        for _ in range(STEP_COUNT):
            x = compute_exp(path.manifold, x, velocity / STEP_COUNT)
        return x

    expected = run_eager()
    implementations = {
        OURS: lambda: fm.sample(lambda x, t: velocity, noise, steps=STEP_COUNT, path=path),
        EAGER: run_eager,
    }
    return Workload(implementations, lambda _, actual: check_median_error(actual, expected))


def describe_shape(shape):
    return f"fp32 {list(shape)}"


def make_cases(operation, build, name, shapes, device_types=("cpu", "cuda"), baselines=(EAGER,)):
    return [
        Case(
            f"{operation}, {name}",
            describe_shape(shape),
            baselines,
            functools.partial(build, name, shape),
            device_types,
        )
        for shape in shapes
    ]


# The sizes run from a few thousand to a million elements.
TARGET_SHAPES = {
    "FlatTorus": [(600, 7), (32, 128, 7), (64, 256, 7), (140_000, 7)],
    "SO3": [(1000, 4), (32, 200, 4), (64, 512, 4), (250_000, 4)],
}
GEODESIC, TRAINING, SOLVE = "geodesic and target", "x_t, loss and gradient", f"{STEP_COUNT} Euler steps"
CPU, CUDA = ("cpu",), ("cuda",)
CASES = [
    *make_cases(GEODESIC, build_geodesic_workload, "FlatTorus", TARGET_SHAPES["FlatTorus"]),
    *make_cases(GEODESIC, build_geodesic_workload, "SO3", [*TARGET_SHAPES["SO3"], (64, 256, 3, 3)]),
    *make_cases(GEODESIC, build_geodesic_workload, "SO3", [(2**24, 4)], CUDA),
    *make_cases(TRAINING, build_training_workload, "SO3", [(64, 256, 4)]),
    *make_cases(SOLVE, build_solve_workload, "SO3", [(64, 256, 4)]),
    *make_cases(
        GEODESIC,
        build_geodesic_workload,
        "Sphere",
        [(512, 3), (100_000, 3), (4096, 16), (4096, 256)],
        baselines=(META, EAGER),
    ),
    *make_cases(GEODESIC, build_geodesic_workload, "PoincareBall", [(4096, 2), (4096, 64)], CPU),
    *make_cases(TRAINING, build_training_workload, "FlatTorus", [(64, 256, 7)], CPU),
    *make_cases(SOLVE, build_solve_workload, "FlatTorus", [(64, 256, 7)], CPU),
]
TARGETS = [
    *[
        Target(f"{GEODESIC}, {name}", [*map(describe_shape, shapes)], [EAGER], 3, device_type)
        for name, shapes in TARGET_SHAPES.items()
        for device_type in ("cpu", "cuda")
    ],
    Target(f"{GEODESIC}, Sphere", ["fp32 [100000, 3]"], [META], 3),
]
