"""Exact pairing with conditions, on manifolds and with padding."""

import functools
import math

import torch
from scipy.optimize import linear_sum_assignment

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from fmkernels.manifolds import SO3, Euclidean, FlatTorus, Sphere

CONDITIONAL, GEODESIC = "pairing with conditions", "pairing on a manifold"
PLAIN, DENSE = "ours without conditions", "dense fp32 cost and scipy"


def build_conditional(size, dimension, condition_dimension, device):
    noise, residuals = torch.randn(2, size, dimension, device=device)
    conditions = torch.randn(size, condition_dimension, device=device)
    means = conditions @ torch.randn(condition_dimension, dimension, device=device)
    data = residuals + 2 * means / means.std()

    def check_result(name, index):
        assert torch.equal(index.sort().values, torch.arange(size, device=device))
        if name == OURS:  # The paired noise follows the residuals more than the conditions.
            assert (noise[index] * residuals).mean() > (noise[index] * means / means.std()).mean() / 4

    implementations = {
        OURS: lambda: fm.ot_permutation(noise, data, conditions=conditions),
        PLAIN: lambda: fm.ot_permutation(noise, data),
    }
    return Workload(implementations, check_result)


def compute_dots(noise, data):
    """Returns the inner products [points, data, noise]."""
    return data.flatten(2).transpose(0, 1) @ noise.flatten(2).permute(1, 2, 0)


def compute_torus_costs(noise, data):
    differences = data.flatten(1)[:, None] - noise.flatten(1)
    return differences.add_(math.pi).remainder_(2 * math.pi).sub_(math.pi).square_().sum(2)


MANIFOLDS = {
    "SO(3) quaternions": (
        SO3(),
        (4,),
        lambda *points: 4 * compute_dots(*points).abs_().clamp_(max=1).acos_().square_().sum(0),
    ),
    "SO(3) matrices": (
        SO3(),
        (3, 3),
        lambda *points: compute_dots(*points).sub_(1).div_(2).clamp_(-1, 1).acos_().square_().sum(0),
    ),
    "sphere": (Sphere(), (3,), lambda *points: compute_dots(*points).clamp_(-1, 1).acos_().square_().sum(0)),
    "torus": (FlatTorus(), (), compute_torus_costs),
}


def make_dense_workload(noise, data, compute_costs, **options):
    exact_cost = compute_costs(noise.double(), data.double()).cpu()
    optimum = exact_cost[linear_sum_assignment(exact_cost)].sum()

    def check_result(name, index):
        total = exact_cost[torch.arange(len(data)), torch.as_tensor(index).cpu()].sum()
        assert total - optimum <= (1e-7 if name == OURS else 1e-4) * optimum.abs()

    implementations = {
        OURS: lambda: fm.ot_permutation(noise, data, **options),
        DENSE: lambda: linear_sum_assignment(compute_costs(noise, data).cpu())[1],
    }
    return Workload(implementations, check_result)


def build_geodesic(name, size, point_count, device):
    manifold, point_shape, compute_costs = MANIFOLDS[name]
    noise, data = manifold.sample_uniform((2, size, point_count, *point_shape), device=device)
    return make_dense_workload(noise, data, compute_costs, manifold=manifold)


def build_padded(size, length, width, device):
    noise, data = torch.randn(2, size, length, width, device=device)
    mask = torch.arange(length, device=device) < torch.randint(length // 2, length, (size, 1), device=device)

    def compute_costs(noise, data):
        products = (data * mask[..., None]).flatten(1) @ noise.flatten(1).T
        return mask.to(noise.dtype) @ noise.square().sum(2).T - 2 * products

    return make_dense_workload(noise, data, compute_costs, manifold=Euclidean(), mask=mask)


GEODESIC_CASES = [
    Case(GEODESIC, f"{name}, {size} x {count}", [DENSE], functools.partial(build_geodesic, name, size, count))
    for size, count in [(256, 100), (32, 8)]
    for name in MANIFOLDS
]
GEODESIC_CASES += [
    Case(GEODESIC, f"padded, {' x '.join(map(str, sizes))}", [DENSE], functools.partial(build_padded, *sizes))
    for sizes in [(256, 100, 3), (64, 400, 80)]
]
CONDITIONAL_CASES = [
    Case(
        CONDITIONAL,
        f"{size} x {dimension}, conditions of {condition_dimension}",
        [PLAIN],
        functools.partial(build_conditional, size, dimension, condition_dimension),
    )
    for size in (256, 1024)
    for dimension, condition_dimension in [(2, 1), (2, 2), (64, 2), (64, 64), (3072, 512)]
]
CASES = GEODESIC_CASES + CONDITIONAL_CASES
TARGETS = [Target(CONDITIONAL, [case.size], [PLAIN], 0.5) for case in CONDITIONAL_CASES]
TARGETS += [
    Target(GEODESIC, [GEODESIC_CASES[0].size], [DENSE], 5),
    Target(GEODESIC, [case.size for case in GEODESIC_CASES[1:]], [DENSE], 1),
    Target(GEODESIC, [GEODESIC_CASES[0].size], [DENSE], 1, "cuda"),
    Target(CONDITIONAL, [CONDITIONAL_CASES[3].size, CONDITIONAL_CASES[4].size], [PLAIN], 0.5, "cuda"),
]
