"""Geodesics and their targets, against Meta's flow_matching and the textbook formulas."""

import functools

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload

META, TEXTBOOK = "flow_matching", "eager"
MANIFOLDS = {
    "Sphere": fm.manifolds.Sphere(),
    "FlatTorus": fm.manifolds.FlatTorus(),
    "SO3": fm.manifolds.SO3(),
}


@functools.cache
def make_meta_path(name):
    from flow_matching.path import GeodesicProbPath, scheduler
    from flow_matching.utils import manifolds

    return GeodesicProbPath(scheduler.CondOTScheduler(), getattr(manifolds, name)())


def build_geodesic_workload(name, shape, device):
    path = fm.GeodesicPath(MANIFOLDS[name])
    noise, data = path.manifold.sample_uniform((2, *shape), device=device)
    t = fm.sample_time(shape[0], device=device)
    expected = fm.reference.target_velocity(noise.double(), data.double(), t.double(), path=path)

    def run_meta():
        sample = make_meta_path(name).sample(noise, data, t)
        return sample.x_t, sample.dx_t

    def check_result(_, actual):
        assert (actual[1] - expected).abs().mean() < 1e-4  # The baselines are inaccurate near an antipode.

    implementations = {
        OURS: lambda: fm.sample_path(noise, data, t, path=path),
        TEXTBOOK: lambda: fm.reference.sample_path(noise, data, t, path=path),
    }
    return Workload(implementations if name == "SO3" else {**implementations, META: run_meta}, check_result)


SHAPES = {
    "Sphere": [(100_000, 3), (512, 3), (4096, 256)],
    "FlatTorus": [(100_000, 7)],
    "SO3": [(64, 256, 4), (64, 256, 3, 3)],
}
CASES = [
    Case(
        f"geodesic and target, {name}",
        f"fp32 {list(shape)}",
        [TEXTBOOK] if name == "SO3" else [META, TEXTBOOK],
        functools.partial(build_geodesic_workload, name, shape),
    )
    for name, shapes in SHAPES.items()
    for shape in shapes
]
TARGETS = [Target("geodesic and target, Sphere", ["fp32 [100000, 3]"], [META], 3)]
