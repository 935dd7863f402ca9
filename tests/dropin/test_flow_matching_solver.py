"""The flow_matching drop-in's ODE solver, against the installed flow_matching."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fmkernels.dropin import flow_matching as dropin
from fmkernels.dropin.flow_matching.solver.ode_solver import ODESolver
from fmkernels.dropin.flow_matching.solver.solver import Solver

baseline_solvers, baseline_utils = (
    pytest.importorskip(f"flow_matching.{name}") for name in ("solver", "utils")
)

METHODS = ["euler", "midpoint", "heun2", "heun3", "rk4"]


def model(x, t, offset=0.0):
    return torch.sin(2 * x.flip(-1) + 3 * t) - 0.5 * x + offset


def compute_source_log_density(x):
    return -0.5 * x.flatten(1).square().sum(1)


@given(
    method=st.sampled_from(METHODS),
    step_size=st.sampled_from([None, 0.07, 0.25, 0.3, 2.0]),
    times=st.lists(st.integers(-20, 40), min_size=1, max_size=6, unique=True),
    descending=st.booleans(),
    intermediates=st.booleans(),
)
def test_fixed_steps_match_flow_matching(method, step_size, times, descending, intermediates):
    x, grid = torch.randn(3, 2).double(), torch.tensor(sorted(times, reverse=descending)).double() / 32
    options = {"time_grid": grid, "return_intermediates": intermediates, "offset": 0.3}
    assert_close(
        *(m.ODESolver(model).sample(x, step_size, method, **options) for m in (dropin, baseline_solvers))
    )


def test_dopri5_with_wrapped_module_matches_flow_matching():
    class Network(torch.nn.Linear):
        def forward(self, x, t):
            assert t.shape == ()
            return super().forward(x).tanh() * t

    network, x = Network(2, 2), torch.randn(3, 2)
    options = {"time_grid": torch.linspace(0, 1, 5), "return_intermediates": True, "atol": 1e-7, "rtol": 1e-7}
    solver = dropin.ODESolver(dropin.ModelWrapper(network))
    baseline = baseline_solvers.ODESolver(baseline_utils.ModelWrapper(network))
    assert list(solver.state_dict()) == list(baseline.state_dict())
    assert not solver.sample(x, None, "dopri5").requires_grad
    actual, expected = (
        each.sample(x, None, "dopri5", enable_grad=True, **options) for each in (solver, baseline)
    )
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(y.square().sum(), network.weight) for y in (actual, expected))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "step_size"), [*itertools.product(METHODS, [None, 0.15]), ("dopri5", None)]
)
@pytest.mark.parametrize("intermediates", [False, True])
def test_likelihood_matches_flow_matching(method, step_size, intermediates):
    x = torch.randn(4, 3, dtype=torch.float64)
    options = {"time_grid": torch.tensor([1, 0.6, 0.1, 0]).double(), "return_intermediates": intermediates}
    options |= {"exact_divergence": True, "atol": 1e-9, "rtol": 1e-9, "offset": 0.3}
    solvers = (module.ODESolver(model) for module in (dropin, baseline_solvers))
    results = (
        solver.compute_likelihood(x, compute_source_log_density, step_size, method, **options)
        for solver in solvers
    )
    assert_close(*results, rtol=1e-6, atol=1e-6)


def test_estimated_likelihood_is_unbiased_and_differentiable():
    x, solver = torch.randn(1, 3, requires_grad=True), dropin.ODESolver(model)

    def compute_likelihood(x, **options):
        return solver.compute_likelihood(x, compute_source_log_density, 0.1, "midpoint", **options)[1]

    exact, estimates = (
        compute_likelihood(x, exact_divergence=True, enable_grad=True),
        compute_likelihood(x.expand(4000, 3)),
    )
    assert estimates.std() > 0.01 and abs(estimates.mean() - exact) < 4 * estimates.std() / 4000**0.5
    delta = torch.tensor([[0.01, 0, 0]])
    slope = (
        compute_likelihood(x + delta, exact_divergence=True)
        - compute_likelihood(x - delta, exact_divergence=True)
    ) / 0.02
    assert_close(torch.autograd.grad(exact, x)[0][:, 0], slope, rtol=0.01, atol=0.002)


def test_step_count_and_bf16_state_do_not_drift():
    calls, x = [], torch.full((1,), 4.0, dtype=torch.bfloat16)
    solver = dropin.ODESolver(lambda x, t: calls.append(t) or torch.ones_like(x))
    for steps in range(1, 257):
        calls.clear()
        assert solver.sample(x, 1 / steps) == 5 and len(calls) == steps
    assert calls[-1].dtype == torch.float32


X, SOLVER = torch.ones(3, 2), dropin.ODESolver(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SOLVER.sample(X, None, "bosh3"), "'heun2'.*got 'bosh3'"),
        (lambda: SOLVER.sample(X, -0.1), "step_size"),
        (lambda: SOLVER.sample((X, X), 0.1), "x_init"),
        (lambda: SOLVER.sample(X, 0.1, time_grid=torch.tensor([0, 0.7, 0.5, 1])), "monotonic"),
        (
            lambda: SOLVER.compute_likelihood(
                X, compute_source_log_density, 0.1, time_grid=torch.tensor([0.9, 0])
            ),
            "time_grid",
        ),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_unused_step_size_warns():
    with pytest.warns(UserWarning, match="step_size"):
        SOLVER.sample(X, 0.1, "dopri5")


def test_classes_are_importable_from_their_modules():
    assert ODESolver is dropin.ODESolver and Solver is dropin.Solver


def test_model_may_write_t_but_not_x():
    x = torch.zeros(2)
    assert_close(ODESolver(lambda x, t: t.mul_(1000).expand(2) / 1000).sample(x, 0.1), x + 0.45)
    with pytest.raises(ValueError, match="x was modified in place"):
        ODESolver(lambda x, t: x.add_(1)).sample(x, 0.1)
    assert not x.any()
