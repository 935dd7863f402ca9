"""The Markov chain of a discrete flow as a step rule: each token jumps independently of the others."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.posterior import Posterior
from fmkernels.discrete.steps import find_revealed_tokens, take_jumps, validate_corrector
from fmkernels.paths.base import ScheduledPath

# A uniform source over two tokens gives this many equal ones with probability 5e-10.
MIN_EQUAL_TOKEN_COUNT = 32
_TAIL_EXPONENT = 40  # A step draws more tokens than its bound with probability below exp(-40), or 4e-18.


def _infer_mask_token(x: Tensor, frozen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns tensors with the smallest free token, and with whether enough free tokens all equal it."""
    if frozen is None:
        low, high = x.aminmax()
        return low, low == high
    low = x.masked_fill(frozen, torch.iinfo(x.dtype).max).amin()
    return low, ((x == low) | frozen).all() & (frozen.sum() <= x.numel() - MIN_EQUAL_TOKEN_COUNT)


def _bound_jump_count(token_count: int, probability: Tensor | float) -> int:
    """Returns a bound on the number of independent jumps, from Bernstein's inequality."""
    if isinstance(probability, Tensor):
        return token_count
    mean = token_count * probability
    return math.ceil(mean + math.sqrt(2 * _TAIL_EXPONENT * mean) + 2 * _TAIL_EXPONENT / 3)


class MarkovChain:
    """The step rule of one solve from `x` over `times`. The arguments are those of `sample`, validated."""

    def __init__(
        self,
        x: Tensor,
        times: Sequence[float],
        path: ScheduledPath,
        frozen: Tensor | None,
        source: Tensor | int | None,
        corrector: float | Callable[[float], float],
        generator: torch.Generator | None,
    ) -> None:
        self._times, self._path, self._frozen, self._generator = times, path, frozen, generator
        self._corrector = corrector
        can_infer = source is None and x.numel() >= MIN_EQUAL_TOKEN_COUNT
        self._inferred = _infer_mask_token(x, frozen) if can_infer else None
        self._masked_probability: Tensor | float = 1.0  # It stays 1 unless `mask_token` was given.

    def take_step(self, index: int, x: Tensor, posterior: Posterior) -> Tensor:
        has_mask_token = posterior.options.mask_token >= 0
        t, t_next = self._times[index : index + 2]
        if has_mask_token and index == len(self._times) - 2:
            probabilities: schedule.JumpProbabilities = (1.0, 0.0)  # The grid may stop short of the data.
        else:
            corrector = self._corrector(t) if callable(self._corrector) else self._corrector
            corrector = validate_corrector(corrector, posterior.source)
            probabilities = schedule.compute_jump_probabilities(
                self._path, t, t_next, corrector, x, posterior.output
            )
        is_revealed = find_revealed_tokens(x, posterior.source)
        if self._inferred is not None:
            token, is_mask_source = self._inferred
            is_revealed = (x != token) & is_mask_source
        reveal_probability = self._masked_probability * probabilities[0]
        if has_mask_token:
            masked = self._masked_probability
            self._masked_probability = masked - reveal_probability + (1 - masked) * probabilities[1]
        max_count = _bound_jump_count(x.numel(), reveal_probability)
        return take_jumps(x, posterior, probabilities, self._frozen, is_revealed, self._generator, max_count)
