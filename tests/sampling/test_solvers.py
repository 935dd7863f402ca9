import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchdiffeq import odeint

import fmkernels as fm
from fmkernels.sampling.runge_kutta import TABLEAUX, ButcherTableau
from fmkernels.sampling.stage import Stage
from tests.sampling.models import (
    FIXED_STEP_METHODS,
    LINEAR,
    METHODS,
    REVERSED,
    MixtureModel,
    RecordingModel,
    sine_model,
)

ORDERS = {"euler": 1, "midpoint": 2, "heun": 2, "heun3": 3, "rk4": 4, "ab2": 2, "dpmpp_2m": 2, "unipc": 3}
CALLS_PER_STEP = {"midpoint": 2, "heun": 2, "heun3": 3, "rk4": 4}
PATHS = [LINEAR, REVERSED, fm.LinearPath(0.1), fm.CosinePath(), fm.PolynomialPath(2), fm.VPPath().reversed()]
PATHS += [fm.LinearVPPath(), fm.PolynomialPath(0.8)]


def evaluate_ode(t, x):
    return sine_model(x, t.expand(len(x)))


@pytest.mark.parametrize("method", FIXED_STEP_METHODS)
@pytest.mark.parametrize(("path", "start", "end"), [(LINEAR, 0.1, 0.9), (fm.CosinePath(), 0.8, 0.2)])
def test_convergence_order_on_nonuniform_grid(method, path, start, end):
    """dx/dt = -x^2 has the solutions 1/(t + c)."""
    c, counts, errors = torch.tensor([0.3, 0.6, 1.0], dtype=torch.float64), [80, 160, 320], []
    for steps in counts:
        times = start + (end - start) * fm.time_grid(steps, sway=-0.3, dtype=torch.float64)
        actual = fm.sample(lambda x, t: -x * x, 1 / (start + c), times=times, method=method, path=path)
        errors.append((actual - 1 / (end + c)).norm().item())
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(ORDERS[method], abs=0.25)


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun", "heun3", "rk4"])
@pytest.mark.parametrize("times", [[0, 0.1, 0.45, 1], [0.9, 0.5, 0.2]])
def test_runge_kutta_equals_torchdiffeq(method, times):
    x, times = torch.randn(5, 3), torch.tensor(times)
    expected = odeint(evaluate_ode, x, times, method={"heun": "heun2"}.get(method, method))
    assert_close(
        fm.sample(sine_model, x, times=times, method=method, trajectory=True), expected, atol=2e-6, rtol=0
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_dopri5_matches_torchdiffeq_steps_and_dense_output(direction):
    x = torch.randn(5, 3, dtype=torch.float64)
    times = torch.tensor([0, 0.01, 0.02, 0.3, 0.5, 1][::direction], dtype=torch.float64)
    our_model, baseline_model = RecordingModel(sine_model), RecordingModel(sine_model)
    actual = fm.sample(our_model, x, times=times, method="dopri5", rtol=1e-7, atol=1e-8, trajectory=True)
    expected = odeint(lambda t, x: baseline_model(x, t.expand(5)), x, times, rtol=1e-7, atol=1e-8)
    # torchdiffeq's last step passes the last time, where a flow model is undefined. Ours ends there.
    assert our_model.times[:-6] == pytest.approx(baseline_model.times[:-6], abs=1e-7)
    assert min(our_model.times) == 0 and max(our_model.times) == 1
    assert_close(actual[:3], expected[:3], atol=1e-11, rtol=0)
    assert_close(actual, expected, atol=3e-6, rtol=0)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-5, 1e-8])
def test_dopri5_error_follows_the_tolerance(tolerance):
    model, x = MixtureModel([[1.0, -2.0]], 0.2), torch.randn(4, 2, dtype=torch.float64)
    actual = fm.sample(model, x, method="dopri5", rtol=tolerance, atol=tolerance)
    assert tolerance / 1000 < (actual - model.transport(x, 0.0, 1.0)).abs().max() < 30 * tolerance


