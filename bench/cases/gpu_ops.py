"""The training ops and samplers on a GPU: at the batch sizes that people train with, and in odd layouts."""

import functools

import torch

import fmkernels as fm
from bench.cases import core
from bench.cases.core import DTYPES, assert_near, format_size
from bench.cases.corners import compute_eager_loss, interpolate_eager
from bench.harness import COPY, OURS, Case, Target, Workload

TRAINING, SCALED, STEP = "training ops", "training ops, scaled loss", "guided Euler step"
SOLVE = "50 Euler steps, zero-cost model"
BASELINES, HUGE_SHAPE = ["eager", "compiled"], (32, 16, 21, 90, 160)
USUAL_SIZES = [
    ((256, 2), "fp32"),
    ((128, 3, 32, 32), "fp32"),
    ((8, 4096, 64), "bf16"),
    ((1, 16, 21, 90, 160), "bf16"),
]


def to_channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def build_training_ops(shape, dtype, device, layout=lambda x: x, time_rank=1, masked=False, loss_scale=None):
    """The times, the noise, x_t, the loss and its gradient. A network would run before the loss."""
    data, pred = (layout(torch.randn(shape, device=device, dtype=dtype)) for _ in range(2))
    pred.requires_grad_()
    time_shape, time_count = shape[:time_rank], torch.Size(shape[:time_rank]).numel()
    mask = torch.rand(shape[:2], device=device) < 0.7 if masked else None
    grad_output = None if loss_scale is None else torch.tensor(loss_scale, device=device)

    def run_ours():
        t, noise = fm.sample_time(time_count, device=device), fm.lazy_noise(data)
        t = t if time_rank == 1 else t.view(time_shape)
        x_t = fm.interpolate(noise, data, t)
        loss = fm.flow_matching_loss(pred, noise, data, t, mask=mask)
        return t, noise, x_t, loss, torch.autograd.grad(loss, pred, grad_output)[0]

    def draw_point(data):
        t, noise = torch.rand(time_shape, device=device), torch.randn_like(data)
        return t, noise, interpolate_eager(noise, data, t)

    def run_baseline(draw_point, compute_loss):
        t, noise, x_t = draw_point(data)
        loss = compute_loss(pred, noise, data, mask)
        return t, noise, x_t, loss, torch.autograd.grad(loss, pred, grad_output)[0]

    def check_result(_, result):
        t, noise, x_t, loss, gradient = result
        expected = fm.reference.flow_matching_loss(pred, noise, data, t, mask=mask)
        assert_near(x_t, fm.reference.interpolate(noise, data, t), dtype)
        assert_near(loss, expected, dtype)
        assert_near(gradient, torch.autograd.grad(expected, pred, grad_output)[0], dtype)

    compiled = (torch.compile(function, dynamic=False) for function in (draw_point, compute_eager_loss))
    implementations = {
        OURS: run_ours,
        "eager": functools.partial(run_baseline, draw_point, compute_eager_loss),
        "compiled": functools.partial(run_baseline, *compiled),
    }
    return Workload(implementations, check_result, 5 * data.nbytes + 12 * time_count)


def build_solve(shape, device):
    x = torch.randn(shape, device=device)

    def run_plain_loop():
        state = x
        for step in range(50):
            t = torch.full((len(x),), step / 50, device=device)
            state = state + (1 / 50) * model(state, t)
        return state

    def model(x, t):
        return x

    implementations = {OURS: lambda: fm.sample(model, x, steps=50), "plain loop": run_plain_loop}
    return Workload(implementations, lambda _, result: assert_near(result, x * 1.02**50, torch.float32))


LAYOUTS = {
    "odd rows [64,1000003]": ((64, 1_000_003), {}, 3),
    "points [2^24,3]": ((2**24, 3), {}, 3),
    "[32768,50,32] sliced to 14": ((32768, 50, 32), {"layout": lambda x: x[..., :14]}, 2),
    "per-token t and mask [64,16384,64]": ((64, 16384, 64), {"time_rank": 2, "masked": True}, 2),
    "channels-last [64,16,256,256]": ((64, 16, 256, 256), {"layout": to_channels_last}, 2),
    "channels-last [256,3,256,256]": ((256, 3, 256, 256), {"layout": to_channels_last}, 2),
    "transposed [256,100,2048]": ((256, 2048, 100), {"layout": lambda x: x.mT}, 2),
}

CASES, TARGETS = [], []


def add_case(operation, size, build, speedups):
    baselines = [name for name in speedups if name != COPY]
    CASES.append(Case(operation, size, baselines, build, device_types=["cuda"]))
    TARGETS.extend(Target(operation, [size], [name], speedup, "cuda") for name, speedup in speedups.items())


for shape, name in USUAL_SIZES:
    build = functools.partial(build_training_ops, shape, DTYPES[name])
    add_case(TRAINING, format_size(shape, name), build, {"eager": 1.3, "compiled": 2})
for name, speedup in (("bf16", 3), ("fp32", 2.6)):
    build = functools.partial(build_training_ops, HUGE_SHAPE, DTYPES[name])
    add_case(TRAINING, format_size(HUGE_SHAPE, name), build, {"eager": 2, "compiled": speedup, COPY: 0.9})
build = functools.partial(build_training_ops, HUGE_SHAPE, torch.bfloat16, loss_scale=0.25)
add_case(SCALED, format_size(HUGE_SHAPE, "bf16"), build, {"eager": 2, "compiled": 1})
for size, (shape, options, speedup) in LAYOUTS.items():
    build = functools.partial(build_training_ops, shape, torch.bfloat16, **options)
    add_case(TRAINING, f"bf16 {size}", build, {"eager": speedup})
for shape, name in [*USUAL_SIZES[1:], (HUGE_SHAPE, "bf16")]:
    build = functools.partial(core.build_guided_step, shape, DTYPES[name])
    add_case(STEP, format_size(shape, name), build, {"lerp, add": 1.3, "compiled": 1})
for shape in [(256, 2), (8, 16, 128, 128)]:
    add_case(SOLVE, format_size(shape, "fp32"), functools.partial(build_solve, shape), {"plain loop": 1.5})
