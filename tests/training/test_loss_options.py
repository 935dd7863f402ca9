"""Predictions, penalties and weightings, on every path."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.accuracy import to_float64
from tests.helpers.paths import ALL_PATHS, PREDICTIONS, make_z

PENALTIES = ["l2", "l1", "huber", "pseudo_huber"]
WEIGHTINGS = [None, "sigma_sqrt", "cosmap", "jit", "adaptive"]


def run_with_gradients(op, tensors, **options):
    """The op's results, then the gradients of its last one to each floating-point tensor."""
    results = op(*tensors, **options)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    requires_grad_inputs = [x for x in (*tensors, *options.values()) if getattr(x, "requires_grad", False)]
    return results + list(
        torch.autograd.grad(results[-1].sum(), requires_grad_inputs, materialize_grads=True)
    )


def to_tensor_options(options):
    """Converts lists to tensors inside the test, where the backend's device is the default."""
    return {
        name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()
    }


def make_inputs():
    """pred, noise and data."""
    return torch.ones(1), torch.ones(1), torch.full((1,), 5.0)


def assert_all_close(actual, expected, tolerance=2e-5):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert_close(
            actual_value.double(),
            expected_value.double(),
            rtol=0,
            atol=tolerance * (expected_value.abs().max().item() + 0.1),
        )


@settings(max_examples=200)
@given(
    name=st.sampled_from(list(ALL_PATHS)),
    prediction=st.sampled_from(PREDICTIONS),
    penalty=st.sampled_from(PENALTIES),
    weighting=st.sampled_from(WEIGHTINGS),
    reduction=st.sampled_from(["mean", "sum", "sample", "none"]),
    op=st.sampled_from(["flow_matching_loss", "fused_flow_matching"]),
    time_ndim=st.integers(-1, 2),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_options_match_float64(name, prediction, penalty, weighting, reduction, op, time_ndim, flags):
    torch.manual_seed(0)
    path, (masked, weighted, is_reversed) = ALL_PATHS[name], flags
    if prediction == "score" and isinstance(path, fm.CurvePath):
        prediction = "velocity"
    shape = (3, 4, 5)
    t = 0.3 if time_ndim < 0 else (0.02 + 0.96 * torch.rand(shape[:time_ndim])).requires_grad_()
    tensors = [*(torch.randn(shape, requires_grad=True) for _ in range(3)), t]
    options = {
        "path": path.reversed() if is_reversed else path,
        "z": make_z(path, tensors[0]),
        "prediction": prediction,
        "penalty": penalty,
        "delta": (0.2 + torch.rand(3)).requires_grad_() if "huber" in penalty else None,
        "weighting": weighting,
        "weight": torch.rand(3, 1, 5, requires_grad=True) if weighted else None,
        "mask": torch.rand(3, 4) < 0.6 if masked else None,
        "reduction": reduction,
    }
    expected = run_with_gradients(
        getattr(fm.reference, op),
        [*map(to_float64, tensors)],
        **{k: to_float64(x) for k, x in options.items()},
    )
    assert_all_close(run_with_gradients(getattr(fm, op), tensors, **options), expected)


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"prediction": "velocity"}, 16),
        ({"prediction": "data"}, 25),
        ({"prediction": "noise"}, 1),
        ({"prediction": "score"}, 1 / 0.75**2),
        ({"penalty": "l1"}, 4),
        ({"penalty": "huber"}, 3.5),
        ({"penalty": "huber", "delta": 5}, 8),
        ({"penalty": "pseudo_huber", "delta": 3.0}, 6),
        ({"weighting": "sigma_sqrt"}, 16 / 0.75**2),
        ({"weighting": "sigma_sqrt", "path": fm.LinearPath().reversed()}, 256),
        ({"weighting": "cosmap"}, 32 / (math.pi * 0.625)),
        ({"weighting": "jit", "prediction": "data"}, 25 / 0.75**2),
        ({"weighting": "adaptive", "power": 0.5}, 16 / 16.01**0.5),
        ({"path": fm.BridgePath(1), "z": [1.0], "prediction": "score"}, 1 / 0.1875),
    ],
)
def test_worked_values(backend, options, loss):
    pred, noise, data = (torch.full((1,), x) for x in (0.0, 1.0, 5.0))
    options = to_tensor_options(options)
    for t in (0.25, torch.tensor([0.25])):
        assert fm.flow_matching_loss(pred, noise, data, t, **options).item() == pytest.approx(loss, rel=1e-6)