@pytest.mark.parametrize("method", ["dpmpp_2m", "unipc"])
@pytest.mark.parametrize(("steps", "shift"), [(2, 1.0), (7, 3.0), (25, 5.0)])
def test_multistep_equals_diffusers(method, steps, shift):
    diffusers = pytest.importorskip("diffusers")
    scheduler_class = (
        diffusers.UniPCMultistepScheduler if method == "unipc" else diffusers.DPMSolverMultistepScheduler
    )
    scheduler = scheduler_class(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)
    scheduler.set_timesteps(steps)
    states = [torch.randn(2, 3, 4)]
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas):
        states.append(
            scheduler.step(sine_model(states[-1], sigma.expand(2)), timestep, states[-1]).prev_sample
        )
    actual = fm.sample(
        sine_model, states[0], times=scheduler.sigmas, method=method, path=REVERSED, trajectory=True
    )
    assert_close(actual, torch.stack(states), atol=2e-5, rtol=0)


@pytest.mark.parametrize("prediction", ["velocity", "data", "noise", "score"])
@pytest.mark.parametrize("path", PATHS, ids=repr)
@pytest.mark.parametrize("method", ["midpoint", "unipc", "dopri5"])
def test_any_path_and_prediction_reaches_the_data(method, path, prediction):
    exact, x = MixtureModel([[1.0, -2.0]], 0.5, path, prediction), torch.randn(4, 2)
    options = {"method": method, "path": path, "prediction": prediction, "steps": 60}
    start, end = float(path.is_reversed), float(not path.is_reversed)
    # A fixed grid is less accurate where the path's speed is unbounded at an endpoint.
    tolerance = 2e-3 if method == "dopri5" else 0.08
    assert_close(
        fm.sample(exact, x, **options).double(), exact.transport(x, start, end), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("path", [fm.BridgePath(0.1), fm.CurvePath(lambda t, a, b: a + t * t * b)], ids=type)
def test_path_without_schedule_requires_velocity_solver(path):
    x = torch.randn(2, 2)
    assert_close(
        fm.sample(sine_model, x, steps=3, method="heun", path=path),
        fm.sample(sine_model, x, steps=3, method="heun"),
    )
    for options in ({"method": "unipc"}, {"prediction": "data"}, {"eta": 1.0}):
        with pytest.raises(ValueError, match="path must have the form"):
            fm.sample(sine_model, x, steps=3, path=path, **options)


@pytest.mark.parametrize("method", METHODS)
def test_reversed_grid_inverts_sample(method):
    model, noise = MixtureModel([[-1.0, 0.0], [1.0, 0.5]], 0.7, REVERSED), torch.randn(16, 2)
    times = fm.time_grid(400 if method == "euler" else 60, path=REVERSED)
    data = fm.sample(model, noise, times=times, method=method, path=REVERSED)
    assert_close(
        fm.sample(model, data, times=times.flip(0), method=method, path=REVERSED), noise, atol=0.03, rtol=0
    )


@pytest.mark.parametrize(
    "options", [{"method": "unipc", "steps": 30}, {"method": "dopri5"}, {"eta": 1.0, "steps": 150}], ids=str
)
@pytest.mark.parametrize("path", [LINEAR, fm.CosinePath().reversed()], ids=repr)
def test_samples_match_mixture_moments(options, path):
    model = MixtureModel([[-2.0, 1.0], [2.0, 1.0]], 0.5, path)
    actual = fm.sample(model, torch.randn(6000, 2), path=path, **options)
    assert actual[:, 0].sign().mean().abs() < 0.05
    folded = torch.stack([actual[:, 0].abs(), actual[:, 1]], 1)
    assert_close(folded.mean(0), torch.tensor([2.0, 1.0]), atol=0.03, rtol=0)
    assert_close(folded.std(0), torch.tensor([0.5, 0.5]), atol=0.02, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("path", "velocity"), [(LINEAR, 4.0), (REVERSED, -4.0)])
def test_both_directions_end_at_the_data(method, path, velocity):
    actual = fm.sample(
        lambda x, t: torch.full_like(x, velocity), torch.ones(1), steps=4, method=method, path=path
    )
    assert actual.item() == pytest.approx(5, abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("steps", [50, 250])
def test_bf16_state_does_not_drift(method, steps):
    x = torch.full((1, 2), 4, dtype=torch.bfloat16)
    actual = fm.sample(lambda x, t: torch.ones_like(x), x, steps=steps, method=method)
    assert actual.dtype == torch.bfloat16 and actual.tolist() == [[5, 5]]


def test_plain_euler():
    assert fm.sample(lambda x, t: x, torch.ones(1), steps=10).item() == pytest.approx(2.593742, abs=2e-6)


def test_n_steps_make_n_model_calls():
    x = torch.ones(1)
    for steps in range(1, 257):
        call_times = []
        fm.sample(lambda x, t: call_times.append(t) or x, x, steps=steps)  # noqa: B023
        assert len(call_times) == steps


@given(st.sampled_from(FIXED_STEP_METHODS), st.integers(1, 12), st.booleans())
def test_calls_stay_on_the_grid(method, steps, is_reversed):
    model = RecordingModel(sine_model)
    fm.sample(model, torch.ones(2, 1), steps=steps, method=method, path=REVERSED if is_reversed else LINEAR)
    assert len(model.times) == steps * CALLS_PER_STEP.get(method, 1)
    assert model.times[0] == is_reversed and model.times == sorted(model.times, reverse=is_reversed)
    assert all(0 <= t <= 1 for t in model.times)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x, t: x * math.nan, r"t=0: .*not finite"),
        (lambda x, t: torch.where(t[:, None] > 0.5, math.nan, x), r"t=0.5: .*not finite"),
        (lambda x, t: 4 * x * x, r"t=0.2[45]\d*: "),
        (lambda x, t: 1 / (0.5 - t[:, None]).abs().clamp(min=1e-30) ** 2, r"t=0.[45]\d*: .*underflow"),
    ],
)
def test_dopri5_error_reports_time_reached(model, message):
    with pytest.raises(RuntimeError, match=message):
        fm.sample(model, torch.ones(1, 1, dtype=torch.float64), method="dopri5", rtol=1e-3)


