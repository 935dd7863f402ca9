import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import LINEAR, METHODS, REVERSED, MixtureModel, sine_model


def test_grid_formulas():
    u = torch.linspace(0, 1, 9)
    assert_close(fm.time_grid(8), u)
    assert_close(fm.time_grid(8, spacing="cosine"), 1 - torch.cos(math.pi / 2 * u))
    assert_close(
        fm.time_grid(8, sway=0.4, path=REVERSED), 1 - (u + 0.4 * (torch.cos(math.pi / 2 * u) - 1 + u))
    )


def test_shift_is_applied_once_toward_noise():
    levels = fm.time_grid(1000, shift=3.0, path=REVERSED)
    assert levels[[500, 999]].tolist() == pytest.approx([0.75, 0.002994], abs=1e-6)
    assert_close(fm.time_grid(1000, shift=3.0, path=LINEAR), 1 - levels)


@given(st.integers(1, 200), st.floats(-1, 1.75), st.floats(0.3, 10), st.booleans())
def test_grids_run_strictly_from_noise_to_data(steps, sway, shift, is_reversed):
    times = fm.time_grid(steps, sway=sway, shift=shift, path=REVERSED if is_reversed else LINEAR)
    assert times.shape == (steps + 1,) and (times[0], times[-1]) == (is_reversed, not is_reversed)
    assert ((times.diff() < 0) == is_reversed).all() and times.diff().all()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("shift (needs|requires) path", {"shift": 3.0}),
        ("shift must be greater", {"shift": 0.0, "path": LINEAR}),
        ("sway must be at least", {"sway": -1.5}),
        ("sway must be at most", {"sway": 2.0}),
        ("sway requires", {"sway": 0.5, "spacing": "cosine"}),
        ("spacing must be one of", {"spacing": "karras"}),
        ("two times that are equal", {"steps": 20_000, "spacing": "cosine", "path": REVERSED}),
    ],
)
def test_invalid_grid_raises(message, options):
    with pytest.raises(ValueError, match=message):
        fm.time_grid(**{"steps": 4, **options})


@pytest.mark.parametrize(
    "times", [[0, 0.5, 1 + 2e-16], [-1e-17, 0.5, 1 - 1e-16], torch.tensor([-3e-8, 0.5, 1 + 1.2e-7])], ids=str
)
def test_rounding_errors_at_endpoints_are_clamped(times):
    x = torch.randn(2, 3)
    assert torch.equal(fm.sample(sine_model, x, times=times), fm.sample(sine_model, x, steps=2))


def test_out_of_range_error_shows_all_digits():
    with pytest.raises(ValueError, match=r"from 0\.0 to 1\.000002"):
        fm.sample(sine_model, torch.ones(1, 1), times=[0, 1.000002])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("exponent", [0.3, 0.5])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_singular_velocity_is_solved_as_accurately_as_linear_path(method, exponent, is_reversed):
    path = fm.PolynomialPath(exponent).reversed() if is_reversed else fm.PolynomialPath(exponent)
    x = torch.full((1, 1), -3.0)
    actual = fm.sample(MixtureModel([[1.5]], 0.5, path), x, steps=50, method=method, path=path)
    expected = fm.sample(MixtureModel([[1.5]], 0.5), x, steps=50, method=method)
    assert abs(actual.item()) < 0.15
    assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("options", [{}, {"prediction": "data"}, {"eta": 0.7}], ids=str)
def test_singular_velocity_of_custom_path(options):
    path = fm.AffinePath(torch.sqrt, lambda t: 1 - t.sqrt())
    x, results = torch.full((1, 1), -3.0), []
    for each_path in (path, LINEAR):
        model = MixtureModel([[1.5]], 0.5, each_path, options.get("prediction", "velocity"))
        results.append(
            fm.sample(model, x, steps=20, path=each_path, noise_sampler=torch.ones_like, **options)
        )
    assert_close(*results, atol=0.02, rtol=0)


def test_explicit_times_take_plain_euler_steps_on_singular_path():
    actual = fm.sample(lambda x, t: x, torch.ones(1), times=[0.2, 0.6, 1.0], path=fm.PolynomialPath(0.5))
    assert actual.item() == pytest.approx(1.4**2)
