"""The torchcfm drop-in, against the installed torchcfm."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fmkernels.dropin import torchcfm as dropin
from tests.dropin.comparison import DTYPES, SHAPES, assert_matches_peer

original = pytest.importorskip("torchcfm")
original_transport = pytest.importorskip("torchcfm.optimal_transport")

PLAIN, TARGET, VP = (f"{name}ConditionalFlowMatcher" for name in ("", "Target", "VariancePreserving"))
EXACT, BRIDGE = (f"{name}ConditionalFlowMatcher" for name in ("ExactOptimalTransport", "SchrodingerBridge"))
MATCHERS = [PLAIN, TARGET, VP, EXACT, BRIDGE]


def get_defaults(function):
    return [(name, value.default) for name, value in inspect.signature(function).parameters.items()]


def test_the_signatures_are_torchcfms():
    for name in [*MATCHERS, "OTPlanSampler"]:
        for method, function in inspect.getmembers(getattr(original, name), inspect.isfunction):
            assert get_defaults(getattr(getattr(dropin, name), method)) == get_defaults(function), (
                name,
                method,
            )
    assert get_defaults(dropin.wasserstein) == get_defaults(original_transport.wasserstein)


@pytest.mark.parametrize("name", MATCHERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_method_equals_torchcfms(name, dtype):
    for shape, sigma, time_dtype in itertools.product(SHAPES, (0, 0.3, 1.5), (dtype, torch.float32)):
        if name == BRIDGE and not sigma:
            continue
        matcher, original_matcher = (getattr(module, name)(sigma) for module in (dropin, original))
        x0, x1, eps = torch.randn(3, *shape).to(dtype)
        t = (0.1 + 0.8 * torch.rand(shape[0])).to(time_dtype)
        for method, args in {
            "compute_mu_t": (x0, x1, t),
            "compute_sigma_t": (t,),
            "sample_xt": (x0, x1, t, eps),
            "compute_conditional_flow": (x0, x1, t, eps),
            "compute_lambda": (t,),
        }.items():
            coarsest_dtype = min(dtype, torch.float32, key=lambda x: x.itemsize)
            assert_matches_peer(
                getattr(matcher, method)(*args),
                getattr(original_matcher, method)(*args),
                coarsest_dtype=coarsest_dtype,
            )

        returned_t, x_t, u_t, eps = matcher.sample_location_and_conditional_flow(x0, x1, t, return_noise=True)
        x0 = matcher.ot_sampler.sample_plan(x0, x1)[0] if name in (EXACT, BRIDGE) else x0
        expected = original_matcher.sample_xt(x0, x1, t, eps)
        assert returned_t is t and eps.dtype == dtype
        assert_matches_peer(
            (x_t, u_t),
            (expected, original_matcher.compute_conditional_flow(x0, x1, t, expected)),
            32,
            coarsest_dtype,
        )


@pytest.mark.parametrize("name", MATCHERS)
def test_kernel_noise_equals_returned_noise(backend, name):
    matcher, (x0, x1) = getattr(dropin, name)(0.5), torch.randn(2, 6, 5)
    results = []
    for return_noise in (False, True):
        torch.manual_seed(1)
        results.append(matcher.sample_location_and_conditional_flow(x0, x1, return_noise=return_noise)[:3])
    assert_close(*results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_drawn_times_are_uniform_and_inside_the_path(dtype):
    x = torch.zeros(20_000, 1, dtype=dtype)
    t, x_t, _ = dropin.ConditionalFlowMatcher(2).sample_location_and_conditional_flow(x, x)
    assert (t.dtype, x_t.dtype) == (dtype, dtype) and 0 < t.min() < t.max() < 1
    assert abs(t.double().mean() - 0.5) < 0.01 and abs(x_t.double().std() - 2) < 0.05


@pytest.mark.parametrize("name", [PLAIN, TARGET, VP])
def test_gradients_and_broadcasting_equal_torchcfms(name):
    x0, x1, t = torch.randn(4, 3), torch.randn(1, 3).requires_grad_(), torch.rand(4, 1).requires_grad_()
    _, *actual, eps = getattr(dropin, name)(0.2).sample_location_and_conditional_flow(x0, x1, t, True)
    original_matcher = getattr(original, name)(0.2)
    original_matcher.sample_noise_like = lambda x: eps
    _, *expected = original_matcher.sample_location_and_conditional_flow(x0, x1, t)
    assert_close(*(torch.autograd.grad((a * b).sum(), (x1, t)) for a, b in (actual, expected)))


@pytest.mark.parametrize("name", MATCHERS)
def test_endpoints_are_finite(name):
    x0, x1 = torch.randn(2, 2, 3)
    results = getattr(dropin, name)(0.1).sample_location_and_conditional_flow(
        x0, x1, torch.tensor([0.0, 1.0])
    )
    assert all(x.isfinite().all() for x in results)


def test_target_is_finite_where_sigma_t_is_zero():
    x1, matcher = torch.full((1,), 3.0), dropin.TargetConditionalFlowMatcher()
    _, x_t, u_t, eps = matcher.sample_location_and_conditional_flow(x1, x1, torch.ones(1), return_noise=True)
    assert_close((x_t, u_t), (x1, 3 - eps))


def test_overridden_methods_are_called():
    class Shifted(dropin.ConditionalFlowMatcher):
        def compute_mu_t(self, x0, x1, t):
            return super().compute_mu_t(x0, x1, t) + 10

    x0, x1, t = torch.ones(1), torch.full((1,), 5.0), torch.tensor([0.25])
    assert Shifted().sample_location_and_conditional_flow(x0, x1, t)[1] == 12
    matcher = dropin.ConditionalFlowMatcher(0.1)
    matcher.sample_noise_like, matcher.sigma = torch.ones_like, 0.5
    assert matcher.sample_location_and_conditional_flow(x0, x1, t)[1] == 2.5


def test_matcher_compiles_without_graph_breaks():
    x0, x1, t = *torch.randn(2, 8, 3), torch.rand(8)
    flow = dropin.ExactOptimalTransportConditionalFlowMatcher().sample_location_and_conditional_flow
    assert_close(torch.compile(flow, fullgraph=True, backend="aot_eager")(x0, x1, t), flow(x0, x1, t))


def test_exact_pairs_drop_nothing_and_keep_their_labels():
    x0, x1 = torch.tensor([[0.0], [10.0], [20.0]]), torch.tensor([[21.0], [1.0], [11.0]])
    matcher, labels = dropin.ExactOptimalTransportConditionalFlowMatcher(), torch.arange(3)
    _, x_t, u_t, y0, y1, _ = matcher.guided_sample_location_and_conditional_flow(
        x0, x1, labels, labels, torch.ones(3), return_noise=True
    )
    assert_close((x_t, u_t, y0, y1), (x1, torch.ones(3, 1), torch.tensor([2, 0, 1]), labels))
    assert matcher.guided_sample_location_and_conditional_flow(x0, x1)[3:] == (None, None)


@given(
    method=st.sampled_from(["exact", "sinkhorn", "partial"]),
    sizes=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    normalize_cost=st.booleans(),
)
def test_plans_equal_torchcfms(method, sizes, normalize_cost):
    x0, x1 = (torch.randn(size, 2, 2, dtype=torch.float64) for size in sizes)
    plans = (x.OTPlanSampler(method, 2.0, 1.0, normalize_cost).get_map(x0, x1) for x in (dropin, original))
    assert_close(*plans, rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", [None, "exact", "sinkhorn"])
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("size", [30, 20, 29])
def test_wasserstein_equals_torchcfms(method, power, size):
    x0, x1 = torch.randn(30, 3), torch.randn(size, 3) + 1
    actual, expected = (x.wasserstein(x0, x1, method, 1.0, power) for x in (dropin, original_transport))
    assert type(actual) is float and actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [4, 3])
def test_entropic_pairs_follow_the_plan(size):
    np.random.seed(0)
    x0, x1, sampler = torch.randn(4, 1), torch.randn(size, 1), dropin.OTPlanSampler("sinkhorn", reg=1.0)
    counts = torch.zeros(4, size, dtype=torch.float64)
    for _ in range(300):
        a, b, rows, columns = sampler.sample_plan_with_labels(x0, x1, torch.arange(4), torch.arange(size))
        assert torch.equal(a, x0[rows]) and torch.equal(b, x1[columns])
        counts.index_put_((rows, columns), counts.new_ones(()), accumulate=True)
    assert_close(counts.numpy() / 1200, sampler.get_map(x0, x1), rtol=0, atol=0.04)


def test_wasserstein_of_coprime_batch_sizes():
    x0, x1 = torch.randn(200, 2), torch.randn(199, 2)
    assert dropin.wasserstein(x0, x1) == pytest.approx(original_transport.wasserstein(x0, x1), rel=1e-6)


@pytest.mark.parametrize("method", ["exact", "sinkhorn"])
@pytest.mark.parametrize("sizes", [(50, 40), (40, 40), (40, 50), (50, 7)])
@pytest.mark.parametrize("replace", [True, False])
def test_data_is_used_evenly(method, sizes, replace):
    x0, x1 = (torch.randn(size, 2) for size in sizes)
    sampler = dropin.OTPlanSampler(method, reg=0.5)
    *_, rows, columns = sampler.sample_plan_with_labels(x0, x1, *map(torch.arange, sizes), replace)
    counts = columns.bincount(minlength=len(x1))
    assert len(rows) == len(x0) and counts.max() - counts.min() <= 1
    assert (sampler.get_map(x0, x1)[rows, columns] > 0).all()
    assert replace or len(set(zip(rows.tolist(), columns.tolist()))) == len(x0)


def test_draws_from_a_given_plan_equal_torchcfms():
    plan = np.random.default_rng(0).random((5, 4))
    for replace in (True, False):
        draws = []
        for module in (dropin, original):
            np.random.seed(0)
            draws.append(module.OTPlanSampler("exact").sample_map(plan, 7, replace))
        assert_close(*draws)


def test_trajectories_equal_torchcfms():
    populations = torch.randn(9, 4, 2)
    expected = original.OTPlanSampler("exact").sample_trajectory(populations)
    assert_close(dropin.OTPlanSampler("exact").sample_trajectory(populations), expected)
    assert_close(dropin.OTPlanSampler("sinkhorn", 1e-3).sample_trajectory(populations), expected)


def test_small_reg_and_large_offsets_are_stable():
    plan = dropin.OTPlanSampler("sinkhorn").get_map(
        torch.tensor([[0.0], [100]]), torch.tensor([[110.0], [10]])
    )
    assert_close(plan, np.array([[0, 0.5], [0.5, 0]]))
    x0, x1 = torch.randn(2, 128, 2).double().mul(1024).round().div(1024).float()
    assert dropin.wasserstein(x0 + 1e4, x1 + 1e4) == pytest.approx(dropin.wasserstein(x0, x1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dropin.OTPlanSampler("unbalanced"), "unbalanced"),
        (lambda x: dropin.OTPlanSampler("nearest"), "'exact', 'sinkhorn'"),
        (lambda x: dropin.OTPlanSampler("exact").sample_plan(x, x * torch.nan), "finite"),
        (lambda x: dropin.OTPlanSampler("exact").sample_plan_with_labels(x, x, y1=x[:2]), "y1"),
        (lambda x: dropin.wasserstein(x, x, power=3), "power"),
        (lambda x: dropin.wasserstein(x, x, numItermax=3), "numItermax"),
        (lambda x: dropin.wasserstein(x, x.T), "x0 and x1"),
        (lambda x: dropin.SchrodingerBridgeConditionalFlowMatcher(0), "sigma"),
        (lambda x: dropin.ConditionalFlowMatcher().sample_location_and_conditional_flow(x, x[:2]), "x1 has"),
        (
            lambda x: dropin.ConditionalFlowMatcher().sample_location_and_conditional_flow(x, x, x[0]),
            "t must",
        ),
        (lambda x: dropin.ConditionalFlowMatcher().compute_mu_t(x, x, 500 * x[:, 0]), r"\[0, 1\]"),
    ],
)
def test_invalid_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(3, 2))


@pytest.mark.parametrize("option", ["num_threads", "reg_m"])
def test_unused_option_warns(option):
    with pytest.warns(UserWarning, match=option):
        dropin.OTPlanSampler("exact", **{option: 4})