def test_dopri5_raises_at_step_limit(monkeypatch):
    monkeypatch.setattr("fmkernels.sampling.methods.adaptive.MAX_STEPS", 50)
    with pytest.raises(RuntimeError, match=r"t=.* after 50 steps"):
        fm.sample(lambda x, t: -1e7 * x, torch.ones(1, 1), method="dopri5")


def test_stepper_without_path_solves_any_ode():
    stepper, states = fm.Stepper(torch.ones(1), times=[-1, 0.5, 2], method="dopri5", path=None), []
    while not stepper.done:
        states += stepper.step(stepper.x)
    assert_close(torch.cat(states), torch.tensor([1.5, 3.0]).exp(), rtol=1e-4, atol=0)
    assert_close(stepper.state, states[-1])
    with pytest.raises(RuntimeError, match="done"):
        stepper.step(stepper.x)


def solve_with_tableau(tableau, x, steps):
    """The textbook Runge-Kutta loop, which stores every slope."""
    h = 1 / steps
    for step in range(steps):
        slopes = []
        for row in [[], *tableau.a]:
            point = x + h * sum(weight * slope for weight, slope in zip(row, slopes))
            slopes.append(evaluate_ode(x.new_tensor((step + sum(row)) * h), point))
        x = x + h * sum(weight * slope for weight, slope in zip(tableau.b, slopes))
    return x


@given(st.integers(1, 5), st.randoms(use_true_random=False))
def test_any_butcher_tableau_matches_textbook_loop(stage_count, random):
    a = [
        [*(random.choice([0, 0.1, -0.05]) for _ in range(i)), random.choice([0.25, 1 / 3])]
        for i in range(stage_count - 1)
    ]
    tableau = ButcherTableau(a, [random.choice([0, 0.2, 1 / 6]) for _ in range(stage_count)])
    x = torch.randn(2, 3, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TABLEAUX, "custom", tableau)
        assert_close(fm.sample(sine_model, x, steps=3, method="custom"), solve_with_tableau(tableau, x, 3))


