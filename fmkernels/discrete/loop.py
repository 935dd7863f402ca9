"""The sampling loop of a discrete flow."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.discrete.schedule import validate_mixture_path
from fmkernels.discrete.steps import euler_step, validate_step_options
from fmkernels.discrete.validation import align_coefficient, check_logits, check_tokens, expand_mask
from fmkernels.model.structure import unwrap_output
from fmkernels.ops import validation
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.grids import make_uniform_grid, validate_grid
from fmkernels.sampling.model_calls import Model, bind_models


def _resolve_times(steps: Any, times: Any, path: Path) -> list[float]:
    if (steps is None) == (times is None):
        raise ValueError("pass exactly one of steps and times")
    if times is None:
        return make_uniform_grid(steps, float(path.is_reversed), float(not path.is_reversed))
    grid = validate_grid(times, True)
    if (grid[-1] < grid[0]) != path.is_reversed:
        raise ValueError(
            f"times must run from noise to data; got {grid[0]:g} to {grid[-1]:g} on {path!r}. "
            "If the noise is at t=1, pass path= with .reversed()."
        )
    return grid


def _call_model(model: Model, x: Tensor, t: float, copy_count: int = 1) -> Tensor:
    """Returns the logits for `copy_count` copies of the batch. The model may modify its arguments."""
    tokens = torch.cat([x] * copy_count)
    output = model(tokens, torch.full((len(tokens),), t, dtype=torch.float32, device=x.device))
    logits = unwrap_output(getattr(output, "logits", output))
    check_logits("model_output", logits, "its input", tokens)
    return logits


def _evaluate_option(option: Any, t: float) -> Any:
    return option(t) if callable(option) else option


@torch.no_grad()
def sample(
    model: Model,
    x: Tensor,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, Any] | None = None,
    temperature: float = 1.0,
    guidance: Tensor | float | Callable[[float], Tensor | float] | None = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Mapping[str, Any] | None = None,
    frozen: Tensor | None = None,
    corrector: float | Callable[[float], float] = 0.0,
    source: Tensor | int | None = None,
    generator: torch.Generator | None = None,
    trajectory: bool = False,
    progress: bool = False,
) -> Tensor:
    """Generates tokens by `euler_step` from noise to data. On a GPU it never synchronizes with the host.

    Args:
        model: Called as `model(x, t, **model_kwargs)` with [B, ...] tokens and [B] fp32 times. It returns
            [B, ..., V] logits, which may be wrapped in a 1-tuple or in an object with a `logits` attribute.
        x: [B, ...] source tokens, such as the mask token everywhere outside a prompt.
        steps: The number of uniform steps along `path`.
        times: In place of `steps`, any strictly monotonic grid toward the data.
        path: The path that the model was trained on.
        model_kwargs: Keyword arguments for every model call.
        guidance: A scale as in `euler_step`, or a function of the float t that returns one. Requires `uncond`
            or `uncond_kwargs`. At a scale of 1, a separate unconditional call is skipped.
        uncond: The unconditional model. Or "first" or "second": that half of a doubled batch.
        uncond_kwargs: Overrides entries of `model_kwargs` in the unconditional call.
        corrector: A strength as in `euler_step`, or a function of the float t that returns one.
        temperature, frozen, source, generator: As in `euler_step`.
        trajectory: Whether to return the tokens at every time of the grid.
        progress: Whether to show a tqdm progress bar.

    Returns:
        Tokens with the shape and dtype of `x`; with `trajectory`, [steps + 1, B, ...].

    Raises:
        TypeError: If an argument or the model's output has the wrong type.
        ValueError: If options conflict, `times` runs toward the noise, or `euler_step` rejects its inputs.

    >>> logits = torch.tensor([0.0, -torch.inf, -torch.inf])  # Token 2 is the mask.
    >>> fm.discrete.sample(lambda x, t: logits.expand(*x.shape, 3), torch.full((1, 4), 2), steps=8)
    tensor([[0, 0, 0, 0]])
    """
    check_tokens("x", x)
    grid = _resolve_times(steps, times, validate_mixture_path(path))
    model, uncond_model, uncond_index = bind_models(
        model, model_kwargs, uncond, uncond_kwargs, guidance is not None
    )
    if guidance is not None and not callable(guidance):
        align_coefficient("guidance", guidance, "x", x)
    validate_step_options(temperature, 1.0 if callable(corrector) else corrector, source)
    validation.check_generator(generator)
    options: dict[str, Any] = {
        "path": path,
        "temperature": temperature,
        "source": source,
        "generator": generator,
    }
    options["frozen"] = expand_mask("frozen", frozen, "x", x)

    def take_step(x: Tensor, t: float, t_next: float) -> Tensor:
        scale, uncond_logits = _evaluate_option(guidance, t), None
        if uncond_index is not None:
            halves = _call_model(model, x, t, copy_count=2).tensor_split(2)
            logits, uncond_logits = halves[1 - uncond_index], halves[uncond_index]
        elif uncond_model is not None and (isinstance(scale, Tensor) or scale != 1):
            logits = _call_model(model, x, t).clone()  # The next call may overwrite the model's output.
            uncond_logits = _call_model(uncond_model, x, t)
        else:
            logits, scale = _call_model(model, x, t), None
        strength = _evaluate_option(corrector, t)
        return euler_step(
            x, logits, t, t_next, uncond=uncond_logits, guidance=scale, corrector=strength, **options
        )

    states, intervals = [x], list(itertools.pairwise(grid))
    with contextlib.ExitStack() as stack:
        if progress:
            from tqdm.auto import tqdm

            intervals = stack.enter_context(tqdm(intervals))
        for t, t_next in intervals:
            x = take_step(x, t, t_next)
            if trajectory:
                states.append(x)
    return torch.stack(states) if trajectory else x
