"""A model's posterior over the data tokens in one sampling step, and the draw from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete.draw import draw_tokens
from fmkernels.discrete.head import Head, apply_head, check_head
from fmkernels.discrete.rows import find_rows, take_rows
from fmkernels.discrete.validation import align_coefficient, check_matching, check_source
from fmkernels.ops.tracing import can_read_values


class Posterior(NamedTuple):
    """The outputs are [B, ..., V] logits or, with `head`, [B, ..., H] hidden states.

    Attributes:
        source: The source distribution. It is validated here, since only the logits give the vocabulary size.
    """

    output: Tensor
    uncond: Tensor | None
    guidance: Tensor | float | None
    options: DrawOptions
    source: Tensor | int | None = None
    head: Head | None = None

    def draw(self, x: Tensor, quantiles: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens and scores of `draw_tokens`. The tokens have the dtype of `x`.

        `max_count` is a bound on the number of quantiles below 1. The head computes that many rows wherever
        the host cannot count them.
        """
        output, uncond = self.output, self.uncond
        if uncond is not None:
            check_matching("uncond", uncond, "the conditional output", output)
        scale = 1.0 if self.guidance is None else align_coefficient("guidance", self.guidance, "x", x)
        if isinstance(scale, Tensor):
            scale = scale + torch.zeros_like(x, dtype=torch.float32)
        if self.head is None:
            return self._draw_from_logits(x, quantiles, output, uncond, scale)

        check_head(self.head, output)
        if can_read_values(quantiles):
            rows = find_rows(quantiles < 1)
        elif max_count < x.numel():
            rows = quantiles.flatten().topk(max_count, largest=False, sorted=False).indices
        else:
            rows = torch.arange(x.numel(), device=quantiles.device)
        device_rows = rows.to(x.device)
        hidden = take_rows(output, device_rows)
        if uncond is None:
            output = apply_head(self.head, hidden)
        else:  # One call reads the head's weight once.
            output, uncond = apply_head(
                self.head, torch.cat([hidden, take_rows(uncond, device_rows)])
            ).tensor_split(2)
        scale = scale.flatten()[device_rows] if isinstance(scale, Tensor) else scale
        flat_x, flat_quantiles = x.flatten(), quantiles.flatten()
        tokens, scores = self._draw_from_logits(
            flat_x[device_rows], flat_quantiles[rows], output, uncond, scale
        )
        scores = torch.full_like(flat_quantiles, -torch.inf).scatter_(0, rows, scores)
        return flat_x.scatter(0, device_rows, tokens).view(x.shape), scores.view(x.shape)

    def _draw_from_logits(
        self, x: Tensor, quantiles: Tensor, logits: Tensor, uncond: Tensor | None, scale: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        vocabulary_size = logits.shape[-1]
        if vocabulary_size - 1 > torch.iinfo(x.dtype).max:
            raise TypeError(
                f"x has dtype {x.dtype}, which cannot hold all {vocabulary_size} tokens of the logits"
            )
        if isinstance(self.source, Tensor) or self.source not in (None, self.options.mask_token):
            check_source("source", self.source, x.device, vocabulary_size)
        tokens, scores = draw_tokens(x, quantiles, logits, self.options, uncond, scale)
        return tokens.to(x.dtype), scores
