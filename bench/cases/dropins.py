"""The torchcfm and flow_matching drop-ins, each against the class that it replaces."""

import functools
import importlib

import torch

from bench.cases.core import assert_near, format_size
from bench.harness import OURS, Case, Target, Workload

POINTS, IMAGES, LATENTS = (256, 2), (128, 3, 32, 32), (1, 16, 128, 128)


def bind_implementations(module, make_call):
    """`make_call` builds a callable from a module: first from the drop-in, then from the original."""
    names = {OURS: f"fmkernels.dropin.{module}", module.partition(".")[0]: module}
    return {
        implementation: make_call(importlib.import_module(name)) for implementation, name in names.items()
    }


def build_matcher(name, sigma, shape, device):
    x0, x1 = torch.randn(2, *shape, device=device)
    implementations = bind_implementations(
        "torchcfm",
        lambda module: functools.partial(
            getattr(module, name)(sigma).sample_location_and_conditional_flow, x0, x1
        ),
    )
    baseline_outputs = implementations["torchcfm"]()

    def check_result(_, actual):
        # Times and noise are random, so only the magnitudes are comparable.
        for value, expected in zip(actual, baseline_outputs, strict=True):
            ratio = value.abs().median() / expected.abs().median()
            assert value.shape == expected.shape and ratio.log().abs() < 8 / len(value) ** 0.5

    return Workload(implementations, check_result)


def make_compared_workload(implementations):
    expected = implementations["flow_matching"]()
    return Workload(implementations, lambda _, actual: assert_near(actual, expected, torch.float16))


def build_path_method(scheduler, method, shape, device):
    x0, x1 = torch.randn(2, *shape, device=device)
    t = 0.05 + 0.9 * torch.rand(shape[0], device=device)

    def make_call(module):
        arguments = [2.0] if scheduler == "PolynomialConvexScheduler" else []
        path = module.AffineProbPath(getattr(module.scheduler, scheduler)(*arguments))
        if method == "sample":
            return lambda: path.sample(x0, x1, t).x_t
        return functools.partial(getattr(path, method), x0, x1, t.view(-1, *[1] * (len(shape) - 1)))

    return make_compared_workload(bind_implementations("flow_matching.path", make_call))


def build_solver(method, shape, device):
    x = torch.randn(shape, device=device)

    def make_call(module):
        solver = module.ODESolver(lambda x, t: x)
        return lambda: solver.sample(x, 1 / 50, method)

    return make_compared_workload(bind_implementations("flow_matching.solver", make_call))


def build_likelihood(shape, device):
    x = torch.randn(shape, device=device)

    def make_call(module):
        solver = module.ODESolver(lambda x, t: x.sin())
        return lambda: solver.compute_likelihood(
            x, lambda x: -x.square().sum(1), 1 / 20, exact_divergence=True
        )[1]

    return make_compared_workload(bind_implementations("flow_matching.solver", make_call))


def build_estimated_likelihood(shape, device):
    """With a diagonal Jacobian, the estimate is exact. A short solve shows the cost of its checks."""
    x = torch.randn(shape, device=device)

    def make_call(module):
        solver = module.ODESolver(lambda x, t: x.sin())
        return lambda: solver.compute_likelihood(x, lambda x: -x.flatten(1).square().sum(1), 1 / 5)[1]

    return make_compared_workload(bind_implementations("flow_matching.solver", make_call))


def build_riemannian_solver(shape, device):
    x, velocity = torch.nn.functional.normalize(torch.randn(2, *shape, device=device), dim=-1)

    def make_call(module):
        sphere = importlib.import_module(module.__name__.replace("solver", "utils.manifolds")).Sphere()
        return functools.partial(module.RiemannianODESolver(sphere, lambda x, t: velocity).sample, x, 1 / 20)

    return make_compared_workload(bind_implementations("flow_matching.solver", make_call))


def build_categorical(shape, device):
    probabilities = torch.randn(shape, device=device).softmax(-1)
    mean = probabilities.square().sum(-1).mean()

    def check_result(_, tokens):
        ratio = probabilities.gather(-1, tokens[..., None]).mean() / mean
        assert abs(ratio - 1) < 6 / tokens.numel() ** 0.5, ratio

    implementations = bind_implementations(
        "flow_matching.utils", lambda module: functools.partial(module.categorical, probabilities)
    )
    return Workload(implementations, check_result)


def describe_matcher(name, sigma=0.0):
    return f"{name}({sigma})", "torchcfm", functools.partial(build_matcher, name, sigma)


def describe_path_method(scheduler, method):
    return (
        f"path.{method}, {scheduler}",
        "flow_matching",
        functools.partial(build_path_method, scheduler, method),
    )


OPERATIONS = [
    (*describe_matcher("ConditionalFlowMatcher"), {POINTS: 1, IMAGES: 4}),
    (*describe_matcher("ConditionalFlowMatcher", 0.1), {POINTS: 1, IMAGES: 4}),
    (*describe_matcher("TargetConditionalFlowMatcher", 0.01), {POINTS: 1}),
    (*describe_matcher("VariancePreservingConditionalFlowMatcher"), {POINTS: 1}),
    (*describe_matcher("ExactOptimalTransportConditionalFlowMatcher"), {(16, 2): 1, POINTS: 6}),
    (*describe_matcher("SchrodingerBridgeConditionalFlowMatcher", 0.5), {POINTS: 1}),
    (*describe_path_method("CondOTScheduler", "sample"), {POINTS: 1, IMAGES: 2}),
    (*describe_path_method("CosineScheduler", "sample"), {POINTS: 1, IMAGES: 2}),
    (*describe_path_method("VPScheduler", "sample"), {POINTS: 1}),
    (*describe_path_method("PolynomialConvexScheduler", "sample"), {POINTS: 1}),
    (*describe_path_method("CondOTScheduler", "velocity_to_target"), {POINTS: 1}),
    (*describe_path_method("CosineScheduler", "epsilon_to_velocity"), {POINTS: 1}),
    (
        "ODESolver, 50 midpoint steps",
        "flow_matching",
        functools.partial(build_solver, "midpoint"),
        {POINTS: 1, LATENTS: 2},
    ),
    ("compute_likelihood, 20 Euler steps", "flow_matching", build_likelihood, {POINTS: 1}),
    (
        "compute_likelihood, 5 Euler steps, one probe",
        "flow_matching",
        build_estimated_likelihood,
        {(24, 4, 100, 100): 1},
    ),
    ("RiemannianODESolver, 20 steps", "flow_matching", build_riemannian_solver, {POINTS: 1, (100_000, 3): 1}),
    ("categorical", "flow_matching", build_categorical, {(256, 10): 1, (800, 1000): 5}),
]
CASES, TARGETS = [], []
for operation, baseline, build, speedups in OPERATIONS:
    for shape, ratio in speedups.items():
        CASES.append(Case(operation, format_size(shape, "fp32"), [baseline], functools.partial(build, shape)))
        TARGETS.append(Target(operation, [CASES[-1].size], [baseline], ratio))
