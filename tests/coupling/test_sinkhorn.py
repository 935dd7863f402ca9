"""sinkhorn_plan and sample_pairs."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmkernels as fm
from bench.point_clouds import make_difficult_point_clouds
from fmkernels.coupling.sinkhorn import compute_entropic_plan
from tests.coupling.optimality import compute_distances

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_uniform_marginals(transport_plan, tolerance):
    for axis in (0, 1):
        assert (
            transport_plan.double().sum(axis) * transport_plan.shape[1 - axis] - 1
        ).abs().max() <= tolerance


def test_small_reg_does_not_underflow():
    transport_plan = fm.sinkhorn_plan(torch.tensor([0.0, 100.0]), torch.tensor([110.0, 10.0]), reg=0.05)
    torch.testing.assert_close(transport_plan, torch.tensor([[0, 0.5], [0.5, 0]]))


def test_two_points_against_the_closed_form():
    transport_plan = fm.sinkhorn_plan(
        torch.tensor([0.0, 1.0]), torch.tensor([3.0, 4.0]), reg=0.5, tolerance=1e-9
    )
    diagonal = 0.5 / (1 + math.exp(-1 / 0.5))
    torch.testing.assert_close(
        transport_plan, torch.tensor([[diagonal, 0.5 - diagonal], [0.5 - diagonal, diagonal]])
    )


@given(st.integers(0, 2**31), st.integers(1, 30), st.integers(1, 4), st.floats(0.5, 20))
def test_transport_plan_satisfies_optimality_conditions(seed, size, dimension, reg):
    """Only the optimum has both the marginals and the form exp((f_i + g_j - cost_ij) / reg)."""
    torch.manual_seed(seed)
    noise, data = torch.randn(2, size, dimension, dtype=torch.float64)
    transport_plan = fm.sinkhorn_plan(noise, data, reg=reg, tolerance=1e-8)
    assert_uniform_marginals(transport_plan, 1e-8)
    potential_sums = reg * transport_plan.log() + compute_distances(noise, data).T
    assert (
        potential_sums - potential_sums[:1] - potential_sums[:, :1] + potential_sums[0, 0]
    ).abs().max() < 1e-9


@pytest.mark.parametrize("dimension", [2, 64])
def test_difficult_point_clouds_converge_with_defaults(dimension):
    for noise, data in make_difficult_point_clouds(48, dimension).values():
        assert_uniform_marginals(fm.sinkhorn_plan(noise, data, reg=0.1), 1.01e-4)


def test_small_reg_approaches_the_exact_pairing():
    noise, data = torch.randn(2, 20, 2, 4).bfloat16()
    transport_plan = fm.sinkhorn_plan(noise, data, reg=1e-3)
    assert transport_plan.dtype == torch.float32
    assert torch.equal(fm.sample_pairs(transport_plan), fm.ot_permutation(noise, data))


def test_rectangular_costs():
    assert_uniform_marginals(compute_entropic_plan(torch.rand(7, 12).double(), 0.05, 1e-6, 1000), 1e-6)


def test_warns_without_convergence():
    with pytest.warns(RuntimeWarning, match="not converged"):
        transport_plan = fm.sinkhorn_plan(*torch.randn(2, 50, 2), reg=0.01, max_iterations=3)
    assert transport_plan.isfinite().all()


def test_draws_follow_the_columns_and_the_seed():
    column = torch.tensor([0.0, 0.1, 0.0, 0.6, 0.3, 0.0])
    transport_plan = column[:, None] * torch.rand(20_000).add(0.1)
    index = fm.sample_pairs(transport_plan, generator=torch.Generator().manual_seed(1))
    frequencies = index.bincount(minlength=6) / 20_000
    assert torch.equal(frequencies == 0, column == 0)
    torch.testing.assert_close(frequencies, column, atol=0.015, rtol=0)
    torch.manual_seed(1)
    assert torch.equal(fm.sample_pairs(transport_plan), index)


def test_empty_batch():
    assert fm.sample_pairs(fm.sinkhorn_plan(torch.ones(0, 2), torch.ones(0, 2), reg=1)).shape == (0,)


@pytest.mark.parametrize(
    "error, message, arguments",
    [
        (ValueError, "reg must be greater than 0", {"reg": 0}),
        (ValueError, "reg must be finite", {"reg": math.nan}),
        (TypeError, "reg must be a number", {"reg": "1"}),
        (ValueError, "tolerance", {"tolerance": -1}),
        (ValueError, "max_iterations", {"max_iterations": 0}),
        (ValueError, "same shape", {"noise": torch.ones(3)}),
        (ValueError, "data must be finite", {"data": torch.tensor([1, math.inf])}),
        (ValueError, "16,384", {"noise": torch.ones(16_385), "data": torch.ones(16_385)}),
    ],
)
def test_invalid_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        fm.sinkhorn_plan(**{"noise": torch.ones(2), "data": torch.ones(2), "reg": 1, **arguments})


@pytest.mark.parametrize("transport_plan", [[1.0], [[1.0, 0.0]], [[2.0], [-1.0]], [[math.nan]], [[math.inf]]])
def test_invalid_transport_plans(transport_plan):
    with pytest.raises(ValueError, match="plan must be"):
        fm.sample_pairs(torch.tensor(transport_plan))
