"""The flow_matching drop-in's paths, schedulers and utilities, against the installed flow_matching."""

import importlib
import inspect
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from fmkernels.dropin import flow_matching as ours
from tests.dropin.comparison import DTYPES, SHAPES, assert_matches_peer

original_paths, original_schedulers, original_solvers, original_utils = (
    pytest.importorskip(f"flow_matching.{name}") for name in ("path", "path.scheduler", "solver", "utils")
)

SCHEDULERS = {
    "CondOTScheduler": (),
    "PolynomialConvexScheduler": (2.5,),
    "VPScheduler": (0.2, 10.0),
    "LinearVPScheduler": (),
    "CosineScheduler": (),
}
PREDICTION_NAMES = ("target", "epsilon", "velocity")
CONVERSIONS = [f"{source}_to_{to}" for source, to in itertools.permutations(PREDICTION_NAMES, 2)]


def make_custom_scheduler(module):
    class Quadratic(module.ConvexScheduler):
        def __call__(self, t):
            kappa, d_kappa = (t + t * t) / 2, 0.5 + t
            return module.SchedulerOutput(
                alpha_t=kappa, sigma_t=1 - kappa, d_alpha_t=d_kappa, d_sigma_t=-d_kappa
            )

        def kappa_inverse(self, kappa):
            return (0.25 + 2 * kappa).sqrt() - 0.5

    return Quadratic()


def make_scheduler_pair(name):
    return [
        make_custom_scheduler(module) if name == "custom" else getattr(module, name)(*SCHEDULERS[name])
        for module in (ours, original_schedulers)
    ]


def model(x, t, offset=0.0):
    return torch.sin(2 * x.flip(-1) + 3 * t) - 0.5 * x + offset


def test_signatures_match_the_original():
    def get_defaults(function):
        return [(name, str(value.default)) for name, value in inspect.signature(function).parameters.items()]

    originals = (
        vars(original_paths) | vars(original_schedulers) | vars(original_solvers) | vars(original_utils)
    )
    originals |= vars(importlib.import_module("flow_matching.loss"))
    for name in set(ours.__all__) - {"Solver", "PathSample", "SchedulerOutput"}:
        for method, function in vars(originals[name]).items():
            if inspect.isfunction(function):
                assert get_defaults(getattr(getattr(ours, name), method)) == get_defaults(function), (
                    name,
                    method,
                )


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_schedulers(name, dtype):
    dropin, original = make_scheduler_pair(name)
    for t in (torch.linspace(0.05, 0.9, 6).to(dtype), torch.tensor(0.3, dtype=dtype)):
        assert_matches_peer(*(list(vars(scheduler(t)).values()) for scheduler in (dropin, original)))
    snr = torch.tensor([0.1, 0.7, 3.0], dtype=dtype)
    assert_matches_peer(dropin.snr_inverse(snr), original.snr_inverse(snr))
    assert dropin.snr_inverse(torch.tensor(math.inf)) == 1


@pytest.mark.parametrize("name", [*SCHEDULERS, "custom"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_and_conversions(name, dtype):
    dropin, original = (
        module.AffineProbPath(s) for module, s in zip((ours, original_paths), make_scheduler_pair(name))
    )
    for shape, time_dtype in itertools.product(SHAPES, (dtype, torch.float32)):
        x_0, x_1 = torch.randn(2, *shape).to(dtype)
        t = (0.2 + 0.6 * torch.rand(shape[0])).to(time_dtype)
        actual, expected = (vars(path.sample(x_0=x_0, x_1=x_1, t=t)) for path in (dropin, original))
        assert list(actual) == list(expected)
        assert_matches_peer(list(actual.values()), list(expected.values()), coarsest_dtype=time_dtype)
        for conversion, time in itertools.product(CONVERSIONS, (t[0], t.view(-1, *[1] * (len(shape) - 1)))):
            results = (getattr(path, conversion)(x_0, x_1, time) for path in (dropin, original))
            assert_matches_peer(*results, ulps=32, coarsest_dtype=time_dtype)


def test_learned_subclass_of_a_builtin_scheduler(backend):
    class Scaled(ours.CondOTScheduler):
        gain = torch.tensor(2.0, requires_grad=True)

        def __call__(self, t):
            output = super().__call__(t)
            return ours.SchedulerOutput(
                self.gain * output.alpha_t, output.sigma_t, self.gain, output.d_sigma_t
            )

    actual = ours.AffineProbPath(Scaled()).sample(torch.ones(1), torch.full((1,), 5.0), torch.tensor([0.25]))
    assert (actual.x_t, actual.dx_t) == (3.25, 9)
    assert torch.autograd.grad(actual.x_t + actual.dx_t, Scaled.gain) == (6.25,)


def test_conversion_aligns_times_with_the_batch_dimension():
    zeros, t = torch.zeros(2, 2), torch.tensor([0.0, 0.5])
    assert ours.CondOTProbPath().target_to_velocity(zeros + 1, zeros, t).tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations([*SCHEDULERS, "custom"], 2)))
