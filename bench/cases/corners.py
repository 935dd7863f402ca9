"""Corner cases: shapes, layouts, dtypes and options that the kernels were not tuned for."""

import functools

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.cases.core import assert_near
from bench.harness import OURS, Case, Target, Workload

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def make_contiguous(shape, device):
    return torch.randn(shape, device=device)


def make_channels_last(shape, device):
    return make_contiguous(shape, device).contiguous(memory_format=torch.channels_last)


def make_transposed(shape, device):
    return make_contiguous(shape, device).mT.contiguous().mT


def make_sliced(shape, device):
    return make_contiguous((*shape[:-1], shape[-1] + 8), device)[..., : shape[-1]]


def make_stride_two(shape, device):
    return make_contiguous((*shape, 2), device)[..., 0]


def make_batch_innermost(shape, device):
    return make_contiguous((*shape[1:], shape[0]), device).movedim(-1, 0)


def append_trailing_dims(coefficient, like):
    return coefficient.view(*coefficient.shape, *[1] * (like.ndim - coefficient.ndim))


def interpolate_eager(noise, data, t):
    return torch.lerp(noise, data, append_trailing_dims(t, data).to(data.dtype))


def compute_eager_loss(pred, noise, data, mask):
    target = data - noise
    if pred.dtype != target.dtype or pred.dtype == F16:  # An fp16 mean would underflow its gradient.
        pred, target = pred.float(), target.float()
    if mask is None:
        return F.mse_loss(pred, target)
    errors = F.mse_loss(pred, target, reduction="none") * append_trailing_dims(mask, pred)
    return errors.sum() / (mask.sum() * (pred.numel() // mask.numel()))


def build_training_ops(
    device,
    shape,
    make_data=make_contiguous,
    make_pred=None,
    dtypes=(F32, F32),
    time_rank=1,
    is_masked=False,
    draws_noise=False,
):
    """Computes x_t, the loss and its gradient. `dtypes` are those of the data and of the prediction."""
    stored_noise, data = (make_data(shape, device).to(dtypes[0]) for _ in range(2))
    prediction = (make_pred or make_data)(shape, device).to(dtypes[1]).requires_grad_()
    t = torch.rand(shape[:time_rank], device=device)
    mask = torch.rand(shape[:2], device=device) < 0.7 if is_masked else None

    def make_implementation(draw_noise, interpolate, compute_loss):
        def call():
            noise = draw_noise(data) if draws_noise else stored_noise
            x_t, loss = interpolate(noise, data, t), compute_loss(prediction, noise, data, mask)
            return noise, x_t, loss, torch.autograd.grad(loss, prediction)[0]

        return call

    def compute_fused_loss(pred, noise, data, mask):
        return fm.flow_matching_loss(pred, noise, data, t, mask=mask)

    def check_result(_, result):
        noise, x_t, loss, gradient = result
        expected = fm.reference.flow_matching_loss(prediction, noise, data, t, mask=mask)
        tolerance_dtype = F16 if set(dtypes) == {F32} else BF16
        assert_near(x_t, fm.reference.interpolate(noise, data, t), tolerance_dtype)
        assert_near(loss, expected, tolerance_dtype)
        assert_near(gradient, torch.autograd.grad(expected, prediction)[0], tolerance_dtype)

    compiled = (torch.compile(f, dynamic=False) for f in (interpolate_eager, compute_eager_loss))
    implementations = {
        OURS: make_implementation(fm.lazy_noise, fm.interpolate, compute_fused_loss),
        "eager": make_implementation(torch.randn_like, interpolate_eager, compute_eager_loss),
        "compiled": make_implementation(torch.randn_like, *compiled),
    }
    bytes_moved = data.numel() * (data.itemsize * (3 if draws_noise else 5) + 2 * prediction.itemsize)
    return Workload(implementations, check_result, bytes_moved)


def compute_eager_step(x, velocity, uncond, dt):
    return torch.addcmul(x, append_trailing_dims(dt, x), torch.lerp(uncond, velocity, 3.5))


def build_guided_step(device, shape, make_model_output=make_contiguous, dtype=F32, time_rank=1):
    """A guided step of an fp32 state, with a step size for each sample or token."""
    state, dt = make_contiguous(shape, device), torch.rand(shape[:time_rank], device=device) / 50
    velocity, uncond = (make_model_output(shape, device).to(dtype) for _ in range(2))
    compiled = torch.compile(compute_eager_step, dynamic=False)
    implementations = {
        OURS: lambda: fm.euler_step(state, velocity, dt, uncond=uncond, guidance=3.5),
        "eager": lambda: compute_eager_step(state, velocity, uncond, dt),
        "compiled": lambda: compiled(state, velocity, uncond, dt),
    }
    expected = fm.reference.euler_step(state, velocity, dt, uncond=uncond, guidance=3.5)
    bytes_moved = 2 * state.numel() * (4 + dtype.itemsize)
    return Workload(implementations, lambda _, actual: assert_near(actual, expected, dtype), bytes_moved)


SINGLE_OPS = {
    "interpolate": (fm.interpolate, lambda a, b, t: torch.lerp(a, b, append_trailing_dims(t, a))),
    "unguided step": (lambda a, b, t: fm.euler_step(a, b, 0.1), lambda a, b, t: torch.add(a, b, alpha=0.1)),
    "per-sample loss": (
        lambda a, b, t: fm.regression_loss(a, b, reduction="sample"),
        lambda a, b, t: F.mse_loss(a, b, reduction="none").mean(tuple(range(1, a.ndim))),
    ),
}


def build_single_op(device, name, shape, make_tensor):
    """An op that eager PyTorch also computes in one or two passes, so there is little to fuse."""
    args = make_tensor(shape, device), make_tensor(shape, device), torch.rand(shape[0], device=device)
    implementations = {
        key: functools.partial(op, *args) for key, op in zip((OURS, "eager"), SINGLE_OPS[name])
    }
    expected = SINGLE_OPS[name][1](*(x.double() for x in args))
    return Workload(implementations, lambda _, actual: assert_near(actual, expected, F32))


def build_compiled_training(device, shape, draws_noise):
    """The whole step inside torch.compile, with a one-parameter network: the worst case for opaque ops."""
    data, stored_noise = make_contiguous(shape, device), make_contiguous(shape, device)
    scale, t = torch.ones((), device=device, requires_grad=True), torch.rand(shape[0], device=device)

    def compute_fused_loss():
        noise = fm.lazy_noise(data) if draws_noise else stored_noise
        return fm.flow_matching_loss(scale * fm.interpolate(noise, data, t), noise, data, t)

    def compute_plain_loss():
        noise = torch.randn_like(data) if draws_noise else stored_noise
        return compute_eager_loss(scale * interpolate_eager(noise, data, t), noise, data, None)

    def compile_with_backward(forward):
        compiled = torch.compile(forward, fullgraph=True, dynamic=False)
        return lambda: torch.autograd.grad(compiled(), scale)[0]

    def check_result(_, actual):
        expected = torch.autograd.grad(compute_plain_loss(), scale)[0]
        assert abs(actual - expected) < (24 / data.numel() ** 0.5 if draws_noise else 1e-4)

    return Workload(
        {
            OURS: compile_with_backward(compute_fused_loss),
            "compiled": compile_with_backward(compute_plain_loss),
        },
        check_result,
    )


IMAGES, LATENTS, TOKENS, SPEECH = (32, 3, 128, 128), (8, 16, 112, 112), (6, 3000, 96), (16, 937, 100)
TRAINING_OPTIONS = {
    "points [64,2]": {"shape": (64, 2)},
    "points [1000000,2]": {"shape": (1_000_000, 2)},
    "points [1000000,2], drawn": {"shape": (1_000_000, 2), "draws_noise": True},
    "odd rows [3001,701]": {"shape": (3001, 701)},
    "odd rows [3001,701], drawn": {"shape": (3001, 701), "draws_noise": True},
    "short odd rows [100003,13]": {"shape": (100_003, 13)},
    "batch 1 [1,4,64,64]": {"shape": (1, 4, 64, 64)},
    "one row [1,30000001]": {"shape": (1, 30_000_001)},
    "channels-last [32,3,128,128]": {"shape": IMAGES, "make_data": make_channels_last},
    "channels-last [32,3,128,128], drawn": {
        "shape": IMAGES,
        "make_data": make_channels_last,
        "draws_noise": True,
    },
    "channels-last pred [32,3,128,128]": {"shape": IMAGES, "make_pred": make_channels_last},
    "channels-last pred [8,16,112,112]": {"shape": LATENTS, "make_pred": make_channels_last},
    "transposed pred [16,937,100]": {"shape": SPEECH, "make_pred": make_transposed},
    "transposed, masked [16,937,100]": {
        "shape": SPEECH,
        "make_data": make_transposed,
        "make_pred": make_contiguous,
        "is_masked": True,
    },
    "sliced [6,3000,96]": {"shape": TOKENS, "make_data": make_sliced},
    "sliced [3,3700,100]": {"shape": (3, 3700, 100), "make_data": make_sliced},
    "every other element [6,3000,96]": {"shape": TOKENS, "make_data": make_stride_two},
    "per-token t [6,3000,96]": {"shape": TOKENS, "time_rank": 2},
    "masked [6,3000,96]": {"shape": TOKENS, "is_masked": True},
    "fp16 [8,16,112,112]": {"shape": LATENTS, "dtypes": (F16, F16)},
    "bf16 pred, fp32 data [8,16,112,112]": {"shape": LATENTS, "dtypes": (F32, BF16)},
}
STEP_OPTIONS = {
    "points [64,2]": {"shape": (64, 2)},
    "points [1000000,2]": {"shape": (1_000_000, 2)},
    "bf16 model [8,16,112,112]": {"shape": LATENTS, "dtype": BF16},
    "channels-last model [8,16,112,112]": {"shape": LATENTS, "make_model_output": make_channels_last},
    "per-token dt [6,3000,96]": {"shape": TOKENS, "time_rank": 2},
    "sliced model [6,3000,96]": {"shape": TOKENS, "make_model_output": make_sliced},
    "sliced model [3,3700,100]": {"shape": (3, 3700, 100), "make_model_output": make_sliced},
}
SINGLE_OP_INPUTS = {
    "[64,2]": ((64, 2), make_contiguous),
    "[300000,3]": ((300_000, 3), make_contiguous),
    "[4099,294]": ((4099, 294), make_contiguous),
    "[8,16,112,112]": (LATENTS, make_contiguous),
    "[8,16,21,90,160]": ((8, 16, 21, 90, 160), make_contiguous),
    "batch last [33,80,431]": ((33, 80, 431), make_batch_innermost),
    "batch last [256,3,32,32]": ((256, 3, 32, 32), make_batch_innermost),
}

CASES, TARGETS = [], []
for operation, build, options_by_size in [
    ("training ops", build_training_ops, TRAINING_OPTIONS),
    ("guided step", build_guided_step, STEP_OPTIONS),
]:
    for size, options in options_by_size.items():
        baselines = ["eager", "compiled"] if torch.Size(options["shape"]).numel() > 1e6 else ["eager"]
        CASES.append(Case(operation, size, baselines, functools.partial(build, **options)))
        TARGETS.append(Target(operation, [size], baselines, 1))
for name in SINGLE_OPS:
    for size, (shape, make_tensor) in SINGLE_OP_INPUTS.items():
        build = functools.partial(build_single_op, name=name, shape=shape, make_tensor=make_tensor)
        CASES.append(Case(f"{name} alone", size, ["eager"], build))
        TARGETS.append(Target(CASES[-1].operation, [size], ["eager"], 1))
for shape in [(256, 2), (64, 3, 32, 32), LATENTS]:
    for draws_noise in (False, True):
        size = f"[{','.join(map(str, shape))}]" + ", drawn" * draws_noise
        build = functools.partial(build_compiled_training, shape=shape, draws_noise=draws_noise)
        CASES.append(Case("inside torch.compile", size, ["compiled"], build))
        TARGETS.append(Target("inside torch.compile", [size], ["compiled"], 1))
