"""Solves that start or end where the model's output gives no velocity."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import LINEAR, METHODS, REVERSED, MixtureModel, RecordingModel, sine_model

SINGULAR_DATA_ENDS = [
    (fm.LinearVPPath(), "velocity"),
    (fm.LinearVPPath().reversed(), "noise"),
    (fm.VPPath(), "data"),
    (fm.VPPath().reversed(), "score"),
    (LINEAR, "data"),
    (fm.CosinePath().reversed(), "data"),
]
SINGULAR_NOISE_ENDS = [(LINEAR, "noise"), (REVERSED, "score"), (fm.PolynomialPath(0.8), "velocity")]
SINGULAR_ENDS = [*SINGULAR_DATA_ENDS, *SINGULAR_NOISE_ENDS]


def get_endpoints(path):
    return float(path.is_reversed), float(not path.is_reversed)


@pytest.mark.parametrize(("path", "prediction"), SINGULAR_ENDS, ids=str)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"method": "dopri5"}, 1e-4),
        ({"method": "dopri5", "steps": 1500}, 1e-4),
        ({"method": "rk4", "steps": 200}, 1e-4),
        ({"method": "heun", "steps": 400}, 3e-4),
    ],
    ids=str,
)
def test_sample_reaches_narrow_data(path, prediction, options, tolerance):
    model, x = MixtureModel([[0.0]], 0.01, path, prediction), torch.ones(1, 1)
    actual = fm.sample(model, x, path=path, prediction=prediction, **options)
    assert actual.item() == pytest.approx(0.01, abs=tolerance)


@pytest.mark.parametrize("method", ["dpmpp_2m", "unipc"])
@pytest.mark.parametrize("sigma_min", [1e-5, 1e-4, 1e-2])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_last_step_to_a_small_sigma_min_does_not_overshoot(method, sigma_min, is_reversed):
    """A second-order last step would give up to 1.94."""
    path = fm.LinearPath(sigma_min=sigma_min)
    path = path.reversed() if is_reversed else path
    model = MixtureModel([[1.0]], 0.5, path, "velocity")
    actual = fm.sample(model, torch.ones(1, 1), steps=8, method=method, path=path)
    assert actual.item() == pytest.approx(1.5, abs=0.02)


@pytest.mark.parametrize(("path", "prediction"), SINGULAR_ENDS, ids=str)
@pytest.mark.parametrize("options", [{}, {"steps": 200}], ids=["dopri5", "rk4"])
def test_log_likelihood_starts_at_narrow_data(path, prediction, options):
    model = MixtureModel([[0.0]], 0.01, path, prediction)
    actual = fm.log_likelihood(model, torch.zeros(1, 1), path=path, prediction=prediction, **options)
    assert actual.item() == pytest.approx(3.686, abs=0.01 if options else 0.002)


@pytest.mark.parametrize(("path", "prediction"), SINGULAR_NOISE_ENDS, ids=str)
@pytest.mark.parametrize(
    "options", [{"method": "dopri5", "rtol": 1e-7, "atol": 1e-7}, {"method": "rk4", "steps": 100}], ids=str
)
def test_solve_spans_the_noise_end(path, prediction, options):
    """Omitting the first 0.001 of the path would move these samples by 0.01."""
    model = MixtureModel([[10.0]], 1.0, path, prediction)
    noise = torch.tensor([[-1.0], [2.0]], dtype=torch.float64)
    options = {"path": path, "prediction": prediction, **options}
    data = fm.sample(model, noise, **options)
    assert_close(data, noise + 10, atol=3e-4, rtol=0)
    assert_close(fm.log_likelihood(model, data, **options), model.log_prob(data), atol=5e-4, rtol=0)


@pytest.mark.parametrize(("path", "prediction"), SINGULAR_ENDS, ids=str)
@pytest.mark.parametrize("options", [*({"method": method} for method in METHODS), {"eta": 0.5}], ids=str)
@pytest.mark.parametrize("steps", [1, 5])
def test_grid_spans_the_path_and_inpainting_ends_at_the_data(path, prediction, options, steps):
    options = {"path": path, "prediction": prediction, "steps": steps, **options}
    x, data = torch.ones(1, 2), torch.tensor([[0.0, 3.0]])
    times = fm.Stepper(x, **options).times
    assert (times[0], times[-1]) == get_endpoints(path) and len(times) == steps + 1
    model = MixtureModel([[0.0, 3.0]], 0.5, path, prediction)
    assert torch.equal(fm.sample(model, x, inpaint=fm.Inpaint(data, data >= 0), **options), data)


@pytest.mark.parametrize(("method", "order"), [("heun", 2), ("rk4", 4)])
def test_last_step_preserves_the_order(method, order):
    model, x = MixtureModel([[1.0]], 0.7, prediction="data"), torch.full((1, 1), 0.5, dtype=torch.float64)
    coarse, fine = (
        (fm.sample(model, x, steps=steps, method=method, prediction="data") - 1.35).abs()
        for steps in (20, 40)
    )
    assert coarse / fine > 0.8 * 2**order


@pytest.mark.parametrize(
    ("path", "prediction", "method"),
    [
        (LINEAR, "noise", "euler"),
        (REVERSED, "score", "unipc"),
        (LINEAR, "data", "heun"),
        (fm.VPPath(), "velocity", "dopri5"),
    ],
)
def test_times_that_call_the_model_at_an_unusable_endpoint_raise(path, prediction, method):
    model, times = RecordingModel(sine_model), fm.time_grid(5, path=path)
    with pytest.raises(ValueError, match="is undefined at t="):
        fm.sample(model, torch.ones(1, 1), times=times, path=path, prediction=prediction, method=method)
    assert not model.times


@settings(max_examples=25)
@given(st.sampled_from(SINGULAR_ENDS), st.floats(-3, 3), st.floats(-2.5, 0.5), st.floats(-2, 2))
def test_dopri5_transports_noise_to_any_normal(case, mean, log10_std, noise):
    path, prediction = case
    model, x = MixtureModel([[mean]], 10**log10_std, path, prediction), torch.full((1, 1), noise)
    actual = fm.sample(model, x, path=path, prediction=prediction, method="dopri5")
    assert_close(actual.double(), model.transport(x, *get_endpoints(path)), atol=5e-4, rtol=1e-3)