def test_huber_matches_torch_to_the_second_derivative():
    residual = torch.tensor([-3.0, -0.2, 0.0, 0.4, 2.0], requires_grad=True)

    def compute_derivatives(loss):
        (first,) = torch.autograd.grad(loss, residual, create_graph=True)
        return loss, first, torch.autograd.grad(first.sum(), residual)[0]

    assert_close(
        compute_derivatives(fm.regression_loss(residual, torch.zeros(5), penalty="huber", delta=0.5)),
        compute_derivatives(torch.nn.functional.huber_loss(residual, torch.zeros(5), delta=0.5)),
    )


def test_pseudo_huber_is_accurate_for_small_residuals(backend):
    residual = torch.full((1,), 1e-5, requires_grad=True)
    loss = fm.regression_loss(residual, torch.zeros(1), penalty="pseudo_huber")
    assert loss.item() == pytest.approx(5e-11, rel=1e-5)
    assert torch.autograd.grad(loss, residual)[0].item() == pytest.approx(1e-5, rel=1e-5)


@pytest.mark.parametrize(
    ("residual", "delta", "expected_loss", "expected_gradient"),
    [
        (1e20, 1.0, 1e20, 1.0),
        (3.0, 1e25, 4.5, 3.0),
        (-3e38, 0.5, 1.5e38, -0.5),
        (3.0, 1e18, 4.5, 3.0),
        (1e10, 1e-30, 1e-20, 1e-30),
    ],
)
def test_pseudo_huber_does_not_overflow(backend, residual, delta, expected_loss, expected_gradient):
    pred = torch.full((1,), residual, requires_grad=True)
    actual = run_with_gradients(
        fm.regression_loss, [pred, torch.zeros(1)], penalty="pseudo_huber", delta=delta
    )
    assert [x.item() for x in actual] == pytest.approx([expected_loss, expected_gradient], rel=1e-5, abs=0)


@pytest.mark.parametrize("residual", [1e19, 2e19, 1e30, 1e200])
def test_float64_pseudo_huber_does_not_overflow(residual):
    pred = torch.tensor([residual], dtype=torch.float64)
    assert fm.regression_loss(pred, 0 * pred, penalty="pseudo_huber").item() == pytest.approx(residual)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("residual", [math.inf, -math.inf, math.nan])
def test_non_finite_residual_gives_a_non_finite_loss(fast_backend, penalty, residual):
    assert not fm.regression_loss(torch.full((1,), residual), torch.zeros(1), penalty=penalty).isfinite()


@pytest.mark.parametrize("ops", [fm, fm.reference], ids=["fused", "reference"])
def test_invalid_tensor_denominator_gives_nan(backend, ops):
    pred = torch.ones(2, requires_grad=True)
    for denominator in (math.inf, -math.inf, -2.0, math.nan, -2):
        options = {"denominator": torch.tensor(denominator)}
        loss, gradient = run_with_gradients(ops.regression_loss, [pred, torch.zeros(2)], **options)
        assert loss.isnan() and gradient.isnan().all()
    assert ops.regression_loss(pred, torch.zeros(2), denominator=torch.tensor(4)) == 0.5


@pytest.mark.parametrize("ops", [fm, fm.reference], ids=["fused", "reference"])
def test_overflow_of_the_adaptive_sum_gives_nan(fast_backend, ops):
    assert ops.regression_loss(torch.full((1, 8), 1e19), torch.zeros(1, 8), weighting="adaptive").isnan()


