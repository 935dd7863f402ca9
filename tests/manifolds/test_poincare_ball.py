"""The Poincaré ball: worked values, precision near the boundary, and points outside it."""

import math
from decimal import Decimal, localcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fmkernels as fm

BALL = fm.manifolds.PoincareBall()
PATH = fm.GeodesicPath(BALL)


def sample_points_at_radius(count, size, radius):
    return radius * torch.nn.functional.normalize(torch.randn(count, size, dtype=torch.float64), dim=-1)


def compute_exact_distance(x, y, curvature):
    with localcontext(prec=60):
        x, y, c = [Decimal(v) for v in x.tolist()], [Decimal(v) for v in y.tolist()], Decimal(curvature)
        x_gap, y_gap = (1 - c * sum(v * v for v in point) for point in (x, y))
        cosh = 1 + 2 * c * sum((a - b) ** 2 for a, b in zip(x, y)) / (x_gap * y_gap)
        return float((cosh + (cosh * cosh - 1).sqrt()).ln() / c.sqrt())


def test_worked_values(backend):
    origin, data = torch.zeros(1, 2), torch.tensor([[0.0, 0.8]])
    x_t, _, loss = fm.fused_flow_matching(torch.zeros(1, 2), origin, data, 0.5, path=PATH, reduction="sum")
    distance = 2 * math.atanh(0.8)
    assert_close(x_t, torch.tensor([[0.0, 0.5]]))
    assert BALL.distance(origin, data).item() == pytest.approx(distance)
    assert loss.item() == pytest.approx(distance**2)  # A geodesic's speed in the metric is its length.


@pytest.mark.parametrize("size", [1, 3, 40])
@pytest.mark.parametrize("curvature", [1.0, 0.3, 50.0])
@pytest.mark.parametrize("gap", [1e-2, 1e-5])
def test_fp32_keeps_its_relative_precision_near_the_boundary(fast_backend, size, curvature, gap):
    ball = fm.manifolds.PoincareBall(curvature)
    x, y = sample_points_at_radius(16, size, (1 - gap) / math.sqrt(curvature)).float().chunk(2)
    y[:4] = x[:4] * (1 - gap)
    expected = torch.tensor([compute_exact_distance(a, b, curvature) for a, b in zip(x, y)])
    assert_close(ball.distance(x, y), expected, rtol=2e-6 + 1e-10 / gap, atol=0)
    actual = fm.sample_path(x, y, 0.3, path=fm.GeodesicPath(ball))
    with fm.use_backend("reference"):
        wide = fm.sample_path(x.double(), y.double(), 0.3, path=fm.GeodesicPath(ball))
    for value, wide_value in zip(actual, wide):
        tolerance = (1e-5 + 1e-10 / gap) * wide_value.norm(dim=-1) + 1e-20
        assert ((value - wide_value).norm(dim=-1) <= tolerance).all()


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_returned_points_are_strictly_inside(size, dtype):
    directions = sample_points_at_radius(200, size, 1.0)
    x, far = (0.5 * directions.flip(0)).to(dtype), (torch.finfo(dtype).max / 2 * directions).to(dtype)
    near_boundary = BALL.project(directions)
    for points in (
        BALL.project(directions.to(dtype)),
        BALL.project(far),
        BALL.exp(x, far),
        fm.interpolate(x, near_boundary, 1.0, path=PATH, dtype=dtype),
        fm.sample(lambda x, t: far, x, steps=1, path=PATH),
    ):
        assert points.dtype == dtype and BALL.is_valid(points).all()
        assert points.double().norm(dim=-1).min() > 1 - 8 * torch.finfo(dtype).eps
    assert torch.equal(BALL.project(x), x)


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize("norm", [1.0, 1.001, 1e30, math.inf])
def test_point_on_or_outside_the_boundary_raises_or_gives_nan(size, norm):
    x, y = torch.zeros(2, 2, size)
    y[1, 0] = norm
    calls = {
        "y": lambda y: BALL.distance(x, y),
        "x": lambda y: BALL.exp(y, x),
        "noise": lambda y: fm.interpolate(y, x, 0.5, path=PATH),
        "pred": lambda y: fm.flow_matching_loss(y, x, x, 0.5, path=PATH, prediction="data", reduction="none"),
    }
    for name, call in calls.items():
        with pytest.raises(
            ValueError, match=f"{name} must lie on .* 1 of its points have a norm of at least"
        ):
            call(y)
        result = make_fx(call)(x)(y)  # A trace cannot branch on values, as on a GPU.
        assert result[0].isfinite().all() and result[1].isnan().all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fm.manifolds.PoincareBall(-1.0), ValueError, "curvature must be greater than 0"),
        (lambda: fm.manifolds.PoincareBall("1"), TypeError, "curvature must be a number"),
        (lambda: BALL.project(torch.zeros(())), ValueError, r"x must have shape \[..., D\]"),
        (lambda: BALL.sample_uniform((2, 3)), ValueError, "no uniform distribution"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
