"""The arithmetic of public training loops, in eager PyTorch and with the fused ops. The benchmarks time both.

Each step function takes the loop's tensors, including the model's output, and returns (x_t, loss).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import fmkernels as fm

REVERSED, COSINE, REVERSED_VP = fm.LinearPath().reversed(), fm.CosinePath(), fm.VPPath().reversed()
MATCHA, BLURRED = fm.LinearPath(sigma_min=1e-4), fm.LinearPath().blurred(0.1)
ACTION_COUNT = 14


class Loop(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    eager: Callable
    fused: Callable
    make_overrides: Callable = lambda tensors: {}  # The tensors that the loop adds, or lays out differently.

    def make_tensors(self, shape=None):
        """The step functions' arguments, on the default device."""
        shape = shape or self.shape
        tensors = {name: torch.randn(shape, dtype=self.dtype) for name in ("pred", "noise", "data")}
        tensors["t"] = fm.sample_time(shape[0], distribution="logit_normal")
        tensors |= self.make_overrides(tensors)
        tensors["pred"].requires_grad_()
        return tensors


def align_left(value, like):
    return value.view(value.shape + (1,) * (like.ndim - value.ndim))


def to_compute_dtype(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def interpolate_reversed(noise, data, t):
    return torch.lerp(data, noise, align_left(t, data).to(data.dtype))


def make_weighted_eager_step(compute_weight):
    def eager(pred, noise, data, t, **extra):
        terms = (
            align_left(compute_weight(t, **extra), data)
            * (to_compute_dtype(pred) - to_compute_dtype(noise - data)) ** 2
        )
        return interpolate_reversed(noise, data, t), terms.mean()

    return eager


def make_fused_step(path, **fixed_options):
    """Each additional tensor of the loop is passed as the loss option of the same name."""

    def fused(pred, noise, data, t, z=None, **options):
        x_t = fm.interpolate(noise, data, t, path=path, z=z)
        return x_t, fm.flow_matching_loss(pred, noise, data, t, path=path, z=z, **fixed_options, **options)

    return fused


def torchtitan_eager(pred, noise, data, t, denominator):
    loss = F.mse_loss(to_compute_dtype(pred), to_compute_dtype(noise - data), reduction="sum") / denominator
    return interpolate_reversed(noise, data, t), loss


def make_time_and_weight_factory(get_shape):
    return lambda tensors: {name: torch.rand(get_shape(tensors["data"].shape)) for name in ("t", "weight")}


def slice_pred_channels(tensors):
    return {"pred": torch.cat([tensors["pred"], tensors["pred"]], dim=1).chunk(2, dim=1)[0]}


def sit_cosine_eager(pred, noise, data, t):
    angle = align_left(t, data) * (math.pi / 2)
    alpha, beta = angle.sin(), angle.cos()
    target = (math.pi / 2 * beta) * data - (math.pi / 2 * alpha) * noise
    return alpha * data + beta * noise, ((pred - target) ** 2).mean((1, 2, 3))


def make_sit_vp_eager_step(prediction):
    def eager(pred, noise, data, t):
        t = align_left(t, data)
        alpha = torch.exp(-0.25 * t**2 * (20 - 0.1) - 0.5 * t * 0.1)
        beta = torch.sqrt(1 - alpha**2)
        residual = pred - noise if prediction == "noise" else beta * pred + noise
        return alpha * data + beta * noise, (residual**2).mean((1, 2, 3))

    return eager


def sit_score_fused(pred, noise, data, t):
    options = {"prediction": "score", "weight": REVERSED_VP.schedule(t).beta ** 2, "reduction": "sample"}
    x_t = fm.interpolate(noise, data, t, path=REVERSED_VP)
    return x_t, fm.flow_matching_loss(pred, noise, data, t, path=REVERSED_VP, **options)


def jit_eager(pred, noise, data, t):
    t = align_left(t, data)
    x_t, noise_level = torch.lerp(noise, data, t), (1 - t).clamp(min=0.05)
    return x_t, F.mse_loss((pred - x_t) / noise_level, (data - x_t) / noise_level)


def meanflow_eager(pred, noise, data, t, r, du_dt):
    target = (noise - data) - align_left(t - r, data) * du_dt
    sums = ((pred - target) ** 2).sum((1, 2, 3))
    return interpolate_reversed(noise, data, t), (sums / (sums.detach() + 0.01)).mean()


def meanflow_fused(pred, noise, data, t, r, du_dt):
    x_t, velocity = fm.sample_path(noise, data, t, path=REVERSED)
    target = fm.euler_step(velocity, du_dt, r - t)
    return x_t, fm.regression_loss(pred, target, weighting="adaptive", denominator=len(pred))


def make_padding_mask(batch, length):
    return torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))