@settings(max_examples=120)
@given(
    name=st.sampled_from([*ALL_PATHS, "learned", "learned_curve"]),
    is_reversed=st.booleans(),
    prediction=st.sampled_from(PREDICTIONS),
    weighting=st.sampled_from(WEIGHTINGS),
    op=st.sampled_from(["flow_matching_loss", "fused_flow_matching"]),
    shapes=st.sampled_from([((4, 3), (4, 3)), ((4,), (4, 3)), ((4, 3), (4,)), ((4,), (4, 1, 2))]),
    backend_name=st.sampled_from(["cpu", "reference"]),
)
def test_masked_endpoint_times_get_zero_gradients(
    name, is_reversed, prediction, weighting, op, shapes, backend_name
):
    power = torch.tensor(0.7, requires_grad=True)
    path = {
        **ALL_PATHS,
        "learned": fm.AffinePath(lambda t: t**power, lambda t: (1 - t) ** power),
        "learned_curve": fm.CurvePath(lambda t, noise, data: t**power * data + (1 - t).sqrt() * noise),
    }[name]
    if prediction == "score" and isinstance(path, fm.CurvePath):
        prediction = "velocity"
    pred, noise, data = torch.randn(3, 4, 3, 2)
    t, mask = torch.full(shapes[0], 0.3), torch.ones(shapes[1], dtype=torch.bool)
    mask[:2] = False
    options = {"prediction": prediction, "weighting": weighting, "mask": mask, "z": make_z(path, data)}
    options["path"] = path.reversed() if is_reversed else path

    def compute_results(ops, t):
        with fm.use_backend(backend_name):
            results = getattr(ops, op)(pred.requires_grad_(), noise, data, t.requires_grad_(), **options)
        loss = results if op == "flow_matching_loss" else results[2]
        return loss, *torch.autograd.grad(loss, [pred, t, power], materialize_grads=True)

    expected = compute_results(fm, t.clone())
    t[0], t[1] = 0, 1
    actual = compute_results(fm, t)
    assert_close(actual, expected)
    assert not actual[2][:2].any()
    if not isinstance(path, fm.CurvePath):
        assert_all_close(compute_results(fm.reference, t), expected)


def test_mask_does_not_change_the_fused_x_t_or_target():
    (pred, noise, data), t = torch.randn(3, 2, 3), torch.tensor([0.2, 0.9], requires_grad=True)
    x_t, target, _ = fm.fused_flow_matching(pred, noise, data, t, path=fm.VPPath(), mask=t < 0.5)
    expected = fm.sample_path(noise, data, t, path=fm.VPPath())
    assert_close((x_t, target), expected)
    assert_close(*(torch.autograd.grad((a + b).sum(), t) for a, b in ((x_t, target), expected)))


@pytest.mark.parametrize("penalty", ["huber", "pseudo_huber"])
def test_masked_nan_options_get_zero_gradients(backend, penalty):
    pred, mask = torch.ones(2, requires_grad=True), torch.tensor([True, False])
    options = {name: torch.tensor([0.5, math.nan], requires_grad=True) for name in ("delta", "weight")}
    loss, *gradients = run_with_gradients(
        fm.regression_loss, [pred, torch.zeros(2)], penalty=penalty, mask=mask, **options
    )
    assert loss.isfinite() and all(gradient[0] > 0 and gradient[1] == 0 for gradient in gradients)


@settings(max_examples=60)
@given(
    st.sampled_from(list(ALL_PATHS)),
    st.sampled_from(PREDICTIONS),
    st.sampled_from(PENALTIES),
    st.sampled_from(WEIGHTINGS),
    st.sampled_from(["cpu", "reference"]),
)
def test_masked_nans_reach_no_value_or_gradient(name, prediction, penalty, weighting, backend_name):
    path, mask = ALL_PATHS[name], torch.tensor([[True, False, True]] * 2)
    if prediction == "score" and isinstance(path, fm.CurvePath):
        prediction = "velocity"
    fields = torch.randn(4, 2, 3)
    t = torch.tensor([0.3, 0.6], requires_grad=True)
    options = {
        "path": path,
        "prediction": prediction,
        "penalty": penalty,
        "weighting": weighting,
        "mask": mask,
    }

    def compute_results(fill_value):
        pred, noise, data, z = (x.masked_fill(~mask, fill_value).requires_grad_() for x in fields)
        with fm.use_backend(backend_name):
            return run_with_gradients(
                fm.flow_matching_loss, [pred, noise, data, t], z=z if path.needs_z else None, **options
            )

    assert_close(compute_results(math.nan), compute_results(0.0))


