"""Each public function alone, against the few lines of PyTorch that it replaces, at in-cache sizes."""

import functools
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.cases.core import assert_near, format_size
from bench.harness import OURS, Case, Target, Workload

SHAPES = [(64, 50), (32, 16, 32), (16, 4, 32, 32), (24, 3, 60, 60), (8, 16, 96, 80)]
REVERSED, COSINE = fm.LinearPath().reversed(), fm.CosinePath()


def make_inputs(shape, device):
    noise, data, pred = (torch.randn(shape, device=device) for _ in range(3))
    t, mask = 0.05 + 0.9 * torch.rand(shape[0], device=device), torch.rand(shape[:2], device=device) < 0.7
    leaf, column_shape = pred.clone().requires_grad_(), (-1, *[1] * (len(shape) - 1))
    return SimpleNamespace(
        noise=noise, data=data, pred=pred, leaf=leaf, t=t, mask=mask, column_shape=column_shape
    )


def view_times(x):
    return x.t.view(x.column_shape)


def differentiate(x, loss):
    return torch.autograd.grad(loss, x.leaf)[0]


def interpolate_cosine(x):
    angle = view_times(x) * (math.pi / 2)
    return angle.sin() * x.data + angle.cos() * x.noise


def compute_masked_loss(x):
    mask = x.mask.view(*x.mask.shape, *[1] * (x.data.ndim - 2))
    errors = (x.leaf - (x.data - x.noise)).square() * mask
    return errors.sum() / (mask.sum() * (x.data.numel() // mask.numel()))


def compute_step_loss(x):
    x_t = torch.lerp(x.noise, x.data, view_times(x))
    return F.mse_loss(x.leaf * x_t, x.data - x.noise)


FLOW = fm.FlowMatching()

# For each operation: ours, the PyTorch that it replaces, and the required speedup.
OPERATIONS = {
    "interpolate": (
        lambda x: fm.interpolate(x.noise, x.data, x.t),
        lambda x: torch.lerp(x.noise, x.data, x.t.view(x.column_shape)),
        1,
    ),
    "euler_step": (
        lambda x: fm.euler_step(x.data, x.pred, 0.1),
        lambda x: torch.add(x.data, x.pred, alpha=0.1),
        0.9,
    ),
    "euler_step, guided": (
        lambda x: fm.euler_step(x.data, x.pred, 0.1, uncond=x.noise, guidance=3.5),
        lambda x: torch.add(x.data, torch.lerp(x.noise, x.pred, 3.5), alpha=0.1),
        1,
    ),
    "interpolate, float t": (
        lambda x: fm.interpolate(x.noise, x.data, 0.3),
        lambda x: torch.lerp(x.noise, x.data, 0.3),
        0.9,
    ),
    "interpolate, CosinePath": (
        lambda x: fm.interpolate(x.noise, x.data, x.t, path=COSINE),
        interpolate_cosine,
        1,
    ),
    "target_velocity": (lambda x: fm.target_velocity(x.noise, x.data, x.t), lambda x: x.data - x.noise, 0.9),
    "sample_path": (
        lambda x: fm.sample_path(x.noise, x.data, x.t)[0],
        lambda x: (torch.lerp(x.noise, x.data, view_times(x)), x.data - x.noise)[0],
        1,
    ),
    "shift_time": (
        lambda x: fm.shift_time(x.t, 3.0, REVERSED),
        lambda x: 3 * x.t / (1 + 2 * x.t),
        1,
    ),
    "convert": (
        lambda x: fm.convert(x.pred, x.data, x.t, source="velocity", to="data"),
        lambda x: x.data + (1 - view_times(x)) * x.pred,
        1,
    ),
    "conditional_velocity": (
        lambda x: fm.conditional_velocity(x.noise, x.data, x.t),
        lambda x: (x.data - x.noise) / (1 - view_times(x)),
        1,
    ),
    "flow_matching_loss and gradient": (
        lambda x: differentiate(x, fm.flow_matching_loss(x.leaf, x.noise, x.data, x.t)),
        lambda x: differentiate(x, F.mse_loss(x.leaf, x.data - x.noise)),
        1,
    ),
    "masked loss and gradient": (
        lambda x: differentiate(x, fm.flow_matching_loss(x.leaf, x.noise, x.data, x.t, mask=x.mask)),
        lambda x: differentiate(x, compute_masked_loss(x)),
        1,
    ),
    "loss for each element, its mean and gradient": (
        lambda x: differentiate(
            x, fm.flow_matching_loss(x.leaf, x.noise, x.data, x.t, reduction="none").mean()
        ),
        lambda x: differentiate(x, F.mse_loss(x.leaf, x.data - x.noise, reduction="none").mean()),
        1,
    ),
    "regression_loss and gradient": (
        lambda x: differentiate(x, fm.regression_loss(x.leaf, x.data)),
        lambda x: differentiate(x, F.mse_loss(x.leaf, x.data)),
        1,
    ),
    "regression_loss for each sample": (
        lambda x: fm.regression_loss(x.pred, x.data, reduction="sample"),
        lambda x: F.mse_loss(x.pred, x.data, reduction="none").flatten(1).mean(1),
        1,
    ),
    "FlowMatching.compute_loss and gradient": (
        lambda x: differentiate(
            x, FLOW.compute_loss(lambda x_t, t: x.leaf * x_t, x.data, noise=x.noise, t=x.t)
        ),
        lambda x: differentiate(x, compute_step_loss(x)),
        1,
    ),
}


def build_operation(name, shape, device):
    inputs, (ours, eager, _) = make_inputs(shape, device), OPERATIONS[name]
    expected = eager(inputs)
    implementations = {OURS: functools.partial(ours, inputs), "eager": functools.partial(eager, inputs)}
    return Workload(implementations, lambda _, actual: assert_near(actual, expected, torch.float32))


CASES, TARGETS = [], []
for name, (*_, speedup) in OPERATIONS.items():
    sizes = [format_size(shape, "fp32") for shape in SHAPES]
    for size, shape in zip(sizes, SHAPES):
        CASES.append(Case(name, size, ["eager"], functools.partial(build_operation, name, shape), ["cpu"]))
    TARGETS.append(Target(name, sizes, ["eager"], speedup))
