"""One step of the continuous-time Markov chain of a discrete flow."""

import torch
from torch import Tensor

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete import schedule
from fmkernels.discrete.posterior import Posterior
from fmkernels.discrete.validation import (
    check_logits,
    check_source,
    check_token_value,
    check_tokens,
    expand_mask,
)
from fmkernels.ops import validation
from fmkernels.paths import LINEAR, Path


def draw_uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Returns float64 uniforms in [0, 1) with the shape of `like`. MPS has no float64, so it uses the CPU."""
    device = "cpu" if like.is_mps else like.device
    return torch.rand(like.shape, dtype=torch.float64, device=device, generator=generator)


def _draw_from_source(x: Tensor, quantiles: Tensor, source: Tensor | int) -> Tensor:
    """Returns `x`, with the inverse CDF of `source` at each quantile that is below 1."""
    if isinstance(source, Tensor):
        source = source.to(quantiles.device)
        cdf = source.cumsum(0, dtype=torch.float64)
        tokens = torch.searchsorted(cdf, quantiles * cdf[-1], right=True)
        # An invalid source gives the token -1, which the next kernel rejects.
        source = tokens.where((source.min() >= 0) & (cdf[-1] > 0), -1).to(x.device)
    return torch.where((quantiles < 1).to(x.device), source, x).to(x.dtype)


def compute_quantiles(uniform: Tensor, probability: Tensor | float, frozen: Tensor | None) -> Tensor:
    """Returns values that are below 1 with the given probability, and are then uniform in [0, 1) again."""
    quantiles = uniform / (
        probability.cpu() if isinstance(probability, Tensor) and probability.is_mps else probability
    )
    return quantiles if frozen is None else quantiles.masked_fill(frozen.to(uniform.device), 1)


def find_revealed_tokens(x: Tensor, source: Tensor | int | None) -> Tensor | None:
    """Marks the tokens that `source` cannot produce. They are the data's, whatever the model predicts."""
    if isinstance(source, Tensor):
        return source[x.long().clamp(0, len(source) - 1)] == 0
    return None if source is None else x != source


def take_jumps(
    x: Tensor,
    posterior: Posterior,
    probabilities: schedule.JumpProbabilities,
    frozen: Tensor | None,
    is_revealed: Tensor | None,
    generator: torch.Generator | None,
    max_count: int,
) -> Tensor:
    """Redraws tokens from the posterior or from the source. A revealed token can only return to the source.

    `max_count` is passed to `Posterior.draw`.
    """
    (posterior_probability, source_probability), uniform = probabilities, draw_uniform(x, generator)
    if posterior.source is not None and (isinstance(source_probability, Tensor) or source_probability):
        # The two events take opposite ends of the unit interval, so they exclude each other.
        x = _draw_from_source(x, compute_quantiles(1 - uniform, source_probability, frozen), posterior.source)
    if is_revealed is not None:
        frozen = is_revealed if frozen is None else frozen | is_revealed
    return posterior.draw(x, compute_quantiles(uniform, posterior_probability, frozen), max_count)[0]


def validate_draw_options(
    x: Tensor,
    temperature: float,
    top_k: int | None,
    top_p: float,
    mask_token: int | None,
    score: str = "none",
) -> DrawOptions:
    if top_k is not None:
        validation.check_count("top_k", top_k, 1)
    if not 0 < validation.validate_number("top_p", top_p) <= 1:
        raise ValueError(f"top_p must lie in (0, 1]; got {top_p}")
    if mask_token is not None:
        check_token_value("mask_token", mask_token, x.dtype)
    temperature = validation.validate_number("temperature", temperature, 0)
    return DrawOptions(
        temperature, int(top_k or 0), float(top_p), -1 if mask_token is None else int(mask_token), score
    )


def resolve_source(x: Tensor, source: Tensor | int | None, mask_token: int | None) -> Tensor | int | None:
    """Returns the validated source distribution, which is `mask_token` if that is given."""
    if source is None:
        return mask_token
    if mask_token is not None and (isinstance(source, Tensor) or source != mask_token):
        raise ValueError(f"mask_token={mask_token} is the source, so source must be omitted or equal to it")
    check_source("source", source, x.device)
    return source


def validate_corrector(corrector: float, source: Tensor | int | None) -> float:
    corrector = validation.validate_number("corrector", corrector, 0)
    if corrector and source is None:
        raise ValueError("corrector requires source or mask_token, since it sends tokens back to the source")
    return corrector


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
    """Advances tokens from `t` to `t_next`, toward the data.

    Each token is redrawn from softmax(logits / temperature) with probability
    (kappa(t_next) - kappa(t)) / (1 - kappa(t)). Only the logits of those tokens are read.

    Args:
        x: [B, ...] integer tokens from 0 to V - 1.
        logits: [B, ..., V] logits of the posterior over the data token. Entries may be -inf.
        t, t_next: Times in [0, 1], or tensors of times aligned from the left.
        path: The path whose alpha is kappa. At the data endpoint kappa counts as 1, so no noise remains.
        mask_token: The source of a masked model. Only this token is redrawn, and it is never the result. It
            needs no column in the logits.
        temperature: The divisor of the logits, at least 0. At 0, a redrawn token is an argmax.
        top_k: Restricts a draw to this many of the most probable tokens, and any that tie with the last.
        top_p: In (0, 1]. Restricts it further, to the fewest such tokens whose probability reaches `top_p`.
        uncond: Unconditional logits, for guidance.
        guidance: A number, or a tensor aligned from the left. The logits become
            uncond + guidance (logits - uncond).
        frozen: A boolean tensor aligned from the left, of tokens that keep their values.
        corrector: The strength c of the corrector, which also sends tokens back to the source at the rate
            c |kappa'| / kappa, and multiplies the rate toward the data by 1 + c.
        source: The source distribution, which the corrector requires: one token, or [V] probabilities. A
            token that it cannot produce is not redrawn from the logits.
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
    if (uncond is None) != (guidance is None):
        raise ValueError("uncond and guidance require each other; pass both or neither")
    if uncond is not None:
        check_logits("uncond", uncond, "x", x)
    options = validate_draw_options(x, temperature, top_k, top_p, mask_token)
    source = resolve_source(x, source, mask_token)
    corrector = validate_corrector(corrector, source)
    validation.check_generator(generator)
    frozen = expand_mask("frozen", frozen, "x", x)
    path = schedule.validate_mixture_path(path)
    with torch.no_grad():
        probabilities = schedule.compute_jump_probabilities(path, t, t_next, corrector, x, logits)
        posterior, is_revealed = (
            Posterior(logits, uncond, guidance, options, source),
            find_revealed_tokens(x, source),
        )
        return take_jumps(x, posterior, probabilities, frozen, is_revealed, generator, x.numel())