@pytest.mark.parametrize("path", [fm.LinearPath(), fm.VPPath()], ids=["linear", "vp"])
@pytest.mark.parametrize("options", [{}, {"prediction": "score"}, {"weighting": "sigma_sqrt"}], ids=str)
def test_masked_endpoint_times_do_not_change_the_loss(path, options):
    pred, t = torch.randn(1, 2, 3, requires_grad=True), torch.tensor([[0.5, 1.0]])
    noise, data = torch.randn(2, 1, 2, 3)
    actual = run_with_gradients(
        fm.flow_matching_loss, [pred, noise, data, t], path=path, mask=t < 1, **options
    )
    expected = run_with_gradients(
        fm.flow_matching_loss, [pred, noise, data, 0.5], path=path, mask=t < 1, **options
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("prediction", ["data", "noise"])
def test_infinite_velocity_does_not_affect_other_targets(prediction):
    one, noise, data = make_inputs()
    results = fm.fused_flow_matching(0 * one, noise, data, one, path=fm.VPPath(), prediction=prediction)
    target = 5 if prediction == "data" else 1
    assert [x.item() for x in results] == [5, target, target**2]


@pytest.mark.parametrize(
    "options",
    [
        {"prediction": "score"},
        {"weighting": "sigma_sqrt"},
        {"penalty": "huber", "delta": [-1.0]},
        {"penalty": "pseudo_huber", "delta": [-1.0]},
    ],
)
def test_undefined_loss_is_not_finite(options):
    assert not fm.flow_matching_loss(*make_inputs(), torch.ones(1), **to_tensor_options(options)).isfinite()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prediction": "x0"}, ValueError, "prediction must be one of 'velocity', 'data', 'noise', 'score'"),
        ({"penalty": "mse"}, ValueError, "penalty must be one of 'l2', 'l1', 'huber', 'pseudo_huber'"),
        (
            {"weighting": "snr"},
            ValueError,
            "weighting must be one of 'sigma_sqrt', 'cosmap', 'jit', 'adaptive'",
        ),
        ({"delta": 1.0}, ValueError, "delta requires"),
        ({"penalty": "huber", "delta": 0}, ValueError, "delta must be greater than 0"),
        ({"penalty": "huber", "delta": "1"}, TypeError, "delta must be a number"),
        ({"penalty": "huber", "delta": [1.0, 1.0]}, ValueError, "delta has shape"),
        ({"denominator": math.inf}, ValueError, "denominator must not be negative, infinite or NaN"),
        ({"denominator": np.float32(-1)}, ValueError, "denominator must not be negative"),
        ({"power": 0.5}, ValueError, "power requires"),
        ({"weighting": "adaptive", "power": -1}, ValueError, "power must be at least 0"),
        ({"weighting": "sigma_sqrt"}, ValueError, "infinite at t=1"),
        ({"prediction": "score"}, ValueError, "score is infinite at t=1"),
        ({"prediction": "score", "path": ALL_PATHS["affine"]}, ValueError, "score is infinite at t=1"),
        ({"prediction": "score", "path": ALL_PATHS["curve"]}, ValueError, "CurvePath has none"),
        ({"prediction": "data", "path": fm.BridgePath(1)}, ValueError, "pass z="),
        ({"prediction": "data", "path": fm.BridgePath(1), "z": [1.0, 1.0]}, ValueError, "z has shape"),
        ({"prediction": "data", "path": "cosine"}, TypeError, "path must be a path"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fm.flow_matching_loss(*make_inputs(), 1.0, **to_tensor_options(options))


def test_regression_rejects_noise_level_weightings():
    with pytest.raises(ValueError, match="weighting must be one of 'adaptive'"):
        fm.regression_loss(torch.ones(1), torch.ones(1), weighting="jit")


@pytest.mark.parametrize("name", ALL_PATHS)
@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_integer_timesteps_are_rejected(name, prediction):
    options = {"path": ALL_PATHS[name], "z": make_z(ALL_PATHS[name], torch.ones(1)), "prediction": prediction}
    for t, error in [
        (torch.tensor([500.0]), ValueError),
        (-0.1, ValueError),
        (torch.tensor([1]), TypeError),
        (1, TypeError),
    ]:
        with pytest.raises(error, match="t must"):
            fm.flow_matching_loss(*make_inputs(), t, **options)


@pytest.mark.parametrize("name", sorted(set(fm.reference.__all__) - {"discrete"}))
def test_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(fm.reference, name)) == inspect.signature(getattr(fm, name))
