"""The exponential and logarithmic maps, the projections and the uniform distributions."""

import math

import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.reference import geodesics
from tests.manifolds.cases import CASES, CURVED_CASES

SPHERE, SO3 = fm.manifolds.Sphere(), fm.manifolds.SO3()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("distance", [0, 1e-9, 1e-4, 1.0, 2.5, math.pi - 1e-5])
def test_log_inverts_exp(name, distance):
    x, y, u = CASES[name].sample_pair(50, distance)
    assert_close(CASES[name].manifold.log(x, y), u, rtol=0, atol=1e-9 if distance > 3 else 1e-14)


@pytest.mark.parametrize("name", ["sphere", "hypersphere", "quaternion", "torus", "ball", "hyperball"])
@pytest.mark.parametrize("distance", [1e-6, 1e-4, 1e-2, 3.14, math.pi - 1e-5])
def test_fp32_log_keeps_its_relative_precision(name, distance):
    manifold, (x, y, _) = CASES[name].manifold, CASES[name].sample_pair(200, distance)
    x, y = x.float(), y.float()
    error = manifold.log(x, y) - manifold.log(x.double(), y.double())
    assert error.abs().max() < 1e-6 * distance


@pytest.mark.parametrize("angle", [1e-3, 1.0, math.pi - 1e-3])
def test_so3_matches_scipy(angle):
    q, p, u = CASES["quaternion"].sample_pair(100, angle)
    start = Rotation.from_quat(q, scalar_first=True)
    end = start * Rotation.from_rotvec(u)
    start_matrix, end_matrix = (torch.tensor(rotation.as_matrix()) for rotation in (start, end))
    assert_close(torch.tensor(Rotation.from_quat(p, scalar_first=True).as_matrix()), end_matrix)
    assert_close(SO3.exp(start_matrix, u), end_matrix)
    assert_close(SO3.log(start_matrix.float(), end_matrix.float()), u.float(), rtol=0, atol=2e-6)
    assert_close(SO3.log(q, -p), u)


