"""`GeodesicPath` in the training ops."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.paths import AFFINE_PATHS
from tests.manifolds.cases import CASES, CURVED_CASES

SPHERE_PATH = fm.GeodesicPath(fm.manifolds.Sphere())


def test_worked_value(backend):
    noise, data = torch.eye(3)[:2]
    x_t, target, loss = fm.fused_flow_matching(torch.zeros(3), noise, data, 1 / 3, path=SPHERE_PATH)
    assert_close(x_t, torch.tensor([0.866025, 0.5, 0]))
    assert_close(target, torch.tensor([-0.785398, 1.360350, 0]))
    assert loss.item() == pytest.approx((math.pi / 2) ** 2 / 3)


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(CASES)),
    schedule=st.sampled_from(list(AFFINE_PATHS)),
    is_reversed=st.booleans(),
    time_ndim=st.integers(-1, 2),
    mask_ndim=st.integers(0, 3),
    options=st.sampled_from([{}, {"weighting": "cosmap"}, {"weighting": "adaptive"}, {"reduction": "none"}]),
    prediction=st.sampled_from(["velocity", "data"]),
)
def test_values_and_gradients_match_the_reference(
    name, schedule, is_reversed, time_ndim, mask_ndim, options, prediction
):
    torch.manual_seed(0)
    path = fm.GeodesicPath(CASES[name].manifold, path=AFFINE_PATHS[schedule])
    noise, data = CASES[name].sample_points(2, 3, 5, dtype=torch.float64)
    pred = torch.randn(path.manifold.get_tangent_shape(data.shape), dtype=torch.float64)
    t = 0.3 if time_ndim < 0 else 0.05 + 0.9 * torch.rand((3, 5)[:time_ndim], dtype=torch.float64)
    mask = torch.rand(pred.shape[:mask_ndim]) < 0.7 if mask_ndim else None
    options = {"path": path.reversed() if is_reversed else path, "mask": mask, **options}
    if prediction == "data":
        pred, options["prediction"] = CASES[name].sample_points(3, 5, dtype=torch.float64), prediction

    def compute_results(ops, dtype):
        inputs = [
            x.to(dtype).requires_grad_() if isinstance(x, torch.Tensor) else x for x in (pred, noise, data, t)
        ]
        # The gradient in a normal direction depends on how a formula extends off the manifold.
        output = path.manifold.project(inputs[0]) if prediction == "data" else inputs[0]
        points = [path.manifold.project(x) for x in inputs[1:3]]
        results = ops.fused_flow_matching(output, *points, inputs[3], **options)
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        return *results, *torch.autograd.grad(results[0].sum() + results[2].sum(), tensors)

    expected = compute_results(fm.reference, torch.float64)
    assert_close(compute_results(fm, torch.float64), expected)
    for actual_value, expected_value in zip(compute_results(fm, torch.float32), expected):
        assert actual_value.dtype == torch.float32
        assert_close(
            actual_value.double(), expected_value, rtol=0, atol=3e-5 * (1 + expected_value.abs().max().item())
        )


@pytest.mark.parametrize("name", CASES)
def test_target_is_the_derivative_of_x_t_and_all_ops_agree(fast_backend, name):
    path = fm.GeodesicPath(CASES[name].manifold, path=fm.CosinePath().reversed())
    (noise, data), t = CASES[name].sample_points(2, 6), torch.rand(6)
    x_t, dx_dt = torch.func.jvp(lambda t: fm.interpolate(noise, data, t, path=path), (t,), (torch.ones(6),))
    target = fm.target_velocity(noise, data, t, path=path)
    assert_close(path.manifold.to_ambient(x_t, target), dx_dt)
    assert_close(fm.sample_path(noise, data, t, path=path), (x_t, target))
    # A GPU fuses the last multiplication of the target with the subtraction, and so does not round it.
    assert fm.flow_matching_loss(target, noise, data, t, path=path) <= (1e-12 if data.is_cuda else 0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("distance", [0, 1e-7, 1e-3, 3.1])
def test_gradients_at_small_and_large_angles(name, distance):
    path, (x, y, _) = fm.GeodesicPath(CASES[name].manifold), CASES[name].sample_pair(1, distance)
    inputs = [x, y if distance else x.clone(), torch.tensor([0.3], dtype=torch.float64)]

    def compute_gradients(dtype):
        tensors = [value.to(dtype).requires_grad_() for value in inputs]
        return torch.autograd.grad(sum(value.sum() for value in fm.sample_path(*tensors, path=path)), tensors)

    tensors = [value.clone().requires_grad_() for value in inputs]
    assert torch.autograd.gradcheck(lambda *args: fm.sample_path(*args, path=path), tensors, fast_mode=True)
    assert_close(
        compute_gradients(torch.float32),
        compute_gradients(torch.float64),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", ["sphere", "quaternion"])
def test_second_derivatives_at_angle_zero(name):
    path, x = fm.GeodesicPath(CASES[name].manifold), CASES[name].sample_points(1, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    assert torch.autograd.gradgradcheck(
        lambda x, y: fm.sample_path(x, y, 0.3, path=path), inputs, fast_mode=True
    )


@pytest.mark.parametrize("name", CURVED_CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-6, 1e-3])
def test_antipodes_give_one_valid_geodesic(name, dtype, gap):
    case, path = CASES[name], fm.GeodesicPath(CASES[name].manifold)
    x, y, _ = case.sample_pair(100, math.pi - gap)
    if isinstance(case.manifold, fm.manifolds.Sphere) and not gap:
        x[:2] = torch.eye(x.shape[1])[:2]
        y = -x
    x, y = x.to(dtype).requires_grad_(), y.to(dtype).requires_grad_()
    compute_dtype, tolerance = torch.promote_types(dtype, torch.float32), 8 * torch.finfo(dtype).eps
    assert case.compute_error(fm.interpolate(x, y, 1.0, path=path), y) < 2 * tolerance
    x_t, target = fm.sample_path(x, y, 0.25, path=path, dtype=compute_dtype)
    assert_close(target.norm(dim=-1), target.new_full((100,), math.pi - gap), rtol=tolerance, atol=0)
    assert case.compute_error(case.manifold.exp(x_t, 0.75 * target), y) < 2 * tolerance
    assert torch.equal(fm.target_velocity(x, y, 0.25, path=path), target)
    assert fm.flow_matching_loss(target, x, y, 0.25, path=path) == 0
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(x_t.sum() + target.sum(), [x, y])
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_inputs_are_rounded_once(fast_backend, name, dtype):
    case, path, t = CASES[name], fm.GeodesicPath(CASES[name].manifold), torch.rand(100)
    noise, data = case.sample_points(2, 100, dtype=dtype)
    with torch.autocast(data.device.type, dtype):
        x_t, target = fm.sample_path(noise, data, t, path=path)
    projected = [case.manifold.project(x.double()) for x in (noise, data)]
    expected_x_t, expected_target = fm.reference.sample_path(*projected, t.double(), path=path)
    assert (x_t.dtype, target.dtype) == (dtype, torch.float32)
    assert case.compute_error(x_t, expected_x_t) < torch.finfo(dtype).eps * (4 if name == "torus" else 1.5)
    assert_close(target.double(), expected_target, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("padding", [0.0, math.nan])
@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_masked_points_reach_no_value_or_gradient(fast_backend, name, padding, prediction):
    path = fm.GeodesicPath(CASES[name].manifold, path=fm.PolynomialPath(0.5))
    (noise, data), t = CASES[name].sample_points(2, 2, 3), torch.full((2, 3), 0.4)
    pred, mask = torch.randn(path.manifold.get_tangent_shape(data.shape)), torch.arange(3).expand(2, 3) < 2
    pred = CASES[name].sample_points(2, 3) if prediction == "data" else pred

    def compute_results():
        inputs = [x.clone().requires_grad_() for x in (pred, noise, data, t)]
        loss = fm.flow_matching_loss(*inputs, path=path, mask=mask, prediction=prediction)
        return loss, *torch.autograd.grad(loss, inputs, materialize_grads=True)

    expected = compute_results()
    pred[:, 2] = noise[:, 2] = data[:, 2] = padding
    t[:, 2] = 0
    assert_close(compute_results(), expected)


@pytest.mark.parametrize("name", ["sphere", "matrix", "ball"])
def test_compile_and_vmap(name):
    path, (noise, data), t = (
        fm.GeodesicPath(CASES[name].manifold),
        CASES[name].sample_points(2, 4),
        torch.rand(4),
    )

    def compute_loss(noise, data, t):
        return fm.flow_matching_loss(
            t[..., None].expand(*t.shape, 3), noise, data, t, path=path, reduction="none"
        )

    torch.compiler.reset()
    compiled, expected = (
        torch.compile(compute_loss, fullgraph=True, backend="eager"),
        compute_loss(noise, data, t),
    )
    assert_close(compiled(noise, data, t), expected)
    assert_close(torch.vmap(compute_loss)(noise, data, t), expected)
    t[1] = 2
    results = torch.compile(fm.sample_path, fullgraph=True, backend="aot_eager")(noise, data, t, path=path)
    assert all(x.flatten(1).isnan().all(1).tolist() == [False, True, False, False] for x in results)


def test_product_path_gives_its_factors():
    path = fm.GeodesicPath({"rotation": fm.manifolds.SO3(), "position": fm.manifolds.Euclidean()}).reversed()
    assert repr(path["rotation"]) == "GeodesicPath(SO3(), path=LinearPath(sigma_min=0.0).reversed())"
    assert (
        path["rotation"].is_reversed
        and fm.interpolate(torch.ones(1), torch.zeros(1), 0.25, path=path["position"]) == 0.25
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fm.GeodesicPath("sphere"), TypeError, "manifold must be a manifold"),
        (lambda x: fm.GeodesicPath({}), TypeError, "manifold must be a manifold"),
        (
            lambda x: fm.GeodesicPath(fm.manifolds.SO3(), path=fm.BridgePath(1)),
            ValueError,
            "must have the form",
        ),
        (lambda x: SPHERE_PATH[0], TypeError, "has factors"),
        (
            lambda x: fm.interpolate(x, x, 0.5, path=fm.GeodesicPath((fm.manifolds.Sphere(),))),
            ValueError,
            r"path\[key\]",
        ),
        (lambda x: fm.interpolate(fm.lazy_noise(x), x, 0.5, path=SPHERE_PATH), TypeError, "sample_uniform"),
        (lambda x: fm.interpolate(x[:1], x, 0.5, path=SPHERE_PATH), ValueError, "noise has shape"),
        (lambda x: fm.interpolate(x, x, x, path=SPHERE_PATH), ValueError, "one time for each point"),
        (lambda x: fm.interpolate(x, x, x[0], path=SPHERE_PATH), ValueError, "t has shape"),
        (lambda x: fm.interpolate(x, x, 2 * x[:, 0], path=SPHERE_PATH), ValueError, "t must lie in"),
        (lambda x: fm.interpolate(x, x, 500, path=SPHERE_PATH), TypeError, "t must be a float"),
        (lambda x: fm.interpolate(x, x, 0.5, path=SPHERE_PATH, z=x), ValueError, "has none"),
        (lambda x: fm.interpolate(x, x, 0.5, path=SPHERE_PATH, dtype=torch.int32), TypeError, "dtype must"),
        (
            lambda x: fm.flow_matching_loss(x, x, x, 0.5, path=SPHERE_PATH, prediction="noise"),
            ValueError,
            "must be 'velocity'",
        ),
        (
            lambda x: fm.flow_matching_loss(x[:, :2], x, x, 0.5, path=SPHERE_PATH),
            ValueError,
            "pred has shape",
        ),
        (
            lambda x: fm.convert(x, x, 0.5, source="data", to="noise", path=SPHERE_PATH),
            ValueError,
            "must have the form",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.eye(3)[:2])


@pytest.mark.parametrize("name", ["sphere", "hyperball", "matrix", "ball"])
@pytest.mark.parametrize("shape", [(2,), (2, 4, 1), (1, 4, -1)], ids=["sample", "point", "component"])
def test_loss_options_align_with_the_tangent_vectors(name, shape):
    path, (noise, data) = fm.GeodesicPath(CASES[name].manifold), CASES[name].sample_points(2, 2, 4)
    pred = torch.randn(path.manifold.get_tangent_shape(data.shape))
    weight = torch.rand([pred.shape[-1] if size == -1 else size for size in shape])
    options = {
        "weight": weight,
        "mask": weight < 0.8,
        "penalty": "huber",
        "delta": weight,
        "weighting": "jit",
    }
    for reduction in ("sample", "none"):
        actual, expected = [
            ops.flow_matching_loss(pred, noise, data, t, path=path, reduction=reduction, **options)
            for ops, t in ((fm, torch.full((2, 1, 1), 0.3)), (fm.reference, 0.3))
        ]
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