def transpose_spectrograms(tensors):
    return {"mask": make_padding_mask(*tensors["data"].shape[:2])} | {
        name: tensors[name].mT.contiguous().mT for name in ("noise", "data")
    }


def f5_eager(pred, noise, data, t, mask):
    return torch.lerp(noise, data, align_left(t, data)), F.mse_loss(pred, data - noise, reduction="none")[
        mask
    ].mean()


def make_frame_mask(tensors):
    batch, channels, length = tensors["data"].shape
    mask = make_padding_mask(batch, length)[:, None]
    return {"mask": mask, "denominator": mask.sum().float() * channels}


def matcha_eager(pred, noise, data, t, mask, denominator):
    t = align_left(t, data)
    x_t, target = (1 - (1 - 1e-4) * t) * noise + t * data, data - (1 - 1e-4) * noise
    return x_t, F.mse_loss(pred * mask, target * mask, reduction="sum") / denominator


def pi0_eager(pred, noise, data, t):
    t = align_left(t, data)
    return t * noise + (1 - t) * data, F.mse_loss(pred, noise - data, reduction="none")


def smolvla_eager(pred, noise, data, t, mask):
    x_t, terms = pi0_eager(pred, noise, data, t)
    return x_t, (terms * mask[..., None])[..., :ACTION_COUNT].sum() / (mask.sum() * ACTION_COUNT).clamp(min=1)


def smolvla_fused(pred, noise, data, t, mask):
    x_t = fm.interpolate(noise, data, t, path=REVERSED)
    mask = mask[..., None] & (torch.arange(pred.shape[-1], device=pred.device) < ACTION_COUNT)
    return x_t, fm.flow_matching_loss(pred, noise, data, t, path=REVERSED, mask=mask)


def make_soft_mask(tensors):
    return {"weight": torch.rand(len(tensors["data"]), 1, *tensors["data"].shape[2:])}


def make_kohya_eager_step(penalty):
    def eager(pred, noise, data, t, weight, delta=None):
        residual = to_compute_dtype(pred) - to_compute_dtype(noise - data)
        if delta is None:
            terms = residual.abs() if penalty == "l1" else residual**2
        else:
            scale = align_left(delta, data)
            terms = 2 * scale * (torch.sqrt(residual**2 + scale**2) - scale)
        return interpolate_reversed(noise, data, t), (terms * weight).mean()

    return eager


def kohya_huber_fused(pred, noise, data, t, weight, delta):
    x_t = fm.interpolate(noise, data, t, path=REVERSED)
    options = {"penalty": "pseudo_huber", "delta": delta, "weight": weight, "denominator": pred.numel() / 2}
    return x_t, fm.flow_matching_loss(pred, noise, data, t, path=REVERSED, **options)


def torchcfm_eager(pred, noise, data, t, z):
    t = align_left(t, data)
    return t * data + (1 - t) * noise + 0.1 * z, ((pred - (data - noise)) ** 2).mean()


def make_z(tensors):
    return {"z": torch.randn_like(tensors["data"])}


