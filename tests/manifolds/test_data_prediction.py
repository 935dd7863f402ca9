"""`prediction="data"` on a `GeodesicPath`, and a schedule for each factor of a product."""

import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.manifolds.cases import CASES

SE3 = {"rotation": fm.manifolds.SO3(), "position": fm.manifolds.Euclidean()}
SCHEDULES = {
    "linear": fm.LinearPath(),
    "reversed": fm.LinearPath().reversed(),
    "cosine": fm.CosinePath(),
    "square root": fm.PolynomialPath(0.5),
}


def sample_frames(*batch_shape):
    return {"rotation": CASES["matrix"].sample_points(*batch_shape), "position": torch.randn(*batch_shape, 3)}


@pytest.mark.parametrize("name", CASES)
def test_loss_is_the_squared_distance(backend, name):
    path, (pred, noise, data) = fm.GeodesicPath(CASES[name].manifold), CASES[name].sample_points(3, 2, 4)
    options, squares = {"path": path, "prediction": "data"}, path.manifold.distance(pred, data).square()
    tangent_count = math.prod(path.manifold.get_tangent_shape(data.shape))
    assert_close(fm.flow_matching_loss(pred, noise, data, 0.3, reduction="sum", **options), squares.sum())
    assert_close(
        fm.flow_matching_loss(pred, noise, data, torch.rand(2), **options), squares.sum() / tangent_count
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("schedule", ["reversed", "cosine"])
@pytest.mark.parametrize("is_time_tensor", [False, True])
def test_convert_maps_the_data_to_the_target_and_back(fast_backend, name, schedule, is_time_tensor):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold, path=SCHEDULES[schedule])
    (noise, data), t = case.sample_points(2, 3, 4), 0.2 + 0.6 * torch.rand(3) if is_time_tensor else 0.4
    x_t, target = fm.sample_path(noise, data, t, path=path)
    for ops in (fm, fm.reference):
        velocity = ops.convert(data, x_t, t, source="data", to="velocity", path=path)
        assert_close(velocity, target, rtol=1e-4, atol=1e-4)
        assert (
            case.compute_error(ops.convert(target, x_t, t, source="velocity", to="data", path=path), data)
            < 1e-5
        )
        assert_close(ops.convert(target, x_t, t, source="velocity", to="velocity", path=path), target)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_convert_at_and_near_the_data_endpoint(schedule):
    path, (x_t, data) = (
        fm.GeodesicPath(fm.manifolds.SO3(), path=SCHEDULES[schedule]),
        CASES["quaternion"].sample_points(2, 2),
    )
    options = {"source": "data", "to": "velocity", "path": path}
    with pytest.raises(ValueError, match="data does not determine a finite velocity"):
        fm.convert(data, x_t, 1.0, **options)
    t = torch.tensor([1 - 2.0**-14, 1.0])
    velocity = fm.convert(data, x_t, t, **options)
    assert_close(velocity[0], fm.convert(data, x_t, t[0].item(), **options)[0], rtol=1e-5, atol=0)
    assert not velocity[1].isfinite().any()
    assert_close(fm.convert(torch.ones(2, 3), x_t, 1.0, source="velocity", to="data", path=path), x_t)


