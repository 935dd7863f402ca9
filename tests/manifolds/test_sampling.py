"""`sample` on a `GeodesicPath`."""

import math

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from examples.sphere import train_and_sample
from fmkernels.reference.geodesics import compute_metric_scale, to_rotation_matrix
from tests.manifolds.cases import CASES

NAMES = ["sphere", "torus", "quaternion", "matrix", "ball"]


def make_model(case):
    """A smooth velocity field that depends on x and t, and has a normal component on the sphere."""
    tangent_size = case.manifold.get_tangent_shape(case.point_shape)[-1]
    weights = torch.randn(math.prod(case.point_shape), tangent_size, dtype=torch.float64)

    def model(x, t, scale=1.0):
        features = (
            torch.sin(x * (2 * math.pi / 7)) if isinstance(case.manifold, fm.manifolds.FlatTorus) else x
        )
        velocity = scale * torch.sin(features.flatten(1) @ weights.to(x.dtype) + 2 * t[:, None])
        return velocity / compute_metric_scale(case.manifold, x)

    return model


def make_conditional_model(path, data):
    """The velocity field whose trajectories are the geodesics to `data`, on the linear schedule."""
    return lambda x, t: path.manifold.log(x, data) / (-t if path.is_reversed else 1 - t)[:, None]


@pytest.mark.parametrize("name", NAMES)
def test_each_method_has_its_full_order_and_stays_on_the_manifold(name):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    model, x = make_model(case), case.sample_points(16, dtype=torch.float64)

    def checked_model(x, t):
        assert case.compute_error(case.manifold.project(x), x) < 1e-13
        return model(x, t)

    expected = fm.sample(model, x, path=path, method="dopri5", rtol=1e-10, atol=1e-10)
    for method, order in {"euler": 1, "midpoint": 2, "heun": 2, "ab2": 2, "heun3": 3, "rk4": 4}.items():
        coarse = fm.sample(checked_model, x, steps=8, path=path, method=method)
        fine = fm.sample(model, x, steps=16, path=path, method=method)
        assert case.compute_error(case.manifold.project(fine), fine) < 1e-13
        assert (
            math.log2(case.compute_error(coarse, expected) / case.compute_error(fine, expected)) > order - 0.3
        ), method


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_euler_follows_a_geodesic_exactly(fast_backend, name, is_reversed, dtype):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    path, (noise, data) = path.reversed() if is_reversed else path, case.sample_points(2, 16, dtype=dtype)
    tolerance = 2e-5 + 8 * torch.finfo(dtype).eps
    with torch.inference_mode():
        states = fm.sample(make_conditional_model(path, data), noise, steps=2, path=path, trajectory=True)
    assert states.dtype == dtype and case.compute_error(states[2], data) < tolerance
    assert case.compute_error(states[1], fm.interpolate(noise, data, 0.5, path=path)) < tolerance


@pytest.mark.parametrize("name", ["sphere", "quaternion"])
@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5"])
def test_guidance_frozen_points_and_gradients(name, method):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    model, x, frozen = (
        make_model(case),
        case.sample_points(3, dtype=torch.float64),
        torch.tensor([False, True, False]),
    )
    options = {"path": path, "method": method, "steps": 3}

    def solve(scale, **extra_options):
        return fm.sample(model, x, model_kwargs={"scale": scale}, **options, **extra_options)

    expected = solve(0.8)
    assert_close(solve(0.5, guidance=2.0, uncond_kwargs={"scale": 0.2}), expected)
    scales = torch.tensor([[0.5]] * 3).double(), torch.tensor([[0.2]] * 3).double()
    assert_close(
        solve(scales[0], guidance=2.0, uncond="second", uncond_kwargs={"scale": scales[1]}), expected
    )
    partly_frozen = solve(0.8, frozen=frozen)
    assert torch.equal(partly_frozen[1], x[1])
    assert_close(partly_frozen[~frozen], expected[~frozen], rtol=0, atol=1e-3)
    scale = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(solve(scale, differentiable=True).sum(), scale)
    assert_close(gradient, (solve(0.8001) - solve(0.7999)).sum() / 2e-4, rtol=0, atol=2e-3)


def test_se3_is_a_dict_state(fast_backend):
    path = fm.GeodesicPath({"rotation": fm.manifolds.SO3(), "position": fm.manifolds.Euclidean()})
    noise, data = (
        {"rotation": CASES["matrix"].sample_points(4), "position": torch.randn(4, 3)} for _ in range(2)
    )

    def model(x, t):
        return {key: path.manifold[key].log(x[key], data[key]) / (1 - t[:, None]) for key in x}

    flow = fm.FlowMatching(path=path)
    assert flow.compute_loss(model, data, t=0.9 * torch.rand(4)) < 1e-9
    assert_close(flow.sample(model, noise, steps=3), data)


def test_model_trained_on_the_sphere_approaches_the_target_density(tmp_path):
    distances = train_and_sample(400, tmp_path / "sphere.png")
    assert distances["model"] < 0.35 * distances["uniform"]
    assert (tmp_path / "sphere.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": "noise"}, "prediction='noise' requires an affine path"),
        ({"frozen": [[True, False, False, False]]}, "all coordinates of a point"),
        ({"method": "unipc"}, "method='unipc' requires"),
        ({"eta": 0.5}, "eta"),
        ({"x": [[2.0, 0, 0, 0]]}, "x must lie on SO3"),
        ({}, r"model_output has shape \[1, 4\], but a tangent vector at x has \[1, 3\]"),
    ],
)
def test_bad_input(options, message):
    options = {**options, "x": torch.tensor(options.get("x", [[1.0, 0, 0, 0]]))}
    options["frozen"] = torch.tensor(options.get("frozen", False))
    with pytest.raises(ValueError, match=message):
        fm.sample(lambda x, t: x, steps=2, path=fm.GeodesicPath(fm.manifolds.SO3()), **options)


