"""The flow_matching drop-in's manifolds, geodesic path and solver, against the installed flow_matching."""

import importlib
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("flow_matching")

MANIFOLD_NAMES = ["Euclidean", "Sphere", "FlatTorus"]


def import_names(package):
    modules = [
        importlib.import_module(f"{package}.{name}")
        for name in ("path", "path.scheduler", "solver", "utils.manifolds")
    ]
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


LIBRARIES = DROPIN, ORIGINAL = import_names("fmkernels.dropin.flow_matching"), import_names("flow_matching")


def make_manifold(library, name):
    class PositiveOrthant(library.Euclidean):
        def expmap(self, x, u):
            return x * torch.exp(u / x)

        def logmap(self, x, y):
            return x * torch.log(y / x)

    return PositiveOrthant() if name == "custom" else getattr(library, name)()


def make_points(name, *shape, dtype=torch.float64):
    points = torch.randn(shape, dtype=dtype)
    return points.exp() if name == "custom" else make_manifold(ORIGINAL, name).projx(3 * points)


def model(x, t, offset=0.0):
    assert t.shape == ()
    return torch.sin(2 * x.flip(-1) + 3 * t) + offset


@pytest.mark.parametrize("name", MANIFOLD_NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_manifold_methods(name, dtype):
    (x, y), ambient = make_points(name, 2, 5, 2, 3, dtype=dtype), torch.randn(5, 2, 3, dtype=dtype)

    def call_each(library):
        manifold = make_manifold(library, name)
        u = manifold.proju(x, ambient)
        results = [u, manifold.projx(ambient), manifold.expmap(x, u), manifold.logmap(x, y)]
        results.append(library.geodesic(manifold, x, y)(torch.tensor([0.1, 0.5, 0.7, 0.9], dtype=dtype)))
        return results + (
            [manifold.dist(x, y), manifold.dist(x, y, keepdim=True)] if name == "Sphere" else []
        )

    assert_close(*map(call_each, LIBRARIES), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*MANIFOLD_NAMES, "custom"])
@pytest.mark.parametrize("scheduler", ["CondOTScheduler", "PolynomialConvexScheduler", "CosineScheduler"])
def test_geodesic_path(name, scheduler):
    (x_0, x_1), t = make_points(name, 2, 6, 3), torch.rand(6, dtype=torch.float64)
    arguments = [2.5] if scheduler == "PolynomialConvexScheduler" else []
    paths = [x.GeodesicProbPath(getattr(x, scheduler)(*arguments), make_manifold(x, name)) for x in LIBRARIES]
    assert_close(*(vars(path.sample(x_0=x_0, x_1=x_1, t=t)) for path in paths))


def test_geodesic_path_at_angle_zero_and_at_antipodes():
    x_0 = make_points("Sphere", 2, 3, dtype=torch.float32).requires_grad_()
    x_1 = x_0.detach() * torch.tensor([[1.0], [-1.0]])
    sample = DROPIN.GeodesicProbPath(DROPIN.CondOTScheduler(), DROPIN.Sphere()).sample(
        x_0, x_1, torch.ones(2)
    )
    assert_close(sample.x_t, x_1)
    assert_close(sample.dx_t.norm(dim=1), torch.tensor([0, math.pi]))
    assert torch.autograd.grad(sample.dx_t.sum(), x_0)[0].isfinite().all()


@settings(max_examples=40)
@given(
    name=st.sampled_from(MANIFOLD_NAMES),
    method=st.sampled_from(["euler", "midpoint", "rk4"]),
    step_size=st.sampled_from([None, 0.25, 0.3]),
    times=st.sampled_from([[0, 1], [0, 0.2, 0.7, 1], [1.5, 0.4, 0]]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_solver_values_and_gradients(name, method, step_size, times, flags):
    torch.manual_seed(0)
    x, offset = make_points(name, 4, 3), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    options = {
        "projx": flags[0],
        "proju": flags[1],
        "return_intermediates": flags[2] and (flags[0] or name == "Euclidean"),
    }
    options |= {
        "method": method,
        "time_grid": torch.tensor(times).double(),
        "enable_grad": True,
        "offset": offset,
    }

    def solve(library):
        result = library.RiemannianODESolver(make_manifold(library, name), model).sample(
            x, step_size, **options
        )
        # The original's interpolation to an output time has NaN gradients on the sphere.
        return result, options["return_intermediates"] or torch.autograd.grad(result.sum(), offset)

    assert_close(*map(solve, LIBRARIES), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("method", ["euler", "midpoint"])
@pytest.mark.parametrize("name", MANIFOLD_NAMES)
@pytest.mark.parametrize("dimension", [3, 20])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fp32_solve_from_points_off_the_manifold(method, name, dimension, mode):
    x = 0.7 * torch.randn(2, 4, dimension)
    original_x = x.clone()

    def write_input(x, t):
        return model(x.mul_(2), t)

    with mode():
        actual, expected = (
            library.RiemannianODESolver(make_manifold(library, name), velocity).sample(x, 0.3, method=method)
            for library, velocity in zip(LIBRARIES, (write_input, lambda x, t: model(2 * x, t)))
        )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(x, original_x)


def test_solver_starts_at_the_first_time():
    solver = DROPIN.RiemannianODESolver(DROPIN.Euclidean(), lambda x, t: 2 * t.expand_as(x))
    assert solver.sample(torch.zeros(1), 0.25, method="midpoint", time_grid=torch.tensor([0.5, 1])) == 0.75


def test_solver_keeps_an_fp32_state_and_records_no_gradient(capsys):
    velocity = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    solver = DROPIN.RiemannianODESolver(DROPIN.FlatTorus(), lambda x, t: velocity)
    result = solver.sample(torch.full((1,), 4.0, dtype=torch.bfloat16), 1 / 250, verbose=True)
    assert result == 5 and result.dtype == torch.bfloat16 and not result.requires_grad
    assert "250/250" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: DROPIN.GeodesicProbPath(DROPIN.CondOTScheduler(), "sphere"), "manifold must be"),
        (
            lambda x: DROPIN.GeodesicProbPath(DROPIN.CondOTScheduler(), DROPIN.Sphere()).sample(
                x, 2 * x, x[0]
            ),
            "must lie on",
        ),
        (
            lambda x: DROPIN.RiemannianODESolver(DROPIN.Sphere(), model).sample(x, 0.1, method="dopri5"),
            "method must be",
        ),
        (lambda x: DROPIN.RiemannianODESolver(DROPIN.Sphere(), model).sample(x, -0.1), "step_size"),
        (
            lambda x: DROPIN.RiemannianODESolver(DROPIN.Sphere(), lambda x, t: x[None]).sample(x, 0.1),
            "model_output has shape",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.eye(2))
