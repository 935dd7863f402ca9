"""One step of the continuous-time Markov chain of a discrete flow."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.registered import redraw_tokens
from fmkernels.discrete.validation import (
    align_coefficient,
    check_logits,
    check_matching,
    check_token_value,
    check_tokens,
    expand_mask,
)
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, Path


def draw_uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Returns float64 uniforms in [0, 1) with the shape of `like`. MPS has no float64, so it uses the CPU."""
    device = "cpu" if like.is_mps else like.device
    return torch.rand(like.shape, dtype=torch.float64, device=device, generator=generator)


def check_source(name: str, source: Any, logits: Tensor) -> None:
    """Checks a source distribution: one token, or [V] probabilities."""
    vocabulary_size = logits.shape[-1]
    if not isinstance(source, Tensor):
        return check_token_value(name, source, torch.int64, vocabulary_size)
    validation.check_field(name, source)
    if source.shape != (vocabulary_size,) or source.device != logits.device:
        raise ValueError(
            f"{name} must have shape [{vocabulary_size}] on device {logits.device}; "
            f"got {list(source.shape)} on {source.device}"
        )
    if can_read_values(source) and not (source.min() >= 0 and 0 < source.sum() < torch.inf):
        raise ValueError(f"{name} must hold finite, nonnegative probabilities that are not all 0")


def _draw_from_source(x: Tensor, quantiles: Tensor, source: Tensor | int) -> Tensor:
    """Returns `x`, with the inverse CDF of `source` at each quantile that is below 1."""
    if isinstance(source, Tensor):
        source = source.to(quantiles.device)
        cdf = source.cumsum(0, dtype=torch.float64)
        tokens = torch.searchsorted(cdf, quantiles * cdf[-1], right=True)
        # An invalid source gives the token -1, which the next kernel rejects.
        source = tokens.where((source.min() >= 0) & (cdf[-1] > 0), -1).to(x.device)
    return torch.where((quantiles < 1).to(x.device), source, x)


def compute_quantiles(uniform: Tensor, probability: Any, frozen: Tensor | None) -> Tensor:
    """The result is below 1 with the given probability, and is then uniform in [0, 1) again."""
    is_mps = isinstance(probability, Tensor) and probability.is_mps
    quantiles = uniform / (probability.cpu() if is_mps else probability)
    return quantiles if frozen is None else quantiles.masked_fill(frozen.to(uniform.device), 1)


def validate_step_options(temperature: Any, corrector: Any, source: Any) -> tuple[float, float]:
    """Returns `temperature` and `corrector` as floats."""
    corrector = validation.validate_number("corrector", corrector, 0)
    if corrector and source is None:
        raise ValueError("corrector requires source=: the mask token, or the source's [V] probabilities")
    return validation.validate_number("temperature", temperature, 0), corrector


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
    """Advances tokens from `t` to `t_next`, toward the data.

    Each token is redrawn from softmax(logits / temperature) with probability
    (kappa(t_next) - kappa(t)) / (1 - kappa(t)). Only the logits of those tokens are read.

    Args:
        x: [B, ...] integer tokens from 0 to V - 1.
        logits: [B, ..., V] logits of the posterior over the data token. Entries may be -inf.
        t, t_next: Times in [0, 1], or tensors of times aligned from the left.
        path: Its alpha is kappa.
        temperature: At least 0. At 0, a redrawn token is an argmax.
        uncond: Unconditional logits, for guidance.
        guidance: A number, or a tensor aligned from the left. The logits become
            uncond + guidance (logits - uncond), except where either is -inf: there they stay unguided.
        frozen: A boolean tensor aligned from the left, of tokens that keep their values.
        corrector: The strength c of the corrector, which also sends tokens back to the source at the rate
            c |kappa'| / kappa, and multiplies the rate toward the data by 1 + c.
        source: The source distribution, which the corrector requires: the mask token, or [V] probabilities.
        generator: The source of randomness, on the device of `x`.

    Returns:
        New tokens with the shape and dtype of `x`.

    Raises:
        TypeError: If the tokens are not integers, or the logits are not floating-point.
        ValueError: If a shape or device does not match, a token or a time is out of range, the step runs
            toward the noise, or the logits of a redrawn token are NaN or all -inf. On a GPU, such a value in
            a tensor fails a device-side assertion.

    >>> logits = torch.tensor([[0.0, -torch.inf, -torch.inf], [-torch.inf, 0.0, -torch.inf]])
    >>> fm.discrete.euler_step(torch.tensor([2, 2]), logits, 0.5, 1.0)
    tensor([0, 1])
    """
    check_tokens("x", x)
    check_logits("logits", logits, "x", x)
    if logits.shape[-1] - 1 > torch.iinfo(x.dtype).max:
        raise TypeError(
            f"x has dtype {x.dtype}, which cannot hold all {logits.shape[-1]} tokens of the logits"
        )
    if (uncond is None) != (guidance is None):
        raise ValueError("uncond and guidance require each other; pass both or neither")
    scale = 1.0 if guidance is None else align_coefficient("guidance", guidance, "x", x)
    if isinstance(scale, Tensor):
        scale = scale + torch.zeros_like(x, dtype=torch.float32)
    if uncond is not None:
        check_logits("uncond", uncond, "x", x)
        check_matching("uncond", uncond, "logits", logits)
    temperature, corrector = validate_step_options(temperature, corrector, source)
    if source is not None:
        check_source("source", source, logits)
    validation.check_generator(generator)
    frozen = expand_mask("frozen", frozen, "x", x)
    path = schedule.validate_mixture_path(path)
    with torch.no_grad():
        start = schedule.prepare_time("t", t, path, "x", x, logits)
        end = schedule.prepare_time("t_next", t_next, path, "x", x, logits)
        posterior_probability, source_probability = schedule.compute_jump_probabilities(
            path, start, end, corrector
        )
        tokens, uniform = x.long(), draw_uniform(x, generator)
        if corrector and source is not None:
            # The two events take opposite ends of the unit interval, so they exclude each other.
            tokens = _draw_from_source(
                tokens, compute_quantiles(1 - uniform, source_probability, frozen), source
            )
        quantiles = compute_quantiles(uniform, posterior_probability, frozen)
        return redraw_tokens(tokens, quantiles, logits, uncond, scale, temperature).to(x.dtype)