@pytest.mark.parametrize("name", NAMES)
def test_no_op_reads_a_value_or_mixes_devices(name):
    """A meta tensor has no values, so any read that would synchronize a GPU raises."""
    path = fm.GeodesicPath(CASES[name].manifold, path=fm.CosinePath())
    flow, data = fm.FlowMatching(path=path), CASES[name].sample_points(4).to("meta")
    output = torch.empty(path.manifold.get_tangent_shape(data.shape), device="meta")
    mask = torch.empty(4, dtype=torch.bool, device="meta")
    assert flow.compute_loss(
        lambda x, t: output, data, noise=data if name == "ball" else None, mask=mask
    ).is_meta
    for t in (0.5, torch.tensor(0.5)):
        assert fm.flow_matching_loss(output, data, data, t, path=path, mask=mask).is_meta
    for method in ("euler", "midpoint"):
        assert flow.sample(lambda x, t: output, data, steps=1, method=method).is_meta


@pytest.mark.parametrize("method", ["euler", "heun", "dopri5"])
def test_16_bit_torus_points_stay_below_the_period(method):
    inputs = []

    def model(x, t):
        inputs.append(x)
        return torch.full(x.shape, 0.499)

    x, path = torch.tensor([[0.5, 1.0]]).bfloat16(), fm.GeodesicPath(fm.manifolds.FlatTorus(1.0))
    result = fm.sample(model, x, steps=2, method=method, path=path, frozen=torch.tensor([[False, True]]))
    assert result.tolist() == [[0.0, 1.0]]
    assert all(point[0, 0] < 1 for point in inputs)


def test_state_must_have_the_structure_of_the_product():
    x, path = torch.ones(1, 2), fm.GeodesicPath({"angle": fm.manifolds.FlatTorus()})
    with pytest.raises(ValueError, match=r"path.manifold\['position'\] is missing"):
        fm.sample(lambda x, t: x, {"position": x, "angle": x}, steps=1, path=path)
    with pytest.raises(TypeError, match=r"x must be a dict with the keys \['angle'\]"):
        fm.sample(lambda x, t: x, x, steps=1, path=path)


@pytest.mark.parametrize("padding", [0.0, math.nan])
@pytest.mark.parametrize("name", NAMES)
def test_compute_loss_replaces_only_invalid_masked_points(name, padding):
    case, inputs = CASES[name], []
    flow = fm.FlowMatching(path=fm.GeodesicPath(case.manifold))
    noise, data, mask = case.sample_points(3), case.sample_points(3), torch.tensor([True, False, False])

    def model(x, t):
        inputs.append(x)
        return torch.ones(case.manifold.get_tangent_shape(x.shape))

    expected = flow.compute_loss(model, data, noise=noise, t=0.3, mask=mask)
    noise[2] = data[2] = padding
    assert_close(flow.compute_loss(model, data, noise=noise, t=0.3, mask=mask), expected)
    assert inputs[1].isfinite().all()
    assert_close(inputs[1][:2], fm.interpolate(noise[:2], data[:2], 0.3, path=flow.path))


@pytest.mark.parametrize("name", ["sphere", "hypersphere", "quaternion", "matrix", "ball"])
@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_guidance_statistics_use_the_metric(name, method):
    """c = 0 and |c - u| = 2, so the clipped difference moves each point by 0.5 in one unit of time."""
    manifold, (x, y, u) = CASES[name].manifold, CASES[name].sample_pair(3, 2.0)

    def model(x, t, is_conditional):
        direction = manifold.log(x, y)
        norm = compute_metric_scale(manifold, x) * direction.norm(dim=-1, keepdim=True)
        return direction * (0 if is_conditional else -2 / norm)

    result = fm.sample(
        model,
        x,
        steps=4,
        method=method,
        path=fm.GeodesicPath(manifold),
        guidance=fm.Guidance(2.0, apg=fm.APG(max_norm=0.5)),
        model_kwargs={"is_conditional": True},
        uncond_kwargs={"is_conditional": False},
    )
    assert_close(result, manifold.exp(x, u / 4), rtol=0, atol=1e-5)


def test_rescaled_guidance_is_the_same_for_quaternions_and_matrices():
    so3, quaternions = fm.manifolds.SO3(), CASES["quaternion"].sample_points(2, 5)
    cond, uncond = torch.randn(2, 2, 5, 3)
    guided = uncond + 3 * (cond - uncond)
    expected = guided * (cond.std((1, 2)) / guided.std((1, 2)))[:, None, None]
    for x in (quaternions, to_rotation_matrix(quaternions)):
        options = {"model_kwargs": {"output": cond}, "uncond_kwargs": {"output": uncond}, "steps": 1}
        guidance = fm.Guidance(3.0, rescale=1.0)
        result = fm.sample(
            lambda x, t, output: output, x, path=fm.GeodesicPath(so3), guidance=guidance, **options
        )
        assert_close(result, so3.exp(x, expected))


@pytest.mark.parametrize("name", ["sphere", "hypersphere", "matrix"])
def test_frozen_mask_may_have_the_shape_of_x(name):
    path, x = fm.GeodesicPath(CASES[name].manifold), CASES[name].sample_points(2)
    model, frozen = make_model(CASES[name]), torch.zeros_like(x, dtype=torch.bool)
    frozen[0] = True
    result = fm.sample(model, x, steps=2, path=path, frozen=frozen)
    assert torch.equal(result[0], x[0])
    assert_close(result[1], fm.sample(model, x, steps=2, path=path)[1])
