"""`sample` for tokens: it validates the options, selects a step rule, and runs the sampling loop."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fmkernels.discrete.chain import MarkovChain
from fmkernels.discrete.head import Head
from fmkernels.discrete.ordered import ORDERS, OrderedDecoder
from fmkernels.discrete.posterior import Posterior
from fmkernels.discrete.schedule import validate_mixture_path
from fmkernels.discrete.steps import resolve_source, validate_corrector, validate_draw_options
from fmkernels.discrete.validation import align_coefficient, check_logits, check_tokens, expand_mask
from fmkernels.model.call import Model, ModelCall
from fmkernels.ops import validation
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.grids import resolve_times_toward_data
from fmkernels.sampling.guidance.options import Guidance, GuidanceOption, to_guidance
from fmkernels.sampling.loop import GridRule, run_loop


def _validate_guidance(option: GuidanceOption, x: Tensor) -> Guidance | None:
    if option is None:
        return None
    guidance = to_guidance(option)
    if guidance.rescale or guidance.zero_star or guidance.apg:
        raise ValueError("guidance on logits takes a scale and an interval, but no rescale, zero_star or apg")
    if not callable(guidance.scale):
        align_coefficient("guidance", guidance.scale, "x", x)
    return guidance


def _validate_order(order: str, block_size: int | None, mask_token: int | None, has_corrector: bool) -> bool:
    """Returns whether the decoding is ordered, so that each step reveals a fixed number of tokens."""
    validation.check_option("order", order, ORDERS)
    if block_size is not None:
        validation.check_count("block_size", block_size, 1)
    elif order == "random":
        return False
    name = "block_size" if order == "random" else f"order={order!r}"
    if mask_token is None:
        raise ValueError(f"{name} requires mask_token")
    if has_corrector:
        raise ValueError(f"{name} reveals each token once, so it cannot be combined with corrector")
    return True


def _check_model_output(name: str, output: Tensor, tokens_name: str, tokens: Tensor) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"{name} must be a tensor, or an object with the attribute logits (without head) or "
            f"last_hidden_state (with head); got {validation.describe_type(output)}"
        )
    check_logits(name, output, tokens_name, tokens)


@torch.no_grad()
def sample(
    model: Model,
    x: Tensor,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, object] | None = None,
    head: Head | None = None,
    mask_token: int | None = None,
    order: str = "random",
    block_size: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    guidance: GuidanceOption = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Mapping[str, object] | None = None,
    frozen: Tensor | None = None,
    corrector: float | Callable[[float], float] = 0.0,
    source: Tensor | int | None = None,
    generator: torch.Generator | None = None,
    trajectory: bool = False,
    progress: bool = False,
) -> Tensor:
    """Generates tokens from noise to data. On a GPU it never synchronizes with the host.

    Args:
        model: Called as `model(x, t, **model_kwargs)` with [B, ...] tokens and [B] fp32 times. It returns
            [B, ..., V] logits, which may be wrapped in a 1-tuple or in an object with a `logits` attribute.
        x: [B, ...] source tokens, such as the mask token everywhere outside a prompt.
        steps: The number of uniform steps along `path`.
        times: In place of `steps`, any strictly monotonic grid toward the data.
        path: The path that the model was trained on.
        model_kwargs: Keyword arguments for every model call.
        head: The output layer. The model then returns [B, ..., H] hidden states, or an object with a
            `last_hidden_state` attribute, and logits are computed only for the candidates of each step.
        mask_token: The source of a masked model. A revealed token is final, the mask token is never drawn,
            and none remains. The tokens that start unmasked are the prompt. Without `mask_token` and
            `source`, a token that changes is also final if 32 or more are not frozen and all start equal.
        order: "random" takes each step by `euler_step`. "confidence", "margin" and "entropy" reveal a fixed
            number of tokens in each step: those with the most probable proposals, the largest gap between
            the top two probabilities, or the lowest entropy. They require `mask_token`.
        block_size: Reveals blocks of this many positions from left to right, counted from each sequence's
            first masked position. The blocks share the steps evenly. It requires `mask_token`.
        guidance: A scale as in `euler_step`, a function of the float t that returns one, or a `Guidance` with
            an interval. It requires `uncond` or `uncond_kwargs`. An unguided step skips a separate call.
        uncond: The unconditional model. Or "first" or "second": that half of a doubled batch.
        uncond_kwargs: Overrides entries of `model_kwargs` in the unconditional call.
        corrector: A strength as in `euler_step`, or a function of the float t that returns one.
        temperature, top_k, top_p, frozen, source, generator: As in `euler_step`.
        trajectory: Whether to return the tokens at every time of the grid.
        progress: Whether to show a progress bar.

    Returns:
        Tokens with the shape and dtype of `x`; with `trajectory`, [steps + 1, B, ...].

    Raises:
        TypeError: If an argument or the model's output has the wrong type.
        ValueError: If options conflict, `times` runs toward the noise, there are fewer steps than blocks,
            `head` has another width, or `euler_step` rejects its inputs.

    >>> logits = torch.tensor([[[0.0, 1.0], [0.0, 2.0], [9.0, 0.0]]])
    >>> options = {"mask_token": 2, "order": "confidence", "temperature": 0, "trajectory": True}
    >>> fm.discrete.sample(lambda x, t: logits, torch.tensor([[0, 2, 2]]), steps=2, **options)[:, 0]
    tensor([[0, 2, 2],
            [0, 2, 0],
            [0, 1, 0]])
    """
    check_tokens("x", x)
    path = validate_mixture_path(path)
    grid = resolve_times_toward_data(steps, times, path)
    is_ordered = _validate_order(order, block_size, mask_token, callable(corrector) or corrector != 0)
    score = "none" if order == "random" else order
    options = validate_draw_options(x, temperature, top_k, top_p, mask_token, score)
    source, guidance = resolve_source(x, source, mask_token), _validate_guidance(guidance, x)
    validate_corrector(1.0 if callable(corrector) else corrector, source)
    validation.check_generator(generator)
    if head is not None:
        validation.check_callable("head", head)
    frozen = expand_mask("frozen", frozen, "x", x)
    if mask_token is not None:
        frozen = x != mask_token if frozen is None else frozen | (x != mask_token)
    call = ModelCall(
        model,
        x,
        model_kwargs,
        guided=guidance is not None,
        uncond=uncond,
        uncond_kwargs=uncond_kwargs,
        check_output=_check_model_output,
        output_attributes=("logits" if head is None else "last_hidden_state", "sample"),
    )
    rule: OrderedDecoder | MarkovChain
    if is_ordered and frozen is not None and x.numel():
        rule = OrderedDecoder(~frozen, block_size, len(grid) - 1, generator)
    else:
        rule = MarkovChain(x, grid, path, frozen, source, corrector, generator)

    def take_step(
        index: int, x: Tensor, output: Tensor, uncond: Tensor | None, scale: Tensor | float | None
    ) -> Tensor:
        return rule.take_step(index, x, Posterior(output, uncond, scale, options, source, head))

    return run_loop(call, GridRule(x, grid, take_step, guidance), trajectory=trajectory, progress=progress)
