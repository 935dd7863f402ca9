"""Pairing with conditions is optimal for the weighted cost, and keeps the noise independent of them."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from bench.point_clouds import make_difficult_point_clouds
from fmkernels.coupling import sinkhorn
from tests.coupling.optimality import assert_minimum_cost, compute_distances, parametrize_solvers

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_conditional_costs(noise, data, conditions, eligible_fraction=0.01):
    cost, distances = compute_distances(noise, data), compute_distances(conditions, conditions)
    ratios = ((cost.diagonal()[:, None] - cost) / distances)[distances > 0].sort(descending=True).values
    rank = math.ceil(eligible_fraction * (len(cost) * (len(cost) - 1)))
    return cost + (ratios[rank - 1].clamp(min=0) if 0 < rank <= len(ratios) else 0) * distances


def draw_batch(size, dimension=2):
    """Returns noise, data 2 c + e, the conditions c and the residuals e."""
    noise, conditions, residuals = torch.randn(3, size, dimension)
    return noise, 2 * conditions + residuals, conditions, residuals


def compute_correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten().double(), b.flatten().double()]))[0, 1].item()


@parametrize_solvers
@settings(max_examples=15)
@given(
    st.integers(0, 2**31),
    st.integers(1, 150),
    st.sampled_from([(), (2,), (3, 23)]),
    st.sampled_from([(), (4,), (5, 9)]),
    st.sampled_from([0.001, 0.01, 0.2, 1.0]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_matches_scipy(backend, seed, size, sample_shape, condition_shape, fraction, dtype):
    torch.manual_seed(seed)
    noise, data = torch.randn(2, size, *sample_shape, dtype=dtype)
    conditions = torch.randn(size, *condition_shape)
    index = fm.ot_permutation(noise, data, conditions=conditions, eligible_fraction=fraction)
    assert_minimum_cost(compute_conditional_costs(noise, data, conditions, fraction), index)


@pytest.mark.parametrize("dimension", [2, 40])
def test_difficult_points_and_conditions(dimension):
    noise, data, conditions, _ = draw_batch(130, dimension)
    for first, second in make_difficult_point_clouds(130, dimension).values():
        index = fm.ot_permutation(first, second, conditions=conditions)
        assert_minimum_cost(compute_conditional_costs(first, second, conditions), index)
        if len(second.unique(dim=0)) == 130:
            index = fm.ot_permutation(noise, data, conditions=second)
            assert_minimum_cost(compute_conditional_costs(noise, data, second), index, 1e-7)


PAIRINGS = {
    "exact": fm.ot_permutation,
    "plan": lambda *points, **options: fm.sample_pairs(fm.sinkhorn_plan(*points, reg=0.5, **options)),
    "fixed iterations": lambda *points, **options: fm.sinkhorn_pairs(
        *points, reg=0.5, iterations=10, **options
    ),
}


@pytest.mark.parametrize("name", PAIRINGS)
def test_noise_follows_the_residual_but_not_the_condition(name):
    noise, data, conditions, residuals = draw_batch(512)
    assert compute_correlation(noise[PAIRINGS[name](noise, data)], conditions) > 0.8
    index = PAIRINGS[name](noise, data, conditions=conditions)
    assert abs(compute_correlation(noise[index], conditions)) < 0.08
    assert compute_correlation(noise[index], residuals) > 0.4
    assert len(index.unique()) > 0.6 * len(index)


@pytest.mark.parametrize("scale, shift", [(1e-200, 0), (1e200, 0), (1, 1e6)])
def test_scale_of_each_tensor_is_irrelevant(scale, shift):
    noise, data, conditions, _ = draw_batch(100)
    first, second = conditions.double().unbind(1)
    for original, scaled in [
        (first, scale * first + shift),
        ((first, second), (first, scale * second + shift)),
    ]:
        expected = fm.ot_permutation(noise, data, conditions=original)
        assert torch.equal(fm.ot_permutation(noise, data, conditions=scaled), expected)


def test_each_tensor_of_a_tuple_counts_despite_an_outlier():
    noise, data, conditions, _ = draw_batch(512)
    first, second = 1e-6 * conditions[:, 0], 1e3 * conditions[:, 1]
    first[0] = 1e3
    paired = noise[fm.ot_permutation(noise, data, conditions=(first, second, torch.ones(512)))]
    assert all(abs(compute_correlation(paired[:, k], conditions[:, k])) < 0.12 for k in (0, 1))


@parametrize_solvers
@pytest.mark.parametrize("options", [{}, {"chunk": 25}, {"groups": [0, 1] * 30}])
def test_equal_conditions_act_as_groups(backend, options):
    options = {name: torch.tensor(x) if name == "groups" else x for name, x in options.items()}
    (noise, data), labels = torch.randn(2, 60, 3), torch.arange(60) % 3
    expected = fm.ot_permutation(noise, data, **options)
    for conditions in (torch.zeros(60), torch.ones(60, 5, dtype=torch.bool), torch.ones(60, 0), ()):
        assert torch.equal(fm.ot_permutation(noise, data, conditions=conditions, **options), expected)
    blocks = options.get("groups", torch.arange(60) // options.get("chunk", 60))
    expected = fm.ot_permutation(noise, data, groups=3 * blocks + labels)
    for conditions in (labels, torch.randn(3, 50).bfloat16()[labels], (labels == 1, labels == 2)):
        assert torch.equal(fm.ot_permutation(noise, data, conditions=conditions, **options), expected)


@pytest.mark.parametrize("name", PAIRINGS)
def test_dropped_conditions_leave_the_other_rows_paired(name):
    noise, data, conditions, residuals = draw_batch(500)
    conditions[:100] = 0
    index = PAIRINGS[name](noise, data, conditions=conditions)
    assert torch.equal(index < 100, torch.arange(500) < 100)
    assert compute_correlation(noise[index[:100]], data[:100]) > 0.8
    assert compute_correlation(noise[index[100:]], residuals[100:]) > 0.35


@parametrize_solvers
def test_groups_and_chunks_choose_their_own_weights(backend):
    (noise, data, conditions, _), labels = draw_batch(121), torch.arange(121) % 2
    options = {"conditions": conditions, "eligible_fraction": 0.1, "groups": labels, "chunk": 30}
    index = fm.ot_permutation(noise, data, **options)
    assert torch.equal(index, fm.reference.ot_permutation(noise, data, **options))
    for block in [block for label in (0, 1) for block in (labels == label).nonzero()[:, 0].split(30)]:
        cost = compute_conditional_costs(noise[block], data[block], conditions[block], 0.1)
        assert_minimum_cost(cost, torch.searchsorted(block, index[block]))


@pytest.mark.parametrize("condition_dimension", [1, 40])
def test_plan_is_the_entropic_optimum_of_the_weighted_cost(condition_dimension):
    (noise, data), conditions = torch.randn(2, 20, 2).double(), torch.randn(20, condition_dimension)
    plan = fm.sinkhorn_plan(
        noise, data, reg=4.0, conditions=conditions, eligible_fraction=0.3, tolerance=1e-9
    )
    log_plan = -compute_conditional_costs(noise, data, conditions, 0.3).T / 4.0
    for _ in range(300):
        log_plan = log_plan.log_softmax(1).log_softmax(0)
    assert_close(plan, log_plan.exp() / 20)


@pytest.mark.parametrize("options", [{}, {"iterations": 30}])
@pytest.mark.parametrize("max_dense_points", [0, 2048])
def test_draws_follow_the_plan(fast_backend, monkeypatch, max_dense_points, options):
    monkeypatch.setattr(sinkhorn, "MAX_DENSE_PAIRS_POINTS", max_dense_points)
    noise, data, conditions, _ = draw_batch(40)
    conditions[:12] = 0
    arguments = {"reg": 4.0, "conditions": conditions, "eligible_fraction": 0.2}
    probabilities = 40 * fm.sinkhorn_plan(noise, data, **arguments)
    for pair in (fm.sinkhorn_pairs, fm.reference.sinkhorn_pairs):
        with fm.use_backend(None):  # Some of these calls compute in float64, which has no Triton kernel.
            draws = torch.stack([pair(noise, data, **arguments, **options) for _ in range(15)])
        likelihoods = probabilities.gather(0, draws)
        assert likelihoods.min() > 0
        assert likelihoods.mean().item() == pytest.approx(
            probabilities.square().sum(0).mean().item(), abs=0.025
        )


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_kernels_keep_classes_apart(backend):
    (noise, data), labels = torch.randn(2, 12, 2), torch.arange(12) % 3
    with fm.use_backend(None if noise.is_cuda else backend):  # On a GPU, this call computes in float64.
        index = fm.sinkhorn_pairs(noise, data, reg=1.0, conditions=labels, iterations=2)
    assert torch.equal(labels[index], labels)


@pytest.mark.parametrize("name", ["exact", "fixed iterations"])
def test_compiles_without_reading_values(name):
    noise, data, conditions, _ = draw_batch(30)
    labels, pair = torch.arange(30) % 2, PAIRINGS[name]
    compiled = torch.compile(pair, fullgraph=True, backend="eager")
    assert torch.equal(labels[compiled(noise, data, conditions=(labels, labels > 0))], labels)
    assert pair(noise.to("meta"), data.to("meta"), conditions=conditions.to("meta")).shape == (30,)


@pytest.mark.parametrize("name", PAIRINGS)
@pytest.mark.parametrize(
    "error, message, make_options",
    [
        (ValueError, "conditions must have one row for each of the 4", lambda x: {"conditions": x[:3]}),
        (ValueError, r"conditions\[1\] must have one row", lambda x: {"conditions": (x, x[0, 0])}),
        (
            ValueError,
            "conditions must be finite",
            lambda x: {"conditions": x.index_fill(0, x[0, :1].long(), math.nan)},
        ),
        (ValueError, "conditions must be finite", lambda x: {"conditions": (x, x / 0)}),
        (TypeError, "conditions must be a real tensor", lambda x: {"conditions": {"text": x}}),
        (ValueError, "eligible_fraction must be greater than 0", lambda x: {"eligible_fraction": 0}),
        (ValueError, "eligible_fraction must be at most 1", lambda x: {"eligible_fraction": 2}),
    ],
)
def test_invalid_arguments(name, error, message, make_options):
    points = torch.eye(4)
    with pytest.raises(error, match=message):
        PAIRINGS[name](points, points, **make_options(points))


@parametrize_solvers
def test_non_finite_points(backend):
    for name in ("noise", "data"):
        arguments = dict(zip(["noise", "data", "conditions"], torch.randn(3, 9, 2)))
        arguments[name][4, 1] = math.nan
        with pytest.raises(ValueError, match=f"{name} must be finite"):
            fm.ot_permutation(**arguments)
