"""The distributions of training times, and shifts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import fmkernels as fm

FORWARD, REVERSED = fm.LinearPath(), fm.LinearPath().reversed()


def mode_cdf(t, scale=1.29):
    u = np.linspace(1, 0, 10_001)
    return np.interp(t, 1 - u - scale * (np.cos(np.pi * u / 2) ** 2 - 1 + u), 1 - u)


@pytest.mark.parametrize(
    ("options", "cdf"),
    [
        ({}, lambda t: t),
        ({"distribution": "stratified"}, lambda t: t),
        ({"distribution": "logit_normal"}, lambda t: stats.norm.cdf(special.logit(t))),
        (
            {"distribution": "logit_normal", "mean": -0.8, "std": 0.8},
            lambda t: stats.norm.cdf(special.logit(t), -0.8, 0.8),
        ),
        ({"distribution": "mode"}, mode_cdf),
        ({"distribution": "mode", "scale": -0.5}, lambda t: mode_cdf(t, -0.5)),
        ({"distribution": "beta"}, stats.beta(1.5, 1).cdf),
        ({"distribution": "beta", "concentration": (0.5, 3)}, stats.beta(0.5, 3).cdf),
        ({"distribution": "beta", "concentration": (0.9, 0.4)}, stats.beta(0.9, 0.4).cdf),
        ({"shift": 3.0, "path": REVERSED}, lambda t: t / (3 - 2 * t)),
        ({"shift": 3.0, "path": FORWARD}, lambda t: 3 * t / (1 + 2 * t)),
    ],
)
def test_distribution_matches_its_cdf_and_follows_the_generator(options, cdf):
    t, repeated = (
        fm.sample_time(50_000, generator=torch.Generator().manual_seed(1), **options) for _ in range(2)
    )
    assert t.dtype == torch.float32 and torch.equal(t, repeated)
    assert stats.kstest(t.double(), cdf).statistic < 0.008


@pytest.mark.parametrize(
    "concentration", [(0.001, 0.001), (0.002, 0.006), (0.01, 3), (1e-60, 3e-60)], ids=str
)
def test_beta_with_small_concentrations(concentration):
    t = fm.sample_time(200_000, distribution="beta", concentration=concentration)
    edges = np.array([0, 1e-6, 0.4, 0.6, 1 - 1e-6, 1])
    expected_counts = len(t) * np.diff(stats.beta(*concentration).cdf(edges)).clip(min=0)
    assert (abs(np.histogram(t, edges)[0] - expected_counts) <= 4 * expected_counts**0.5 + 1).all()


def test_uniform_times_run_one_kernel():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fm.sample_time(8)
    assert [event.name for event in profile.events() if "aten::" in event.name] == [
        "aten::empty",
        "aten::uniform_",
    ]


def test_uniform_times_exclude_zero():
    # Among these 2^20 draws, this seed's torch.rand has an exact zero.
    def make_generator():
        return torch.Generator().manual_seed(12)

    assert torch.rand(2**20, generator=make_generator()).min() == 0
    assert fm.sample_time(2**20, generator=make_generator()).min() == 2**-24


@pytest.mark.parametrize("distribution", ["uniform", "stratified", "logit_normal", "mode"])
def test_times_follow_the_default_device(distribution):
    with torch.device("meta"):
        assert fm.sample_time(3, distribution=distribution, shift=2.0, path=FORWARD).is_meta


def test_times_differ_across_vmap():
    t = torch.vmap(lambda x: x + fm.sample_time(3), randomness="different")(torch.zeros(2))
    assert len(t.unique()) == 6


def test_stratified_times_fill_each_interval_in_random_order():
    strata = (fm.sample_time(64, distribution="stratified") * 64).long().tolist()
    assert strata != sorted(strata) == list(range(64))


@pytest.mark.parametrize(
    "options",
    [
        {"distribution": "logit_normal", "std": 100.0},
        {"distribution": "beta", "concentration": (0.01, 0.01)},
        {"shift": 1e9, "path": REVERSED},
        {"shift": 1e9, "path": FORWARD},
    ],
)
def test_times_avoid_singular_endpoints(options):
    t, one = fm.sample_time(1000, **options), torch.ones(1000)
    assert 0 < t.min() <= t.max() < 1
    for path in (
        fm.VPPath(),
        fm.LinearVPPath().reversed(),
        fm.PolynomialPath(0.5).reversed(),
        fm.BridgePath(1),
    ):
        assert fm.target_velocity(one, one, t, path=path, z=one if path.needs_z else None).isfinite().all()


def test_shift_is_applied_once():
    assert fm.shift_time(torch.tensor([0.5, 0.001]), 3, REVERSED).tolist() == pytest.approx(
        [0.75, 0.002994], abs=1e-6
    )
    unshifted, shifted = (
        fm.sample_time(9, generator=torch.Generator().manual_seed(0), shift=s, path=REVERSED)
        for s in (None, 3)
    )
    torch.testing.assert_close(shifted, 3 * unshifted / (1 + 2 * unshifted))


@given(t=st.floats(0.001, 0.999), shift=st.floats(1.01, 50))
def test_shift_moves_toward_noise_in_either_direction(t, shift):
    assert fm.shift_time(t, shift, FORWARD) < t < fm.shift_time(t, shift, REVERSED)
    assert fm.shift_time(fm.shift_time(t, shift, FORWARD), 1 / shift, FORWARD) == pytest.approx(t)


def test_flux_shift_per_sample():
    assert [fm.flux_shift(n) for n in (256, 4096)] == pytest.approx([math.exp(0.5), math.exp(1.15)])
    shifts = fm.flux_shift(torch.tensor([256, 4096]))
    torch.testing.assert_close(fm.shift_time(torch.full((2,), 0.5), shifts, REVERSED), shifts / (1 + shifts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution": "lognormal"}, "'uniform', 'stratified', 'logit_normal', 'mode', 'beta'"),
        ({"shift": 3.0}, "needs path="),
        ({"shift": 0.0, "path": FORWARD}, "shift must be greater"),
        ({"mean": 1.0}, "mean is not an option"),
        ({"distribution": "mode", "scale": 2.0}, "monotonic"),
        ({"distribution": "beta", "concentration": 2.0}, "pair"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fm.sample_time(4, **options)


@pytest.mark.parametrize("path", [FORWARD, REVERSED], ids=["forward", "reversed"])
def test_shift_kernel_matches_float64_and_keeps_the_endpoints(backend, path):
    t = torch.tensor([0.0, 1.0, 1e-7, 0.3, 1 - 1e-7, -0.1, 1.1, math.nan, 0.5, 0.5], requires_grad=True)
    shift = torch.tensor([3.0, 0.7, 3.0, 0.2, 9.0, 3.0, 3.0, 3.0, 0.0, -1.0], requires_grad=True)
    actual, expected = fm.shift_time(t, shift, path), fm.shift_time(t.double(), shift, path).float()
    assert actual[:2].tolist() == [0, 1]
    assert actual[5:].isnan().all()
    torch.testing.assert_close(actual, expected, rtol=3e-7, atol=0, equal_nan=True)
    gradients = [torch.autograd.grad(result[:5].sum(), (t, shift)) for result in (actual, expected)]
    torch.testing.assert_close(*[torch.stack(pair)[:, :5] for pair in gradients])
