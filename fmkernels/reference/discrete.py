"""`fm.discrete` from the textbook formulas. Each function consumes random numbers in the same order."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, Unpack, cast

import torch
from torch import Tensor

from fmkernels.paths import LINEAR, Path
from fmkernels.reference.schedules import compute_schedule

type Head = Callable[[Tensor], Tensor]


class _DrawOptions(TypedDict, total=False):
    mask_token: int | None
    temperature: float
    top_k: int | None
    top_p: float
    source: Tensor | int | None
    generator: torch.Generator | None


def _align(value: Tensor | float, tokens: Tensor, dtype: torch.dtype) -> Tensor:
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


def _reduce(
    terms: Tensor,
    selected: Tensor,
    t: Tensor | float,
    path: Path,
    weight: Tensor | float | None,
    counted: Tensor,
    reduction: str,
    denominator: Tensor | float | None,
) -> Tensor:
    """Weights and reduces the terms of the `selected` tokens. A mean divides by the `counted` tokens."""
    schedule = compute_schedule(path, _align(t, selected, terms.dtype)[selected])
    scale = schedule.d_alpha.abs() / (1 - schedule.alpha)
    scale = scale * _align(1.0 if weight is None else weight, selected, terms.dtype)[selected]
    losses = terms.new_zeros(selected.shape).index_put((selected,), scale * terms)
    if reduction == "sample":
        return losses[..., None].flatten(1).sum(1) / counted[..., None].flatten(1).sum(1).clamp(min=1)
    if reduction == "mean":
        return losses.sum() / (counted.sum().clamp(min=1) if denominator is None else denominator)
    return losses.sum() if reduction == "sum" else losses


def _select_logits(logits: Tensor, selected: Tensor, head: Head | None) -> Tensor:
    logits = logits[selected] if head is None else head(logits[selected])
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _exclude_token(logits: Tensor, token: int | None) -> Tensor:
    if token is None:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) == token, -torch.inf)


def generalized_kl_loss(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    head: Head | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    selected = _align(True if mask is None else mask, data, torch.bool)
    log_p = _select_logits(logits, selected, head).log_softmax(-1)
    log_p_data, log_p_x_t = (log_p.gather(1, x[selected].long()[:, None])[:, 0] for x in (data, x_t))
    terms = torch.where((data == x_t)[selected], -log_p_x_t.expm1(), -log_p_x_t.exp() - log_p_data)
    return _reduce(terms, selected, t, path, weight, selected, reduction, denominator)


def masked_cross_entropy(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    mask_token: int,
    path: Path = LINEAR,
    head: Head | None = None,
    exclude_mask_token: bool = False,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    counted = _align(True if mask is None else mask, data, torch.bool)
    selected = counted & (x_t == mask_token)
    logits = _exclude_token(
        _select_logits(logits, selected, head), mask_token if exclude_mask_token else None
    )
    terms = torch.nn.functional.cross_entropy(logits, data[selected].long(), reduction="none")
    return _reduce(terms, selected, t, path, weight, counted, reduction, denominator)


def _guide(
    logits: Tensor, uncond: Tensor | None, guidance: Tensor | float | None, mask_token: int | None
) -> Tensor:
    """Returns logits of p^s q^(1 - s). Where 0 has an exponent up to 0, the other probability is used."""
    logits = _exclude_token(logits.double(), mask_token)
    if uncond is None or guidance is None:
        return logits
    log_p, log_q = logits.log_softmax(-1), _exclude_token(uncond.double(), mask_token).log_softmax(-1)
    scale = _align(guidance, logits, torch.float64)
    guided = scale * log_p + (1 - scale) * log_q
    return log_q.where(log_p.isneginf() & (scale <= 0), log_p.where(log_q.isneginf() & (scale >= 1), guided))


def _compute_weights(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Returns the unnormalized probabilities of a draw."""
    if not temperature:
        return logits == logits.amax(-1, keepdim=True)
    weights = (logits / temperature).softmax(-1)
    if top_k is not None:
        weights = weights * (weights >= weights.topk(min(top_k, weights.shape[-1])).values[..., -1:])
    if top_p < 1:
        descending = weights.sort(descending=True).values
        last_index = (descending.cumsum(-1) < top_p * descending.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        weights = weights * (weights >= descending.gather(-1, last_index))
    return weights


@torch.no_grad()
def euler_step(
    x: Tensor,
    logits: Tensor,
    t: Tensor | float,
    t_next: Tensor | float,
    *,
    path: Path = LINEAR,
    mask_token: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    uncond: Tensor | None = None,
    guidance: Tensor | float | None = None,
    frozen: Tensor | None = None,
    corrector: float = 0.0,
    source: Tensor | int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    times = [_align(time, x, torch.float64) for time in (t, t_next)]
    kappa, kappa_next = (
        compute_schedule(path, s).alpha.where(s != int(not path.is_reversed), 1) for s in times
    )
    stay = ((1 - kappa_next) / (1 - kappa)) ** (1 + corrector) * (kappa / kappa_next) ** corrector
    stay = stay.where(kappa_next != kappa, 1)
    to_posterior, to_source = kappa_next - stay * kappa, (1 - kappa_next) - stay * (1 - kappa)
    posterior = _compute_weights(_guide(logits, uncond, guidance, mask_token), temperature, top_k, top_p)
    source = source if mask_token is None else mask_token
    uniform = torch.rand(x.shape, dtype=torch.float64, device=x.device, generator=generator)
    result = torch.where(uniform < to_posterior, _invert_cdf(posterior, uniform / to_posterior), x)
    if source is not None:
        result = result.where(source[x.long()] > 0 if isinstance(source, Tensor) else x == source, x)
    if corrector and source is not None:
        noise = _invert_cdf(source, (1 - uniform) / to_source) if isinstance(source, Tensor) else source
        result = torch.where(1 - uniform < to_source, noise, result)
    return torch.where(_align(False if frozen is None else frozen, x, torch.bool), x, result).to(x.dtype)


def _divide_evenly(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


def _plan_reveals(is_masked: Tensor, block_size: int | None, step_count: int) -> list[tuple[list[int], int]]:
    """Returns for each step of one sequence the masked positions of its block, and how many it reveals."""
    positions, size = is_masked.nonzero()[:, 0].tolist(), block_size or len(is_masked)
    starts = range(positions[0], positions[-1] + 1, size) if positions else range(1)
    blocks = [[position for position in positions if start <= position < start + size] for start in starts]
    shares = _divide_evenly(step_count, len(blocks))
    return [
        (block, count) for block, share in zip(blocks, shares) for count in _divide_evenly(len(block), share)
    ]


def _reveal_in_order(
    x: Tensor,
    logits: Tensor,
    reveals: Sequence[tuple[list[int], int]],
    order: str,
    options: _DrawOptions,
) -> Tensor:
    """Takes one step of ordered decoding on [B, L] tokens."""
    temperature, generator = options.get("temperature", 1.0), options.get("generator")
    uniforms = [
        torch.rand(x.shape, dtype=torch.float64, device=x.device, generator=generator)
        for _ in range(1 + (order == "random"))
    ]
    weights = _compute_weights(logits, temperature, options.get("top_k"), options.get("top_p", 1.0))
    proposals, p = (
        _invert_cdf(weights, uniforms[-1]) if temperature else logits.argmax(-1),
        logits.softmax(-1),
    )
    top_two = torch.nn.functional.pad(p, (0, 1)).topk(2).values
    scores = {
        "random": uniforms[0],
        "confidence": p.gather(-1, proposals[..., None])[..., 0],
        "margin": top_two[..., 0] - top_two[..., 1],
        "entropy": -torch.special.entr(p).sum(-1),
    }[order].tolist()
    x = x.clone()
    for row, (block, count) in enumerate(reveals):
        candidates = [position for position in block if x[row, position] == options["mask_token"]]
        for position in sorted(candidates, key=scores[row].__getitem__, reverse=True)[:count]:
            x[row, position] = proposals[row, position]
    return x


@torch.no_grad()
def sample(
    model: Callable[..., Tensor],
    x: Tensor,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, object] | None = None,
    head: Head | None = None,
    order: str = "random",
    block_size: int | None = None,
    guidance: Tensor | float | Callable[[float], Tensor | float] | None = None,
    uncond: Callable[..., Tensor] | str | None = None,
    uncond_kwargs: Mapping[str, object] | None = None,
    frozen: Tensor | None = None,
    corrector: float | Callable[[float], float] = 0.0,
    trajectory: bool = False,
    progress: bool = False,
    **options: Unpack[_DrawOptions],
) -> Tensor:
    if times is None:
        assert steps is not None
        times = [(steps - index if path.is_reversed else index) / steps for index in range(steps + 1)]
    kwargs, overrides, states = dict(model_kwargs or {}), dict(uncond_kwargs or {}), [x]
    grid, mask_token = [float(t) for t in times], options.get("mask_token")
    frozen = _align(False if frozen is None else frozen, x, torch.bool)
    frozen = frozen if mask_token is None else frozen | (x != mask_token)
    is_mask_source = options.get("source") is None and (~frozen).sum() >= 32 and len(x[~frozen].unique()) == 1
    is_ordered, direction = order != "random" or block_size, -1 if uncond == "first" else 1
    plans = [_plan_reveals(~row.flatten(), block_size, len(grid) - 1) for row in frozen] if is_ordered else []

    for index, (t, t_next) in enumerate(itertools.pairwise(grid)):
        x, batch_t = states[-1], torch.full((len(x),), t, dtype=torch.float32, device=x.device)
        if isinstance(uncond, str):
            doubled = {
                key: torch.cat([cast(Tensor, kwargs[key]), cast(Tensor, value)][::direction])
                for key, value in overrides.items()
            }
            outputs = [*model(torch.cat([x, x]), batch_t.repeat(2), **kwargs | doubled).chunk(2)[::direction]]
        else:
            outputs = [model(x, batch_t, **kwargs).clone()]
            outputs += [] if guidance is None else [(uncond or model)(x, batch_t, **kwargs | overrides)]
        outputs = outputs if head is None else [head(output) for output in outputs]
        scale = guidance(t) if callable(guidance) else guidance
        strength = corrector(t) if callable(corrector) else corrector
        logits = _guide(outputs[0], outputs[-1], scale, mask_token)
        if is_ordered:
            rows, reveals = x.reshape(len(x), -1), [plan[index] for plan in plans]
            x = _reveal_in_order(rows, logits.reshape(*rows.shape, -1), reveals, order, options).view(x.shape)
        else:
            if mask_token is not None and t_next == grid[-1]:
                t_next = float(not path.is_reversed)
            is_final = frozen | (x != states[0]) if is_mask_source and mask_token is None else frozen
            x = euler_step(x, logits, t, t_next, path=path, frozen=is_final, corrector=strength, **options)
        states.append(x)
    return torch.stack(states) if trajectory else states[-1]