def test_schedule_transformed_model(old, new):
    x = torch.randn(4, 3, dtype=torch.float64)
    dropin, original = (
        module.ScheduleTransformedModel(model, *pair)
        for module, pair in zip(
            (ours, original_schedulers), zip(make_scheduler_pair(old), make_scheduler_pair(new))
        )
    )
    for t in (torch.tensor(0.4).double(), 0.3 + 0.6 * torch.rand(4, 1).double()):
        assert_close(dropin(x, t, offset=0.5), original(x, t, offset=0.5))
        assert_close(dropin(x.float(), t.float()), original(x, t).float(), rtol=1e-4, atol=1e-4)


def test_transformed_model_may_write_its_arguments():
    def model(x, t):
        return x.sin() * t

    def writing_model(x, t):
        return x.sin_() * t.mul_(4) / 4

    x, t = torch.randn(3, 2), torch.tensor(0.3)
    schedulers = ours.CondOTScheduler(), ours.CosineScheduler()
    assert_close(*(ours.ScheduleTransformedModel(f, *schedulers)(x, t) for f in (writing_model, model)))


def test_transformed_model_gives_the_same_samples_over_the_closed_interval():
    x, options = torch.randn(4, 3), {"step_size": 0.02, "method": "rk4"}
    transformed = ours.ScheduleTransformedModel(model, ours.CondOTScheduler(), ours.CosineScheduler())
    assert_close(*(ours.ODESolver(f).sample(x, **options) for f in (transformed, model)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.CondOTProbPath().sample(*torch.ones(2, 3, 2), torch.rand(2)), "t must hold"),
        (lambda: ours.utils.expand_tensor_like(torch.ones(2), torch.ones(3, 2)), "input_tensor must"),
        (lambda: ours.utils.unsqueeze_to_match(torch.ones(2), torch.ones(2, 2), "left"), "how must"),
        (lambda: ours.PolynomialConvexScheduler(0), "n must"),
        (lambda: ours.ScheduleTransformedModel(model, ours.VPScheduler(), "cosine"), "new_scheduler"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "module",
    [
        "path.affine",
        "path.geodesic",
        "path.path",
        "path.path_sample",
        "path.scheduler.scheduler",
        "path.scheduler.schedule_transform",
        *[f"utils.manifolds.{name}" for name in ("manifold", "sphere", "torus", "utils")],
        "utils.utils",
        "utils.model_wrapper",
    ],
)
def test_names_import_from_the_original_module_paths(module):
    original, dropin = (
        importlib.import_module(f"{prefix}flow_matching.{module}") for prefix in ("", "fmkernels.dropin.")
    )
    names = {
        name
        for name, value in vars(original).items()
        if getattr(value, "__module__", "") == original.__name__
    }
    assert names and names <= set(vars(dropin))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 1, 4)])
def test_shape_and_gradient_utilities(shape):
    x, t = torch.randn(shape, requires_grad=True), torch.rand(3)

    def call_each(utils):
        first_derivative = utils.gradient(x**3, x, create_graph=True)
        return [
            utils.expand_tensor_like(t, x),
            utils.unsqueeze_to_match(t, x),
            utils.unsqueeze_to_match(t, x, how="prefix"),
            utils.unsqueeze_to_match(x, t),
            first_derivative,
            utils.gradient(first_derivative, x, grad_outputs=x.detach()),
        ]

    assert_close(call_each(ours.utils), call_each(original_utils), rtol=0, atol=0)
