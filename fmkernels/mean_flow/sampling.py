"""Generates samples with a MeanFlow model, in one or a few steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.mean_flow.times import check_euclidean_path
from fmkernels.model import Model, ModelCall
from fmkernels.model.call import Kwargs
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.grids import resolve_times_toward_data
from fmkernels.sampling.guidance.options import GuidanceOption
from fmkernels.sampling.loop import Callback, run_loop
from fmkernels.sampling.solver import Solver
from fmkernels.sampling.stage import Stage


class _AverageVelocitySolver(Solver):
    """Takes Euler steps, and gives the model the end time of each step before its start time."""

    def get_call_times(self, stage: Stage) -> tuple[float, ...]:
        return stage.t_next, stage.t


def mean_flow_sample(
    model: Model,
    x: Tensor | LazyNoise,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Kwargs | None = None,
    guidance: GuidanceOption = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Kwargs | None = None,
    trajectory: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Generates samples with a MeanFlow model, by steps x <- x + (r - t) model(x, r, t).

    Args:
        model: Called as `model(x, r, t, **model_kwargs)`, with x in its initial dtype and [B] fp32 times. Its
            output may be wrapped, as in `sample`.
        x: The initial noise, [B, ...].
        steps: The number of equal steps from the noise to the data. The default is 1.
        times: The grid of times in place of `steps`. It must lead toward the data.
        path: Gives the direction of time.
        model_kwargs, guidance, uncond, uncond_kwargs, trajectory, callback, progress, differentiable: As for
            `sample`. A guidance interval applies to the time t at which a step starts.

    Returns:
        The samples in fp32, with x's shape. With `trajectory`, [steps + 1, B, ...] in x's dtype.

    Raises:
        ValueError: If both `steps` and `times` are given, an option is invalid, or the model's output has the
            wrong shape.
        TypeError: If an argument or the model's output has the wrong type.

    >>> fm.mean_flow_sample(lambda x, r, t: 3 - x, torch.zeros(1, 2))
    tensor([[3., 3.]])
    """
    check_euclidean_path(path)
    validation.check_batch("x", x)
    grid = resolve_times_toward_data(1 if steps is None and times is None else steps, times, path)
    with select_grad_mode(differentiable and torch.is_grad_enabled()):
        solver = _AverageVelocitySolver(x, times=grid, path=None, guidance=guidance)
        call = ModelCall(
            model,
            solver.pack_state(),
            model_kwargs,
            guided=guidance is not None,
            uncond=uncond,
            uncond_kwargs=uncond_kwargs,
        )
        result = run_loop(call, solver, trajectory=trajectory, callback=callback, progress=progress)
        return result if trajectory or result.itemsize >= 4 else solver.copy_state()