def test_method_may_be_list_of_stages(monkeypatch):
    ralston = [
        Stage.of(0, "x", {"p1": {"x": 1, "slope": 2 / 3}}),
        Stage.of(2 / 3, "p1", {"x": {"x": 1 - Fraction(3, 8), "p1": Fraction(3, 8), "slope": 3 / 4}}),
    ]
    monkeypatch.setitem(TABLEAUX, "ralston", ralston)
    x, tableau = torch.randn(2, 3), ButcherTableau([[2 / 3]], [1 / 4, 3 / 4])
    assert_close(fm.sample(sine_model, x, steps=3, method="ralston"), solve_with_tableau(tableau, x, 3))


@pytest.mark.parametrize(("a", "b"), [([[1, 1]], [0, 1]), ([[1]], [1]), ([[0]], [0, 1])])
def test_invalid_tableau_raises(a, b):
    with pytest.raises(ValueError, match="row i of a"):
        ButcherTableau(a, b)


@pytest.mark.parametrize("method", ["euler", "heun", "rk4", "ab2", "dopri5"])
def test_zero_velocity_preserves_state_exactly(method):
    x = torch.randn(4, 50)
    assert torch.equal(fm.sample(lambda x, t: torch.zeros_like(x), x, steps=7, method=method), x)


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method, "prediction": "data"} for method in ("euler", "heun", "dopri5")),
        {"method": "unipc", "prediction": "data"},
        {"method": "dpmpp_2m"},
        {"eta": 0.7, "noise_sampler": torch.ones_like},
        {"inpaint": True},
    ],
    ids=["euler", "heun", "dopri5", "unipc", "dpmpp_2m", "sde", "inpaint"],
)
def test_learnable_schedule_gradient_matches_finite_differences(options):
    x = torch.randn(2, 3, dtype=torch.float64)
    if "inpaint" in options:
        options = {"inpaint": fm.Inpaint(x + 1, torch.tensor([True, False]))}
    options = {"rtol": 1e-6, "atol": 1e-6, **options} if options.get("method") == "dopri5" else options

    def compute_sum(bend):
        path = fm.AffinePath(lambda t: t + bend * t * (1 - t), lambda t: 1 - t)
        return fm.sample(
            sine_model, x, times=[0, 0.3, 0.5, 0.7], path=path, differentiable=True, **options
        ).sum()

    bend = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    expected = (compute_sum(0.3 + 1e-4) - compute_sum(0.3 - 1e-4)) / 2e-4
    assert_close(torch.autograd.grad(compute_sum(bend), bend)[0], expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("exponent", [0.7, 1.5])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_learnable_exponent_has_gradient_at_noise_endpoint(exponent, is_reversed):
    x = torch.randn(2, 3, dtype=torch.float64)

    def solve(exponent):
        path = fm.AffinePath(lambda t: t**exponent, lambda t: 1 - t**exponent)
        path = path.reversed() if is_reversed else path
        return fm.sample(sine_model, x, steps=2, prediction="data", path=path, differentiable=True).sum()

    assert torch.autograd.gradcheck(
        solve, torch.tensor(exponent, dtype=torch.float64, requires_grad=True), eps=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "unipc", "steps": 3, "guidance": 2.0, "uncond": sine_model},
        {"method": "dpmpp_2m", "times": [0.9, 0.5, 0.2, 0.0], "path": fm.VPPath().reversed()},
        {"method": "heun", "steps": 2, "prediction": "noise", "path": fm.LinearPath(0.1)},
        {"eta": 0.5, "steps": 2, "noise_sampler": torch.ones_like},
    ],
    ids=["unipc", "dpmpp_2m", "heun", "sde"],
)
def test_sample_compiles_with_dynamic_shapes(options):
    def solve(x):
        return fm.sample(sine_model, x, **options)

    torch.compiler.reset()
    x = torch.randn(2, 3)
    assert_close(torch.compile(solve, fullgraph=True, dynamic=True, backend="eager")(x), solve(x))
