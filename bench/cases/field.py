"""The exact marginal velocity, against the dense softmax over every pair."""

import functools

import torch

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload

POINT_COUNT, DATA_COUNT = 4096, 50_000
BASELINES = ["dense softmax"]


def compute_dense_velocity(x, data, t):
    """The cheapest dense form: one matmul for the logits, without the terms that are constant in a row."""
    t = t[:, None]
    queries = torch.cat([x, -t], dim=1) * (t / (1 - t) ** 2)
    keys = torch.cat([data, data.square().sum(1, keepdim=True) / 2], dim=1)
    return ((queries @ keys.T).softmax(1) @ data - x) / (1 - t)


def build_velocity(dimension, per_sample, device):
    data = torch.randn(DATA_COUNT, dimension, device=device)
    t = (
        0.99 * torch.rand(POINT_COUNT, device=device)
        if per_sample
        else torch.full((POINT_COUNT,), 0.5, device=device)
    )
    x = fm.interpolate(torch.randn(POINT_COUNT, dimension, device=device), data[:POINT_COUNT], t)
    expected = compute_dense_velocity(x[:64].double(), data.double(), t[:64].double())

    def check_result(_, actual):
        assert (actual[:64] - expected).norm() < 2e-3 * x[
            :64
        ].norm()  # At t = 0.5 the field itself is near 0.

    implementations = {
        OURS: lambda: fm.marginal_velocity(x, data, t),
        BASELINES[0]: lambda: compute_dense_velocity(x, data, t),
    }
    return Workload(implementations, check_result)


CASES, TARGETS = [], []
for operation, per_sample in [
    ("marginal velocity, t = 0.5", False),
    ("marginal velocity, t per sample", True),
]:
    for dimension, speedup, gpu_speedup in [(2, 5, 3), (64, 3, 2)]:
        size = f"{POINT_COUNT} against {DATA_COUNT:,}, in {dimension} dimensions"
        CASES.append(
            Case(operation, size, BASELINES, functools.partial(build_velocity, dimension, per_sample))
        )
        TARGETS.append(Target(operation, [size], BASELINES, speedup))
        TARGETS.append(Target(operation, [size], BASELINES, gpu_speedup, "cuda"))
