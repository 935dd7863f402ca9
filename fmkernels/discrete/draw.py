"""The op that draws tokens from logits: its choice of backend and its registration."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fmkernels import backends
from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete import chunked_draw
from fmkernels.discrete.validation import check_token_range
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher


def _allocate_results(x: Tensor, quantiles: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), quantiles.new_empty(x.shape)


def _run(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None,
    guidance: Tensor | None,
    scalar_guidance: float,
    use_triton: bool,
    *option_values: Any,
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _allocate_results(x, quantiles)
    options, draw = DrawOptions(*option_values), chunked_draw.draw_tokens
    if x.is_cpu:
        is_checked = x != options.mask_token if options.mask_token >= logits.shape[-1] else None
        check_token_range("x", x, logits.shape[-1], is_checked)
    if use_triton:
        from fmkernels.backends.triton import categorical_draw

        draw = categorical_draw.draw_tokens
    scale = scalar_guidance if guidance is None else guidance.contiguous()
    output, scores = draw(x.contiguous(), quantiles.contiguous(), logits, uncond, scale, options)
    if quantiles.is_cpu and output.min() < 0:
        position = (output < 0).nonzero()[0].tolist()
        if quantiles[tuple(position)].isnan():
            raise ValueError(f"t and t_next must lie in [0, 1] and step toward the data, also at {position}")
        if options.is_probability:
            raise ValueError(f"the probabilities at {position} are NaN, negative or all 0")
        raise ValueError(f"logits must have a finite entry and no NaN; those at {position} do not")
    return output, scores


draw_op = register_op(
    "draw_tokens(Tensor x, Tensor quantiles, Tensor logits, Tensor? uncond, Tensor? guidance, "
    "float scalar_guidance, bool use_triton, float temperature, int top_k, float top_p, "
    "int mask_token, str score, bool is_probability) -> (Tensor, Tensor)",
    _run,
    fake=_allocate_results,
)


def draw_tokens(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    options: DrawOptions,
    uncond: Tensor | None = None,
    guidance: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Inverts the CDF of softmax(logits) at each float64 quantile that is below 1. Call it under no_grad.

    `logits` and `uncond` are [..., V], and the other tensors are [...]. A NaN quantile marks an invalid time.

    Returns:
        `x` as int64 with the drawn tokens, and their float64 scores, which are -inf where nothing was drawn.
    """
    scales = (guidance.float(), 1.0) if isinstance(guidance, Tensor) else (None, guidance)
    run: Callable[..., tuple[Tensor, Tensor]] = draw_op if needs_dispatcher(logits) else _run
    return run(x.long(), quantiles, logits, uncond, *scales, backends.should_use_triton(logits), *options)


def draw_from_probabilities(x: Tensor, quantiles: Tensor, probabilities: Tensor) -> Tensor:
    """Returns the tokens of `draw_tokens` for [..., V] probabilities, which need not sum to 1."""
    return draw_tokens(x, quantiles, probabilities, DrawOptions(is_probability=True))[0]
