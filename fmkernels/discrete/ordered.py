"""Ordered decoding: each step reveals a fixed number of the best proposals in the current block.

Each sequence has its own blocks and its own schedule, so its result does not depend on the batch. The
schedule is computed on the device of the tokens, and nothing is read on the host.
"""

import torch
from torch import Tensor

from fmkernels import _torch_compat
from fmkernels.discrete.posterior import Posterior
from fmkernels.discrete.steps import draw_uniform
from fmkernels.ops.tracing import can_read_values

ORDERS = ("random", "confidence", "margin", "entropy")


def _check_block_counts(block_counts: Tensor, block_size: int, step_count: int) -> None:
    message = (
        f"steps must be at least the number of blocks of block_size={block_size}; got {step_count} steps"
    )
    if not can_read_values(block_counts):
        _torch_compat.assert_async((block_counts <= step_count).all(), message)
    elif (block_count := int(block_counts.max())) > step_count:
        raise ValueError(f"{message} for {block_count} blocks")


def _divide_steps(block_counts: Tensor, step_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Divides the steps evenly among [B, 1] counts of blocks, with any remainder in the first blocks.

    Returns:
        For each of [B, steps]: the block, the step's index within the block, and the block's number of steps.
    """
    step = torch.arange(step_count, device=block_counts.device)
    base_count, remainder = step_count // block_counts, step_count % block_counts
    is_in_longer_block = step < remainder * (base_count + 1)
    share = base_count + is_in_longer_block
    # Without the extra steps of the longer blocks, all later blocks are at multiples of their own share.
    step = step - remainder * ~is_in_longer_block
    return step // share, step % share, share


class OrderedDecoder:
    """The step rule for nonempty [B, ...] tokens. `is_masked` marks the tokens to reveal."""

    def __init__(
        self, is_masked: Tensor, block_size: int | None, step_count: int, generator: torch.Generator | None
    ) -> None:
        is_masked = is_masked.reshape(len(is_masked), -1)
        batch_size, length = is_masked.shape
        self._generator, self._block_size = generator, min(block_size or length, length)
        self._positions = torch.arange(length, device=is_masked.device)
        first_masked = self._positions.where(is_masked, length).amin(1, keepdim=True)
        # A token that is not masked has the block -1.
        self._blocks = ((self._positions - first_masked) // self._block_size).where(is_masked, -1)
        block_counts = self._blocks.amax(1, keepdim=True).clamp(min=0) + 1
        self._max_block_count, self._step_count = -(-length // self._block_size), step_count
        if self._max_block_count > step_count:
            _check_block_counts(block_counts, self._block_size, step_count)

        self._step_blocks, index_in_block, share = _divide_steps(block_counts, step_count)
        block_totals = self._blocks.new_zeros(batch_size, self._max_block_count)
        block_totals.scatter_add_(1, self._blocks.clamp(min=0), is_masked.long())
        totals = block_totals.gather(1, self._step_blocks)
        self._reveal_counts = totals // share + (index_in_block < totals % share)

    def _select_best(self, scores: Tensor, index: int) -> Tensor:
        """Marks the tokens with the highest scores, as many as step `index` reveals. Ties go to the left."""
        ranking = scores.argsort(dim=1, descending=True, stable=True).to(self._positions.device)
        is_best = self._positions < self._reveal_counts[:, index, None]
        return torch.empty_like(is_best).scatter_(1, ranking, is_best)

    def _count_max_draws(self, index: int, is_random: bool) -> int:
        """Returns a bound on the number of tokens that step `index` draws in one sequence."""
        if is_random:
            return -(-self._block_size // max(self._step_count // self._max_block_count, 1))
        if self._max_block_count == 1:
            return self._block_size * (self._step_count - index) // self._step_count
        return self._block_size

    def take_step(self, index: int, x: Tensor, posterior: Posterior) -> Tensor:
        shape, options = self._blocks.shape, posterior.options
        is_drawn = (self._blocks == self._step_blocks[:, index, None]) & (
            x.reshape(shape) == options.mask_token
        )
        if is_random := options.score == "none":  # The ranking needs no logits, so only the best are drawn.
            keys = draw_uniform(is_drawn, self._generator)
            is_drawn = self._select_best(keys.where(is_drawn.to(keys.device), -1), index)
        uniform = draw_uniform(x, self._generator)
        if not options.temperature:  # A quantile of 0 selects the first of equal logits, as argmax does.
            uniform.zero_()
        quantiles = uniform.where(is_drawn.view(x.shape).to(uniform.device), 1)
        tokens, scores = posterior.draw(x, quantiles, len(x) * self._count_max_draws(index, is_random))
        return (
            tokens
            if is_random
            else tokens.where(self._select_best(scores.view(shape), index).view(x.shape), x)
        )