BF16, FP32 = torch.bfloat16, torch.float32
LATENTS, PACKED, SIT = (8, 16, 128, 128), (8, 4096, 64), (256, 4, 32, 32)
LOOPS = {
    "SD3": Loop(
        LATENTS,
        BF16,
        make_weighted_eager_step(lambda t: t**-2),
        make_fused_step(REVERSED, weighting="sigma_sqrt"),
    ),
    "FLUX": Loop(
        PACKED,
        BF16,
        make_weighted_eager_step(lambda t: 2 / (math.pi * (1 - 2 * t + 2 * t**2))),
        make_fused_step(REVERSED, weighting="cosmap"),
    ),
    "torchtitan": Loop(
        PACKED,
        BF16,
        torchtitan_eager,
        make_fused_step(REVERSED),
        lambda tensors: {"denominator": torch.tensor(4.0 * tensors["data"].numel())},
    ),
    "Wan": Loop(
        (1, 16, 21, 90, 160),
        BF16,
        make_weighted_eager_step(lambda t, weight: weight),
        make_fused_step(REVERSED),
        make_time_and_weight_factory(lambda shape: (shape[0], 1, shape[2])),
    ),
    "LTX": Loop(
        (2, 6144, 128),
        BF16,
        make_weighted_eager_step(lambda t, weight: weight),
        make_fused_step(REVERSED),
        make_time_and_weight_factory(lambda shape: shape[:2]),
    ),
    "SiT cosine": Loop(
        SIT, FP32, sit_cosine_eager, make_fused_step(COSINE, reduction="sample"), slice_pred_channels
    ),
    "SiT VP noise": Loop(
        SIT,
        FP32,
        make_sit_vp_eager_step("noise"),
        make_fused_step(REVERSED_VP, prediction="noise", reduction="sample"),
        slice_pred_channels,
    ),
    "SiT VP score": Loop(SIT, FP32, make_sit_vp_eager_step("score"), sit_score_fused, slice_pred_channels),
    "JiT": Loop(
        (128, 3, 256, 256),
        FP32,
        jit_eager,
        make_fused_step(fm.LinearPath(), prediction="data", weighting="jit"),
    ),
    "MeanFlow": Loop(
        (128, 4, 32, 32),
        FP32,
        meanflow_eager,
        meanflow_fused,
        lambda tensors: {
            "r": tensors["t"] * torch.rand_like(tensors["t"]),
            "du_dt": torch.randn_like(tensors["data"]),
        },
    ),
    "F5-TTS": Loop((16, 937, 100), FP32, f5_eager, make_fused_step(fm.LinearPath()), transpose_spectrograms),
    "Matcha": Loop((32, 80, 604), FP32, matcha_eager, make_fused_step(MATCHA), make_frame_mask),
    "pi0": Loop((32, 50, 32), FP32, pi0_eager, make_fused_step(REVERSED, reduction="none")),
    "SmolVLA": Loop(
        (32, 50, 32),
        FP32,
        smolvla_eager,
        smolvla_fused,
        lambda tensors: {"mask": make_padding_mask(*tensors["data"].shape[:2])},
    ),
    **{
        f"kohya {name}": Loop(
            LATENTS,
            BF16,
            make_kohya_eager_step(name),
            make_fused_step(REVERSED, penalty=name),
            make_soft_mask,
        )
        for name in ("l2", "l1")
    },
    "kohya pseudo-Huber": Loop(
        LATENTS,
        BF16,
        make_kohya_eager_step("huber"),
        kohya_huber_fused,
        lambda tensors: make_soft_mask(tensors) | {"delta": 0.1 + tensors["t"]},
    ),
    "torchcfm points": Loop((256, 2), FP32, torchcfm_eager, make_fused_step(BLURRED), make_z),
    "torchcfm images": Loop((128, 3, 32, 32), FP32, torchcfm_eager, make_fused_step(BLURRED), make_z),
}


def run_step(step_function, tensors):
    """x_t, the loss, and the gradient of the loss's mean in `pred`."""
    x_t, loss = step_function(**tensors)
    return x_t, loss, torch.autograd.grad(loss.mean() if loss.ndim else loss, tensors["pred"])[0]
