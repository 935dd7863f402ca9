"""The paths' coefficients and targets, and conversions between predictions."""

import itertools
import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.reference.schedules import compute_schedule
from tests.helpers.paths import AFFINE_PATHS, ALL_PATHS, PREDICTIONS, make_z


def vp_alpha(t):
    return mpmath.exp(-((1 - t) ** 2 * mpmath.mpf("19.9") / 2 + (1 - t) * mpmath.mpf("0.1")) / 2)


DEFINITIONS = {
    "linear": (lambda t: t, lambda t: 1 - t),
    "sigma_min": (lambda t: t, lambda t: 1 - t + t / 10),
    "cosine": (lambda t: mpmath.sinpi(t / 2), lambda t: mpmath.cospi(t / 2)),
    "cubic": (lambda t: t**3, lambda t: 1 - t**3),
    "root": (mpmath.sqrt, lambda t: 1 - mpmath.sqrt(t)),
    "vp": (vp_alpha, lambda t: mpmath.sqrt(1 - vp_alpha(t) ** 2)),
    "linear_vp": (lambda t: t, lambda t: mpmath.sqrt(1 - t**2)),
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_coefficients_are_accurate_in_fp32_near_both_endpoints(fast_backend, name, is_reversed):
    distances = torch.tensor([2.0**-24, 2.0**-17, 1e-3, 0.2, 0.25, 0.45])
    t, path = (
        torch.cat([distances, 1 - distances]),
        AFFINE_PATHS[name].reversed() if is_reversed else AFFINE_PATHS[name],
    )
    one, zero = torch.ones(len(t)), torch.zeros(len(t))
    for endpoints, coefficient in zip([(zero, one), (one, zero)], DEFINITIONS[name]):

        def evaluate_exactly(t, coefficient=coefficient):
            return coefficient(1 - t if is_reversed else t)

        with mpmath.workdps(50):
            expected = [
                [float(mpmath.diff(evaluate_exactly, time, order)) for time in t.tolist()] for order in (0, 1)
            ]
        actual = torch.stack(fm.sample_path(*endpoints, t, path=path)).double()
        assert_close(actual, torch.tensor(expected, dtype=torch.float64), rtol=1.5e-6, atol=0)


@pytest.mark.parametrize("name", ALL_PATHS)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_target_is_the_derivative_of_x_t(backend, name, is_reversed):
    path = ALL_PATHS[name].reversed() if is_reversed else ALL_PATHS[name]
    (noise, data), t = torch.randn(2, 3, 4), torch.tensor([0.1, 0.5, 0.8])
    options = {"path": path, "z": make_z(path, data)}
    before, center, after = (
        fm.reference.interpolate(noise.double(), data.double(), t.double() + h, **options)
        for h in (-1e-6, 0, 1e-6)
    )
    expected = center.float(), ((after - before) / 2e-6).float()
    assert_close(fm.sample_path(noise, data, t, **options), expected)
    assert_close(
        (fm.interpolate(noise, data, t, **options), fm.target_velocity(noise, data, t, **options)), expected
    )
    assert_close(fm.interpolate(noise, data, 1 - t, **options | {"path": path.reversed()}), expected[0])


@pytest.mark.parametrize("name", AFFINE_PATHS)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_schedule_matches_the_reference(name, is_reversed):
    path = AFFINE_PATHS[name].reversed() if is_reversed else AFFINE_PATHS[name]
    t = torch.linspace(0.01, 0.99, 9, dtype=torch.float64)
    expected = torch.stack(compute_schedule(path, t))
    assert_close(torch.stack([torch.zeros_like(t) + x for x in path.schedule(t)]), expected)
    assert path.schedule(t[2].item()) == pytest.approx(expected[:, 2].tolist())


def test_reference_detects_a_wrong_production_schedule(monkeypatch):
    monkeypatch.setattr(fm.CosinePath, "_schedule", fm.PolynomialPath(1)._schedule)
    arguments = torch.zeros(1), torch.ones(1), 1 / 3
    assert fm.interpolate(*arguments, path=fm.CosinePath()).item() == pytest.approx(1 / 3)
    assert fm.reference.interpolate(*arguments, path=fm.CosinePath()).item() == pytest.approx(0.5)


@pytest.mark.parametrize("name", ["affine", "curve"])
def test_autodiff_velocity_is_unchanged_under_inference_mode(name):
    def compute_velocities():
        noise, data, t = torch.ones(2), torch.full((2,), 5.0), torch.tensor([0.25, 0.5])
        return [fm.target_velocity(noise, data, time, path=ALL_PATHS[name]) for time in (t, 0.25)]

    with torch.inference_mode():
        actual = compute_velocities()
    assert_close(actual, compute_velocities())


@pytest.mark.parametrize("name", ["bridge", "blurred", "blurred_cosine", "curve_with_z"])
def test_one_lazy_noise_cannot_be_both_noise_and_z(name):
    data, t = torch.ones(3, 2), torch.rand(3)
    noise = fm.lazy_noise(data, seed=1)
    for z in (noise, fm.lazy_noise(data, seed=1)):
        for op in (fm.interpolate, fm.target_velocity, fm.sample_path, fm.reference.interpolate):
            with pytest.raises(ValueError, match="z and noise must be independent"):
                op(noise, data, t, path=ALL_PATHS[name], z=z)
        for op, prediction in itertools.product(
            (fm.flow_matching_loss, fm.fused_flow_matching), ("velocity", "data")
        ):
            with pytest.raises(ValueError, match="z and noise must be independent"):
                op(data, noise, data, t, path=ALL_PATHS[name], z=z, prediction=prediction)


def test_bridge_has_the_variance_of_a_brownian_bridge():
    endpoints, path = torch.zeros(100_000), fm.BridgePath(2.0)
    x_t = fm.interpolate(endpoints, endpoints, 0.2, path=path, z=fm.lazy_noise(endpoints))
    assert x_t.var().item() == pytest.approx(4 * 0.2 * 0.8, rel=0.02)


def test_a_learned_schedule_gets_its_gradients(backend):
    power = torch.tensor(2.0, requires_grad=True)
    path = fm.AffinePath(lambda t: t**power, lambda t: 1 - t)
    for t in (0.5, torch.tensor([0.5])):
        x_t, target = fm.sample_path(torch.ones(1), torch.full((1,), 5.0), t, path=path)
        # The derivatives in p of 5 t^p and of 5 p t^(p - 1).
        expected = 1.25 * math.log(0.5), 2.5 + 5 * math.log(0.5)
        actual = [torch.autograd.grad(y, power, retain_graph=True)[0].item() for y in (x_t, target)]
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cosine", "vp", "cubic", "affine", "bridge", "curve"])
def test_paths_compile_with_fullgraph(name):
    path, (pred, noise, data), t = ALL_PATHS[name], torch.randn(3, 4, 5), torch.rand(4)
    z = make_z(path, data)

    def loss(pred, t):
        return fm.flow_matching_loss(pred, noise, data, t, path=path, z=z)

    torch.compiler.reset()
    assert_close(torch.compile(loss, fullgraph=True, backend="aot_eager")(pred, t), loss(pred, t))


def compute_all_predictions(noise, data, t, path):
    x_t, velocity = fm.reference.sample_path(noise, data, t, path=path)
    beta = fm.reference.interpolate(torch.ones_like(noise), torch.zeros_like(data), t, path=path)
    return x_t, dict(zip(PREDICTIONS, (velocity, data, noise, -noise / beta)))


@given(
    name=st.sampled_from(list(AFFINE_PATHS)),
    is_reversed=st.booleans(),
    source=st.sampled_from(PREDICTIONS),
    to=st.sampled_from(PREDICTIONS),
    time_ndim=st.integers(-1, 2),
)
def test_conversion_recovers_each_prediction_type(backend, name, is_reversed, source, to, time_ndim):
    path = AFFINE_PATHS[name].reversed() if is_reversed else AFFINE_PATHS[name]
    t = 0.4 if time_ndim < 0 else 0.3 + 0.4 * torch.rand((3, 4)[:time_ndim])
    x_t, predictions = compute_all_predictions(*torch.randn(2, 3, 4, 5), t, path)
    actual = fm.convert(predictions[source], x_t, t, source=source, to=to, path=path)
    assert_close(actual, predictions[to], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", AFFINE_PATHS)
@pytest.mark.parametrize("endpoint", [0.0, 1.0])
def test_conversion_at_an_endpoint_equals_its_limit_or_raises(name, endpoint):
    path, value, x_t = AFFINE_PATHS[name], torch.tensor([0.7]), torch.tensor([-1.3])
    for source, to in itertools.product(PREDICTIONS, repeat=2):
        if (name, endpoint, source) == ("root", 0.0, "velocity"):
            continue  # Any finite value contradicts the path, whose velocity is infinite here.
        options = {"source": source, "to": to, "path": path}
        near_limit, limit = (
            fm.convert(value.double(), x_t.double(), abs(endpoint - h), **options) for h in (1e-9, 1e-13)
        )
        with_tensor_time = fm.convert(value, x_t, torch.tensor([endpoint]), **options)
        if abs(near_limit - limit) < 1e-2:
            for actual in (with_tensor_time, fm.convert(value, x_t, endpoint, **options)):
                assert_close(actual.double(), limit, rtol=1e-4, atol=1e-4, msg=f"{source} to {to}")
        elif not with_tensor_time.isfinite():
            with pytest.raises(ValueError, match="does not determine"):
                fm.convert(value, x_t, endpoint, **options)
        else:  # On a path that is stationary at an endpoint, x_t is that endpoint for any velocity.
            assert (source, with_tensor_time.abs()) == ("velocity", x_t.abs())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fm.interpolate(x, x, 0.5, path=fm.BridgePath(1.0)), "pass z="),
        (lambda x: fm.target_velocity(x, x, 0.5, path=ALL_PATHS["curve_with_z"]), "pass z="),
        (lambda x: fm.interpolate(x, x, 0.5, z=x), "has none"),
        (lambda x: fm.interpolate(x, x, 0.5, path="cosine"), "path must be"),
        (lambda x: fm.interpolate(x, x, 0.5, path=fm.CurvePath(lambda t, a, b: a.sum())), "data's shape"),
        (lambda x: fm.convert(x, x, 0.5, source="x0", to="data"), "'velocity', 'data', 'noise', 'score'"),
        (
            lambda x: fm.convert(x, x, 0.5, source="data", to="score", path=ALL_PATHS["curve"]),
            "must have the form",
        ),
        (lambda x: fm.CurvePath(lambda t: t), "gamma must take"),
        (lambda x: fm.AffinePath(1.0, abs), "alpha must be callable"),
        (lambda x: fm.PolynomialPath(0), "n must be greater"),
        (lambda x: fm.LinearPath(1.0), "sigma_min"),
        (lambda x: fm.VPPath(2.0, 1.0), "beta_max"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(1))