def test_matrix_projection_is_the_nearest_rotation():
    matrices = torch.randn(200, 3, 3, dtype=torch.float64) * torch.logspace(-3, 3, 200)[:, None, None]
    left, _, right = torch.linalg.svd(matrices)
    left[..., 2] *= torch.linalg.det(left @ right)[:, None]
    assert_close(SO3.project(matrices), left @ right, rtol=0, atol=1e-6)
    assert_close(SO3.project(matrices.float()), (left @ right).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_projections_are_idempotent_and_batches_broadcast(name):
    manifold, x = CASES[name].manifold, CASES[name].sample_points(2, 5)
    assert_close(manifold.project(x), x)
    u = manifold.project_tangent(x, torch.randn(manifold.get_tangent_shape(x.shape)))
    assert_close(manifold.project_tangent(x, u), u)
    assert_close(manifold.log(x[0, 0], x), manifold.log(x[0, 0].expand_as(x), x))
    assert_close(manifold.exp(x, u[0, 0]), manifold.exp(x, u[0, 0].expand_as(u)))
    assert manifold.exp(x[:0], u[:0]).shape == manifold.project(x[:0]).shape == x[:0].shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("period", [1.0, 2 * math.pi, 360.0])
def test_torus_never_returns_the_period(dtype, period):
    torus, below_zero = fm.manifolds.FlatTorus(period), -torch.logspace(-30, -2, 29).to(dtype)
    for points in (
        torus.project(below_zero),
        torus.exp(torch.zeros_like(below_zero), below_zero),
        fm.interpolate(below_zero, below_zero, 0.5, path=fm.GeodesicPath(torus)),
        torus.sample_uniform((5000,), dtype=dtype),
    ):
        assert points.dtype == dtype and 0 <= points.min().item() <= points.max().item() < period


def test_seed_gives_the_rotations_of_release_0_2():
    rotations = SO3.sample_uniform((2, 4), generator=torch.Generator().manual_seed(0))
    expected = [[0.5298, -0.7491, -0.3729, 0.1387], [-0.1675, 0.3245, -0.7985, 0.4785]]
    assert_close(rotations, torch.tensor(expected), rtol=0, atol=1e-4)


def test_uniform_distributions():
    generator, count = torch.Generator().manual_seed(0), 20_000
    heights = SPHERE.sample_uniform((count, 3), generator=generator)[:, 2]
    assert stats.kstest(heights, stats.uniform(-1, 2).cdf).statistic < 0.012
    angles = fm.manifolds.FlatTorus(3.0).sample_uniform((count,), generator=generator)
    assert stats.kstest(angles, stats.uniform(0, 3).cdf).statistic < 0.012
    for shape in [(4,), (3, 3)]:
        rotations = SO3.sample_uniform((count, *shape), generator=generator)
        angles = SO3.log(rotations[0], rotations).norm(dim=-1).sort().values
        assert ((angles - angles.sin()) / math.pi - torch.arange(count) / count).abs().max() < 0.012
    assert torch.equal(
        *(SO3.sample_uniform((2, 4), generator=torch.Generator().manual_seed(1)) for _ in range(2))
    )


@pytest.mark.parametrize("name", CURVED_CASES)
def test_point_off_the_manifold_raises_or_gives_nan(name):
    manifold, (x, y) = CASES[name].manifold, CASES[name].sample_points(2, 3)
    y[1] *= -1 if name == "matrix" else 1.1  # A reflection is orthogonal, but is no rotation.
    path = fm.GeodesicPath(manifold)
    with pytest.raises(ValueError, match=r"data must lie on .* 1 of its points"):
        fm.interpolate(x, y, 0.5, path=path)
    with pytest.raises(ValueError, match="x must lie on"):
        manifold.log(y[None], x[None])
    torch.compiler.reset()
    velocity = torch.compile(
        lambda y: fm.target_velocity(x, y, 0.5, path=path), fullgraph=True, backend="eager"
    )(y)
    assert velocity.isnan().all(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: SPHERE.project(x[:, :1]), ValueError, "D >= 2"),
        (lambda x: SO3.project(x), ValueError, r"x must have shape \[..., 4\] or \[..., 3, 3\]"),
        (lambda x: SO3.exp(torch.eye(4), torch.eye(4)), ValueError, r"tangent vectors at x have \[4, 3\]"),
        (lambda x: SO3.log(torch.eye(4)[0], torch.eye(3)), ValueError, "y has shape"),
        (lambda x: SPHERE.log(x, torch.eye(3)), ValueError, "y has shape"),
        (lambda x: SPHERE.exp(x, x.long()), TypeError, "u must be a float32"),
        (lambda x: SPHERE.exp(x, x.to("meta")), ValueError, "u is on device meta"),
        (lambda x: SPHERE.sample_uniform(x), TypeError, "shape must be a tuple"),
        (lambda x: fm.manifolds.Euclidean().sample_uniform((2,)), ValueError, "no uniform distribution"),
        (lambda x: fm.manifolds.FlatTorus(0), ValueError, "period must be greater than 0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.eye(3)[:2])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_projection_of_extreme_norms(scale):
    x = torch.tensor([[0.6, 0.0, 0.8, 0.0]])
    for manifold in (fm.manifolds.Sphere(), fm.manifolds.SO3()):
        torch.testing.assert_close(manifold.project(scale * x), x)


@pytest.mark.parametrize("scale", [1e-38, 1e-20, 1e20, 3e38])
def test_projection_of_extreme_matrices(backend, scale):
    rotations = torch.cat([torch.eye(3)[None], CASES["matrix"].sample_points(3)])
    assert_close(SO3.project(scale * rotations), rotations)


def test_projection_of_zero_is_nan():
    for manifold, shape in [(SPHERE, (3,)), (SPHERE, (20,)), (SO3, (4,)), (SO3, (3, 3))]:
        assert manifold.project(torch.zeros(shape)).isnan().all()


@pytest.mark.parametrize("name", CASES)
def test_maps_and_distances_match_the_reference(backend, name):
    case, manifold = CASES[name], CASES[name].manifold
    x, y = case.sample_points(4, 1), case.sample_points(5)
    wide_x, wide_y = (points.double() for points in torch.broadcast_tensors(x, y))
    u = manifold.log(x, y)
    assert_close(u, geodesics.compute_log(manifold, wide_x, wide_y).float(), rtol=1e-4, atol=1e-5)
    assert case.compute_error(manifold.exp(x, u), geodesics.compute_exp(manifold, wide_x, u.double())) < 5e-6
    distances = manifold.distance(x, y)
    assert distances.shape == manifold.get_batch_shape("x", wide_x.shape)
    assert_close(distances, geodesics.compute_distance(manifold, wide_x, wide_y).float())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_distance_of_equal_points_is_zero_with_a_zero_gradient(name, dtype):
    x = CASES[name].sample_points(20, dtype=dtype).requires_grad_()
    distances = CASES[name].manifold.distance(x, x.detach())
    assert not distances.any() and not torch.autograd.grad(distances.sum(), x)[0].any()


@pytest.mark.parametrize("name", CASES)
def test_nan_point_gives_nan(backend, name):
    manifold, (x, y) = CASES[name].manifold, CASES[name].sample_points(2, 2)
    y[1] = math.nan
    path = fm.GeodesicPath(manifold)
    for result in (manifold.distance(x, y), manifold.project(y), *fm.sample_path(x, y, 0.5, path=path)):
        assert result[0].isfinite().all() and result[1].isnan().all()
    assert manifold.is_valid(y).reshape(2, -1).all(1).tolist() == [True, False]


@pytest.mark.parametrize("name", ["sphere", "hypersphere", "quaternion", "torus", "ball", "hyperball"])
@pytest.mark.parametrize("distance", [1e-6, 1e-3, math.pi - 1e-5])
def test_fp32_distance_keeps_its_relative_precision(name, distance):
    manifold, (x, y, _) = CASES[name].manifold, CASES[name].sample_pair(200, distance)
    x, y = x.float(), y.float()
    expected = geodesics.compute_distance(manifold, x.double(), y.double())
    assert (manifold.distance(x, y) - expected).abs().max() < 1e-6 * distance


@pytest.mark.parametrize("size", [3, 16, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_log_at_a_rescaled_antipode_heads_toward_a_coordinate_axis(size, dtype):
    axes = torch.eye(size, dtype=dtype)
    expected = math.pi * axes[[1] + [0] * (size - 1)]
    for x_norm, y_norm in [(1, 1), (0.99, 1.01), (1.013, 0.987)]:
        assert_close(SPHERE.log(x_norm * axes, -y_norm * axes), expected)


@pytest.mark.parametrize("size", [3, 16, 20])
def test_log_at_a_tiny_angle_is_precise_for_different_norms(size):
    x = torch.zeros(200, size)
    x[:, 0], x[:, 1:] = 1 - 0.01 * torch.rand(200), 1e-4 * torch.randn(200, size - 1)
    y = 1.01 * x
    assert_close(SPHERE.log(x, y).double(), SPHERE.log(x.double(), y.double()), rtol=0, atol=1e-15)


def test_rows_are_differentiable_after_a_call_in_inference_mode():
    x, y = SPHERE.sample_uniform((2, 3, 23), dtype=torch.float64)
    with torch.inference_mode():
        SPHERE.log(x, y)
    assert torch.autograd.gradcheck(SPHERE.log, (x.requires_grad_(), y.requires_grad_()), fast_mode=True)


def test_euclidean_maps_promote_broadcast_and_validate():
    euclidean, (x, y) = fm.manifolds.Euclidean(), torch.randn(2, 4, 3)
    for other in (y, y[0], y.double(), y.bfloat16()):
        assert_close(euclidean.exp(x, other), (x + other).float(), rtol=0, atol=0)
        assert_close(euclidean.log(x, other), other - x, rtol=0, atol=0)
    assert euclidean.log(x.bfloat16(), y.bfloat16()).dtype == torch.float32
    with pytest.raises(ValueError, match="y has shape"):
        euclidean.log(x, y[:2])
    for invalid in (x.long(), x.to_sparse()):
        with pytest.raises(TypeError, match="must be a"):
            euclidean.exp(invalid, invalid)
