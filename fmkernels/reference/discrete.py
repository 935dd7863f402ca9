"""The twins of `fm.discrete`, from the textbook formulas. They consume random numbers in the same order."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.paths import LINEAR, Path
from fmkernels.reference.schedules import compute_schedule


def _align(value: Any, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    value = torch.as_tensor(value, dtype=dtype, device=tokens.device)
    return value.reshape(*value.shape, *[1] * (tokens.ndim - value.ndim)).expand(tokens.shape)


def _invert_cdf(probabilities: Tensor, quantiles: Tensor) -> Tensor:
    cdf = probabilities.double().cumsum(-1)
    return (cdf <= quantiles[..., None] * cdf[..., -1:]).sum(-1)


def interpolate(
    noise: Tensor | int,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    generator: torch.Generator | None = None,
) -> Tensor:
    kappa = compute_schedule(path, _align(t, data, torch.float64)).alpha.detach().float().contiguous()
    return torch.where(torch.bernoulli(kappa, generator=generator).bool(), data, noise)


def generalized_kl_loss(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    selected = _align(True if mask is None else mask, data, torch.bool)
    log_p = logits[selected].to(dtype).log_softmax(-1)
    log_p_data, log_p_x_t = (log_p.gather(1, x[selected].long()[:, None])[:, 0] for x in (data, x_t))
    schedule = compute_schedule(path, _align(t, data, dtype)[selected])
    scale = schedule.d_alpha.abs() / (1 - schedule.alpha)
    scale = scale * _align(1.0 if weight is None else weight, data, dtype)[selected]
    terms = scale * torch.where((data == x_t)[selected], -log_p_x_t.expm1(), -log_p_x_t.exp() - log_p_data)
    losses = terms.new_zeros(data.shape).index_put((selected,), terms)
    if reduction == "sample":
        return losses[..., None].flatten(1).sum(1) / selected[..., None].flatten(1).sum(1).clamp(min=1)
    if reduction == "mean":
        return losses.sum() / (selected.sum().clamp(min=1) if denominator is None else denominator)
    return losses.sum() if reduction == "sum" else losses


@torch.no_grad()
def euler_step(
    x: Tensor,
    logits: Tensor,
    t: Tensor | float,
    t_next: Tensor | float,
    *,
    path: Path = LINEAR,
    temperature: float = 1.0,
    uncond: Tensor | None = None,
    guidance: Tensor | float | None = None,
    frozen: Tensor | None = None,
    corrector: float = 0.0,
    source: Tensor | int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    kappa, kappa_next = (compute_schedule(path, _align(time, x, torch.float64)).alpha for time in (t, t_next))
    stay = ((1 - kappa_next) / (1 - kappa)) ** (1 + corrector) * (kappa / kappa_next) ** corrector
    stay = stay.where(kappa_next != kappa, 1)
    to_posterior, to_source = kappa_next - stay * kappa, (1 - kappa_next) - stay * (1 - kappa)
    logits = logits.double()
    if uncond is not None:
        guided = uncond + _align(guidance, x, torch.float64)[..., None] * (logits - uncond)
        logits = logits.where(logits.isneginf() | uncond.isneginf(), guided)
    posterior = (logits / temperature).softmax(-1) if temperature else logits == logits.amax(-1, keepdim=True)
    uniform = torch.rand(x.shape, dtype=torch.float64, device=x.device, generator=generator)
    result = torch.where(uniform < to_posterior, _invert_cdf(posterior, uniform / to_posterior), x)
    if corrector and source is not None:
        noise = _invert_cdf(source, (1 - uniform) / to_source) if isinstance(source, Tensor) else source
        result = torch.where(1 - uniform < to_source, noise, result)
    return torch.where(_align(False if frozen is None else frozen, x, torch.bool), x, result).to(x.dtype)


@torch.no_grad()
def sample(
    model: Callable[..., Tensor],
    x: Tensor,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, Any] | None = None,
    guidance: Any = None,
    uncond: Callable[..., Tensor] | str | None = None,
    uncond_kwargs: Mapping[str, Any] | None = None,
    corrector: Any = 0.0,
    trajectory: bool = False,
    progress: bool = False,
    **step_options: Any,
) -> Tensor:
    if times is None:
        assert steps is not None
        times = [(steps - index if path.is_reversed else index) / steps for index in range(steps + 1)]
    kwargs, overrides, states = dict(model_kwargs or {}), dict(uncond_kwargs or {}), [x]
    order = -1 if uncond == "first" else 1
    for t, t_next in itertools.pairwise(map(float, times)):
        x, batch_t = states[-1], torch.full((len(x),), t, dtype=torch.float32, device=x.device)
        if isinstance(uncond, str):
            doubled = {key: torch.cat([kwargs[key], value][::order]) for key, value in overrides.items()}
            output = model(torch.cat([x, x]), batch_t.repeat(2), **kwargs | doubled)
            logits, step_options["uncond"] = output.chunk(2)[::order]
        else:
            logits = model(x, batch_t, **kwargs).clone()
            if guidance is not None:
                step_options["uncond"] = (uncond or model)(x, batch_t, **kwargs | overrides)
        scale, strength = (option(t) if callable(option) else option for option in (guidance, corrector))
        states.append(
            euler_step(x, logits, t, t_next, path=path, guidance=scale, corrector=strength, **step_options)
        )
    return torch.stack(states) if trajectory else states[-1]
