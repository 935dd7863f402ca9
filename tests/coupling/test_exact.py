"""ot_permutation and assign find the optimum."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_digits

import fmkernels as fm
from bench.point_clouds import make_difficult_point_clouds
from fmkernels.backends.cpu import assign as native
from fmkernels.coupling import solvers
from tests.coupling.optimality import (
    assert_minimum_cost,
    assert_optimal,
    compute_distances,
    parametrize_solvers,
    solve_with_scipy,
)

seeds = st.integers(0, 2**31)


@parametrize_solvers
def test_worked_examples(backend):
    noise, data = torch.tensor([0.0, 10.0, 20.0]), torch.tensor([21.0, 1.0, 11.0])
    assert fm.ot_permutation(noise, data).tolist() == [2, 0, 1]
    assert (noise.tolist(), data.tolist()) == ([0, 10, 20], [21, 1, 11])
    noise, data = torch.tensor([0.0, 10.0]), torch.tensor([11.0, 1.0])
    assert fm.ot_permutation(noise, data, groups=torch.tensor([0, 1])).tolist() == [0, 1]
    assert fm.ot_permutation(noise, data, groups=torch.tensor([7, 7])).tolist() == [1, 0]


@parametrize_solvers
@pytest.mark.parametrize("dimension", [1, 2, 3, 7, 70])
def test_difficult_point_clouds(backend, dimension):
    for noise, data in make_difficult_point_clouds(40 if backend == "reference" else 128, dimension).values():
        assert_optimal(noise, data, fm.ot_permutation(noise, data))
        cost = compute_distances(noise, data)
        assert_minimum_cost(cost, fm.assign(cost))


@pytest.mark.parametrize("size, dimension", [(500, 2), (333, 33), (70, 1100)])
def test_large_difficult_point_clouds(size, dimension):
    for noise, data in make_difficult_point_clouds(size, dimension, seed=1).values():
        assert_optimal(noise, data, fm.ot_permutation(noise, data))


def test_digits():
    data = torch.from_numpy(load_digits().data[:600]).float().reshape(-1, 1, 8, 8)
    noise = torch.randn_like(data)
    assert_optimal(noise, data, fm.ot_permutation(noise, data))


def test_no_iteration_cap():
    """A gradient of a convex function is the optimal map, so the answer is known without a slow solver."""
    noise, shuffle = torch.randn(4096, 2, dtype=torch.float64), torch.randperm(4096)
    data = noise * torch.tensor([3.0, 0.2]) + 2 * (4 * noise).tanh()
    assert torch.equal(fm.ot_permutation(noise, data[shuffle]), shuffle)


@parametrize_solvers
@pytest.mark.parametrize("dimension", [2, 40])
@pytest.mark.parametrize("scale, shift", [(1e-200, 0), (1e-20, 0), (1e20, 0), (1e200, 0), (1, 1e8)])
def test_invariance_to_translation_and_scale(backend, dimension, scale, shift):
    noise, data = torch.randn(2, 50, dimension, dtype=torch.float64)
    expected = solve_with_scipy(compute_distances(noise, data))
    assert torch.equal(fm.ot_permutation(noise, scale * data + shift), expected)
    assert torch.equal(fm.ot_permutation(scale * noise - shift, scale * data + shift), expected)


@pytest.mark.parametrize("dimension", [2, 40])
@pytest.mark.parametrize("outlier_scale", [1e4, 1e9, 1e14, 1e30])
@pytest.mark.parametrize("cloud_indices", [[0], [1], [0, 1]])
@pytest.mark.parametrize(
    "pair",
    [
        fm.ot_permutation,
        fm.reference.ot_permutation,
        partial(solvers.pair_by_matmul, native.assign, offsets=[0, 200]),
    ],
    ids=["native", "reference", "matmul"],
)
def test_inliers_stay_optimal_with_outliers(pair, dimension, outlier_scale, cloud_indices):
    noise, data = point_clouds = torch.randn(2, 200, dimension)
    point_clouds[cloud_indices, :3] *= outlier_scale
    index = pair(noise, data)
    is_inlier = (index >= 3) & (torch.arange(200) >= 3)
    assert_optimal(noise[index[is_inlier]], data[is_inlier], torch.arange(int(is_inlier.sum())))
    assert_optimal(noise, data, index)


@parametrize_solvers
@pytest.mark.parametrize("dimension", [2, 20])
@pytest.mark.parametrize("separation", [1e3, 1e6, 1e10])
def test_tight_clusters_far_apart(backend, dimension, separation):
    noise, data = torch.randn(2, 60, dimension).double() + separation * torch.randn(
        3, dimension
    ).double().repeat(20, 1)
    assert_optimal(noise, data, fm.ot_permutation(noise, data))
    assert_minimum_cost(cost := compute_distances(noise, data), fm.assign(cost))


@settings(max_examples=150)
@given(st.data(), st.integers(1, 24), st.integers(1, 6))
def test_any_points_match_scipy(data, size, dimension):
    values = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e6, 1e6, width=32))
    noise, points = torch.from_numpy(data.draw(arrays("float32", (2, size, dimension), elements=values)))
    assert_minimum_cost(compute_distances(noise, points), fm.ot_permutation(noise, points), 1e-6)


@settings(max_examples=150)
@given(st.data(), st.integers(1, 24))
def test_any_costs_match_scipy(data, size):
    values = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e100, 1e100))
    cost = torch.from_numpy(data.draw(arrays("float64", (size, size), elements=values)))
    assert_minimum_cost(cost, fm.assign(cost))


@parametrize_solvers
@pytest.mark.parametrize(
    "make_cost",
    [
        lambda n: torch.rand(n, n).bfloat16(),
        lambda n: torch.randint(-3, 3, (n, n)),
        lambda n: torch.rand(n, n) < 0.95,
        lambda n: 2**40 + torch.randint(100, (n, n)),
        lambda n: torch.outer(torch.arange(n), torch.arange(n)).float(),
        lambda n: torch.rand(n, n).masked_fill(torch.rand(n, n) < 0.7, 1e30).fill_diagonal_(1),
        lambda n: 1e30 * (1 - torch.block_diag(*torch.ones(4, n // 4, n // 4))) + torch.rand(n, n),
        lambda n: torch.randn(n, n).double().mul(30).exp(),
        lambda n: torch.rand(n, n).double() * 1e306,
        lambda n: torch.rand(n, n).double() * 1e-305,
        lambda n: torch.rand(n, 2 * n)[:, ::2].T,
    ],
)
def test_cost_dtypes_and_ranges(backend, make_cost):
    assert_minimum_cost(cost := make_cost(72), fm.assign(cost), 1e-14)


@parametrize_solvers
def test_batched_costs(backend):
    costs = torch.randn(2, 3, 17, 17)
    columns = fm.assign(costs)
    assert columns.shape == (2, 3, 17)
    for cost, assignment in zip(costs.flatten(0, 1), columns.flatten(0, 1)):
        assert_minimum_cost(cost, assignment)


@parametrize_solvers
@settings(max_examples=15)
@given(seeds, st.integers(1, 60), st.none() | st.integers(1, 5), st.none() | st.integers(1, 70))
def test_groups_and_chunks_are_paired_independently(backend, seed, size, classes, chunk):
    torch.manual_seed(seed)
    noise, data = torch.randn(2, size, 3)
    labels = torch.randint(classes or 1, (size,)) * 1000 - 1
    index = fm.ot_permutation(noise, data, groups=labels if classes else None, chunk=chunk)
    for label in labels.unique():
        for block in (labels == label).nonzero()[:, 0].split(chunk or size):
            assert torch.equal(
                index[block], block[solve_with_scipy(compute_distances(noise[block], data[block]))]
            )


def test_chunks_allow_batches_above_the_size_limit():
    noise, data = torch.randn(2, 100_001, 2)
    index = fm.ot_permutation(noise, data, chunk=64)
    assert torch.equal(index // 64, torch.arange(100_001) // 64)
    assert_optimal(noise[-33:], data[-33:], index[-33:] - (100_001 - 33))


@pytest.mark.parametrize("dimension", [3, 70])
def test_matmul_costs_ignore_autocast_and_matmul_precision(dimension):
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        for noise, data in make_difficult_point_clouds(100, dimension).values():
            with torch.autocast("cpu", torch.bfloat16):
                index = solvers.pair_by_matmul(native.assign, noise, data, [0, 40, 80, 100])
            for start in (0, 40, 80):
                block = slice(start, start + 40)
                assert_optimal(noise[block], data[block], index[block] - start)
    finally:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dimension", [2, 300])
def test_gpu_tensors(dimension):
    for noise, data in make_difficult_point_clouds(128, dimension).values():
        with torch.autocast("cuda"):
            index = fm.ot_permutation(noise.cuda(), data.cuda())
        assert index.is_cuda
        assert_optimal(noise, data, index)


def test_matches_reference():
    noise, data = torch.randn(2, 30, 2, 2)
    assert torch.equal(
        fm.reference.ot_permutation(noise, data, chunk=20), fm.ot_permutation(noise, data, chunk=20)
    )
    assert torch.equal(fm.reference.assign(cost := torch.rand(2, 9, 9)), fm.assign(cost))


@parametrize_solvers
def test_integer_costs_keep_their_low_bits(backend):
    assert fm.assign(torch.eye(2, dtype=torch.int64) + 2**60).tolist() == [1, 0]
    unsigned = torch.tensor([[2**63, 2**63 - 1], [2**63 - 1, 2**63]], dtype=torch.uint64)
    assert fm.assign(unsigned).tolist() == [1, 0]
    small, offsets = torch.randint(1000, (3, 40, 40)), torch.randint(-(2**61), 2**61, (2, 3, 40))
    columns = fm.assign(small + offsets[0, :, :, None] + offsets[1, :, None, :])
    for cost, assignment in zip(small, columns):
        assert_minimum_cost(cost, assignment, 0)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 5))
def test_any_int64_costs_match_exhaustive_search(data, size):
    near_ties = st.builds(lambda high, low: high * 2**60 + low, st.integers(-7, 7), st.integers(-3, 3))
    cost = data.draw(arrays("int64", (size, size), elements=near_ties | st.integers(-(2**63), 2**63 - 1)))

    def compute_total(columns):
        return sum(cost[range(size), columns].tolist())

    optimum = min(map(compute_total, itertools.permutations(range(size))))
    assert compute_total(fm.assign(torch.from_numpy(cost)).tolist()) == optimum