@pytest.mark.parametrize("name", ["hypersphere", "torus", "quaternion", "matrix", "ball"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_sampling_with_the_exact_prediction_follows_the_path(fast_backend, name, schedule):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold, path=SCHEDULES[schedule])
    noise, data = case.sample_points(2, 6)
    options = {"path": path, "prediction": "data"}
    is_linear = schedule in ("linear", "reversed")
    for method, tolerance in {
        "euler": 1e-5 if is_linear else 0.05,
        "heun": 2e-3 if is_linear else 0.05,
        "dopri5": 1e-3,
    }.items():
        result = fm.sample(lambda x, t: data, noise, steps=16, method=method, **options)
        assert case.compute_error(result, data) < tolerance, method
    halfway = fm.sample(
        lambda x, t: data,
        fm.interpolate(noise, data, 0.3, path=path),
        times=[0.3, 0.5],
        method="dopri5",
        **options,
    )
    assert case.compute_error(halfway, fm.interpolate(noise, data, 0.5, path=path)) < 1e-3


@pytest.mark.parametrize("method", ["euler", "heun", "rk4", "ab2", "dopri5"])
@pytest.mark.parametrize("schedule", ["reversed", "square root"])
def test_euclidean_geodesics_give_the_solve_of_flat_space(method, schedule):
    noise, path = torch.randn(4, 3, dtype=torch.float64), SCHEDULES[schedule]
    expected, actual = [
        fm.sample(
            lambda x, t: x.sin() + t[:, None], noise, steps=5, method=method, path=path, prediction="data"
        )
        for path in (path, fm.GeodesicPath(fm.manifolds.Euclidean(), path=path))
    ]
    assert_close(actual, expected)


def test_guidance_combines_data_predictions_in_the_tangent_space():
    so3, (x, cond, uncond) = fm.manifolds.SO3(), CASES["quaternion"].sample_points(3, 4)
    options = {"model_kwargs": {"output": cond}, "uncond_kwargs": {"output": uncond}, "prediction": "data"}
    result = fm.sample(
        lambda x, t, output: output, x, times=[0.5, 0.6], path=fm.GeodesicPath(so3), guidance=2.0, **options
    )
    assert_close(result, so3.exp(x, 0.2 * (2 * so3.log(x, cond) - so3.log(x, uncond))))


@pytest.mark.parametrize("prediction", ["velocity", "data"])
@pytest.mark.parametrize("position_schedule", ["linear", "cosine"])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_each_factor_follows_its_own_schedule(prediction, position_schedule, is_reversed):
    schedules = {"position": SCHEDULES[position_schedule], "rotation": fm.PolynomialPath(0.5)}
    path = pickle.loads(pickle.dumps(fm.GeodesicPath(SE3, path=schedules)))
    path, noise, data = path.reversed() if is_reversed else path, sample_frames(4), sample_frames(4)

    def interpolate(t):
        return {key: fm.interpolate(noise[key], data[key], t, path=path[key]) for key in SE3}

    def model(x, t):
        if prediction == "data":
            return data
        return {key: fm.target_velocity(noise[key], data[key], t, path=path[key]) for key in SE3}

    start, end = (0.75, 0.4) if is_reversed else (0.25, 0.6)
    rotations = noise["rotation"], data["rotation"]
    assert_close(
        interpolate(start)["rotation"], fm.interpolate(*rotations, 0.5, path=fm.GeodesicPath(SE3["rotation"]))
    )
    flow = fm.FlowMatching(path=path, prediction=prediction)
    assert flow.compute_loss(model, data, noise=noise) < 1e-10
    result = flow.sample(model, interpolate(start), times=[start, end], method="dopri5")
    assert_close(result, interpolate(end), rtol=0, atol=1e-3)
    assert_close(flow.sample(model, noise, steps=32, method="midpoint"), data, rtol=0, atol=0.02)


def test_learned_schedule_gets_its_gradient_from_a_solve():
    exponent, (noise, data) = (
        torch.tensor(1.5, dtype=torch.float64),
        CASES["sphere"].sample_points(2, 3, dtype=torch.float64),
    )

    def solve(exponent):
        path = fm.GeodesicPath(
            CASES["sphere"].manifold, path=fm.AffinePath(lambda t: t**exponent, lambda t: 1 - t)
        )
        return fm.sample(
            lambda x, t: data, noise, times=[0.2, 0.4, 0.6], path=path, prediction="data", differentiable=True
        )

    assert torch.autograd.gradcheck(solve, [exponent.requires_grad_()], fast_mode=True)


@pytest.mark.parametrize(
    ("manifold", "schedules", "message"),
    [
        (SE3, {"rotation": fm.LinearPath()}, r"a path for each of the factors \['rotation', 'position'\]"),
        (SE3["rotation"], (fm.LinearPath(),), "path must be one path"),
        (SE3, {"rotation": fm.LinearPath(), "position": SCHEDULES["reversed"]}, "all or none of path"),
        (SE3, {"rotation": fm.LinearPath(), "position": fm.BridgePath(1.0)}, "must have the form"),
    ],
)
def test_bad_schedules(manifold, schedules, message):
    with pytest.raises(ValueError, match=message):
        fm.GeodesicPath(manifold, path=schedules)


def test_bad_predictions():
    path, x = fm.GeodesicPath(fm.manifolds.SO3()), CASES["quaternion"].sample_points(2)
    options = {"path": path, "prediction": "data"}
    with pytest.raises(ValueError, match=r"pred has shape \[2, 3\], but the target for data has \[2, 4\]"):
        fm.flow_matching_loss(x[:, :3], x, x, 0.5, **options)
    with pytest.raises(ValueError, match=r"pred must lie on SO3.*project\(pred\)"):
        fm.flow_matching_loss(2 * x, x, x, 0.5, **options)
    with pytest.raises(ValueError, match="model_output must lie on SO3"):
        fm.sample(lambda x, t: 2 * x, x, steps=2, **options)
    with pytest.raises(ValueError, match="undefined at t=1"):
        fm.sample(pytest.fail, x, times=[0.0, 1.0], method="heun", **options)
