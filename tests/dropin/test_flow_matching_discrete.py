"""The discrete drop-ins, compared with flow_matching by running both."""

import importlib

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("flow_matching")
PACKAGES = ("fmkernels.dropin.flow_matching", "flow_matching")


def load(package, name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}"), attribute)


def make_path(package, power=2.0):
    scheduler = load(package, "path.scheduler.PolynomialConvexScheduler")(power)
    return load(package, "path.mixture.MixtureDiscreteProbPath")(scheduler)


def assert_same_distribution(actual, expected):
    """Compares the token frequencies at each position of [N, L] samples, within five standard errors."""
    actual, expected = (torch.nn.functional.one_hot(x, 4).double() for x in (actual, expected))
    tolerance = 5 * ((actual.var(0) + expected.var(0)) / len(actual)).sqrt()
    assert ((actual.mean(0) - expected.mean(0)).abs() <= tolerance).all()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_and_gradient(reduction):
    logits, (x_1, x_t), t = (
        torch.randn(3, 5, 4, requires_grad=True),
        torch.randint(4, (2, 3, 5)),
        torch.rand(3),
    )
    results = []
    for package in PACKAGES:
        loss_module = load(package, "loss.generalized_loss.MixturePathGeneralizedKL")(
            make_path(package), reduction
        )
        loss = loss_module(logits=logits, x_1=x_1, x_t=x_t, t=t)
        results.append((loss, torch.autograd.grad(loss.sum(), logits)))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_path(dtype):
    logits, x, t = torch.randn(3, 5, 4), torch.randint(4, (3, 5)), torch.rand(3)
    assert_close(*(make_path(package).posterior_to_velocity(logits, x, t) for package in PACKAGES))
    x_0, t = torch.zeros(3, 8000, dtype=dtype), torch.tensor([0.0, 0.6, 1.0])
    actual, expected = (make_path(package).sample(x_0=x_0, x_1=x_0 + 3, t=t) for package in PACKAGES)
    assert vars(actual).keys() == vars(expected).keys() and actual.x_t.dtype == expected.x_t.dtype
    assert_same_distribution(actual.x_t.T.long(), expected.x_t.T.long())


def test_categorical():
    weights = torch.tensor([[2.0, 0.0, 1.0, 5.0], [0.0, 0.0, 1e-20, 0.0]]).repeat(8000, 1, 1)
    assert_same_distribution(*(load(package, "utils.categorical")(weights) for package in PACKAGES))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_categorical_draws_the_same_tokens_in_small_and_large_batches(dtype):
    categorical, weights = load(PACKAGES[0], "utils.categorical"), torch.rand(2000, 2, 20).to(dtype)
    draws = []
    for row_count in (2000, 50):
        torch.manual_seed(0)
        draws.append(categorical(weights[:row_count].requires_grad_())[:50])
    assert torch.equal(*draws)


@pytest.mark.parametrize("row", [[2.0, -1.0], [0.0, 0.0], [1.0, torch.nan]])
def test_categorical_rejects_invalid_weights(row):
    with pytest.raises(ValueError, match=r"at \[1\] are NaN, negative or all 0"):
        load(PACKAGES[0], "utils.categorical_sampler.categorical")(torch.tensor([[1.0, 1.0], row]))


@pytest.mark.parametrize("row", [[0, 5e-324, 0], [1, torch.inf, 1], [0, 1, 0]])
def test_categorical_accepts_extreme_weights(row):
    categorical, weights = load(PACKAGES[0], "utils.categorical"), torch.tensor(row, dtype=torch.float64)
    assert categorical(weights).tolist() == 1 and categorical(weights.expand(50, 3)).eq(1).all()


@pytest.mark.parametrize(
    ("step_size", "div_free", "times"),
    [
        (0.3, 0.0, [0, 0.32, 0.55, 1]),
        (None, 2.0, [0.2, 0.4, 0.5, 0.9]),
        (0.25, lambda t: 4 * t, [0, 0.5, 0.75, 1]),
    ],
)
def test_solver_has_the_same_distribution_and_model_times(step_size, div_free, times):
    results, model_times = [], []

    def model(x, t, scale):
        model_times[-1].append(t[:2].clone())
        return (scale * torch.sin(torch.arange(4) + t[:, None, None]) + torch.eye(4)[x]).softmax(-1)

    for package in PACKAGES:
        model_times.append([])
        solver_type = load(package, "solver.discrete_solver.MixtureDiscreteEulerSolver")
        solver = solver_type(model, make_path(package, 1.0), 4, torch.tensor([0.4, 0.0, 0.1, 0.5]))
        options = {"time_grid": torch.tensor(times), "return_intermediates": True, "scale": 1.5}
        results.append(solver.sample(torch.arange(4).repeat(10_000, 1), step_size, div_free, **options))
    assert_close(*model_times)
    assert results[0].shape == results[1].shape
    for actual, expected in zip(*results):
        assert_same_distribution(actual, expected)


def test_solver_handles_inputs_on_which_the_original_fails():
    """A constant div_free from t=0, and several grid times within one step."""
    solver_type = load(PACKAGES[0], "solver.MixtureDiscreteEulerSolver")
    solver = solver_type(lambda x, t: torch.eye(2)[0 * x], make_path(PACKAGES[0], 1.0), 2, torch.eye(2)[1])
    grid = torch.tensor([0, 0.05, 0.1, 1])
    states = solver.sample(torch.ones(3, 9).long(), 0.25, 1.0, time_grid=grid, return_intermediates=True)
    assert states.flatten(1).float().mean(1).tolist() == [1, 1, 1, 0]
    with pytest.raises(ValueError, match="requires source_distribution_p"):
        solver_type(solver.model, solver.path, 2).sample(states[0], 0.25, div_free=1.0)
