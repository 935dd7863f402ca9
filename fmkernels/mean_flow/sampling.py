"""Draws MeanFlow's pairs of times, and generates samples with a trained model in one or a few steps."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.mean_flow.loss import check_model_arguments
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.euler import euler_step
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.model_calls import check_output
from fmkernels.training.times import sample_time


def sample_time_pair(
    n: int,
    *,
    equal_probability: float = 0.75,
    path: Path = LINEAR,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Draws the times (r, t) for `mean_flow_loss`.

    Each pair is two independent times, of which r is the one closer to the data.

    Args:
        n: The number of pairs.
        equal_probability: The probability that r is set to t, where the loss is plain flow matching.
        path: Gives the direction of time.
        device: The result's device.
        generator: The source of randomness. The default is torch's.
        **options: `distribution` and its options, as for `sample_time`.

    Returns:
        `(r, t)`, each [n] fp32 and strictly inside (0, 1).

    Raises:
        ValueError, TypeError: As for `sample_time`, or if `equal_probability` is not in [0, 1].

    >>> path = fm.LinearPath().reversed()
    >>> r, t = fm.sample_time_pair(8, path=path, distribution="logit_normal", mean=-0.4)
    >>> bool((r <= t).all())
    True
    """
    check_path(path)
    validation.check_between("equal_probability", equal_probability, 0, 1)
    first, second = (
        sample_time(n, path=path, device=device, generator=generator, **options) for _ in range(2)
    )
    earlier, later = torch.minimum(first, second), torch.maximum(first, second)
    r, t = (earlier, later) if path.is_reversed else (later, earlier)
    is_equal = torch.rand(n, dtype=torch.float32, device=device, generator=generator) < equal_probability
    return torch.where(is_equal, t, r), t


def mean_flow_sample(
    model: Callable[..., Tensor],
    x: Tensor | LazyNoise,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, Any] | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Generates samples with a MeanFlow model, by steps x <- x + (r - t) model(x, r, t).

    Args:
        model: Called as `model(x, r, t, **model_kwargs)`, with x in its initial dtype and [B] fp32 times.
        x: The initial noise, [B, ...].
        steps: The number of equal steps from the noise to the data. The default is 1.
        times: The grid of times in place of `steps`. It must lead toward the data.
        path: Gives the direction of time.
        model_kwargs: Keyword arguments for the model.
        differentiable: Whether to record the steps for autograd.

    Returns:
        The samples in fp32, with x's shape.

    Raises:
        ValueError: If both `steps` and `times` are given, either is invalid, or the model's output has the
            wrong shape.
        TypeError: If an argument or the model's output has the wrong type.

    >>> fm.mean_flow_sample(lambda x, r, t: 3 - x, torch.zeros(1, 2))
    tensor([[3., 3.]])
    """
    check_model_arguments(model, path, model_kwargs, "x", x)
    if times is None:
        steps = 1 if steps is None else steps
        validation.check_count("steps", steps, 1)
        grid = [(steps - step if path.is_reversed else step) / steps for step in range(steps + 1)]
    elif steps is not None:
        raise ValueError("steps and times are mutually exclusive; pass only one")
    else:
        grid = validate_grid(times, True)
        if (grid[-1] < grid[0]) != path.is_reversed:
            direction = "decrease" if path.is_reversed else "increase"
            raise ValueError(
                f"times must {direction} on {path}, toward the data; got {grid[0]} to {grid[-1]}"
            )

    state = x.tensor() if isinstance(x, LazyNoise) else x
    input_dtype, time_dtype = state.dtype, torch.promote_types(state.dtype, torch.float32)
    batch_times = [state.new_full(state.shape[:1], t, dtype=time_dtype) for t in grid]
    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        for (t, batch_t), (r, batch_r) in itertools.pairwise(zip(grid, batch_times)):
            average_velocity = model(state.to(input_dtype), batch_r, batch_t, **(model_kwargs or {}))
            check_output(average_velocity, state)
            state = euler_step(state, average_velocity, r - t)
    return state
