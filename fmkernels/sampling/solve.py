"""`sample`: a whole solve from a model and an initial state."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fmkernels.model import Model, ModelCall, State
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.guidance.options import GuidanceOption
from fmkernels.sampling.loop import run_loop
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.solver import Solver


def sample(
    model: Model,
    x: State,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    method: str = "euler",
    path: Path = LINEAR,
    prediction: str = "velocity",
    model_kwargs: Mapping[str, object] | None = None,
    guidance: GuidanceOption | State = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Mapping[str, object] | None = None,
    frozen: State = None,
    inpaint: Inpaint | None = None,
    transform: Callable[[float, State], State] | None = None,
    eta: float | Callable[[float], float] = 0.0,
    diffusion: float | Callable[[float], float] | None = None,
    last_step: str = "sample",
    generator: torch.Generator | None = None,
    noise_sampler: Callable[[Tensor], Tensor | LazyNoise] | None = None,
    return_log_density: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    trajectory: bool = False,
    callback: Callable[[int, float, State], object] | None = None,
    progress: bool = False,
    differentiable: bool = False,
) -> State:
    """Solves dx/dt = v(x, t) from noise to data, with the state in fp32 or better.

    Args:
        model: Called as `model(x, t, **model_kwargs)`, with x in its initial dtype and [B] fp32 times. It
            may write t, but not x. It returns its `prediction` with x's structure and shapes, which may be
            wrapped in a 1-tuple or in an object with a `sample` attribute.
        x: The initial state: a tensor [B, ...], lazy noise, or a tuple, list or dict of those. B is the
            length of the first. For a container, `guidance` and `frozen` may be containers too.
        steps: The number of steps from one end of `path` to the other.
        times: In place of `steps`, any strictly monotonic grid, in either direction.
        method: `"euler"`, `"midpoint"`, `"heun"`, `"heun3"`, `"rk4"`, `"ab2"`, `"dpmpp_2m"`, `"unipc"`, or
            `"dopri5"`, which chooses its own steps and only reports on the grid.
        path: The path that the model was trained on, which also gives the direction of time.
        prediction: `"velocity"`, `"data"`, `"noise"` or `"score"`.
        model_kwargs: Keyword arguments for every model call.
        guidance: A `Guidance`, or its scale. Requires `uncond` or `uncond_kwargs`.
        uncond: The unconditional model. Or `"first"` or `"second"`: that half of a doubled batch.
        uncond_kwargs: Overrides entries of `model_kwargs` in the unconditional call. For a doubled batch,
            each is concatenated with the entry that it overrides.
        frozen: A boolean mask, aligned from the left, of elements that keep their values.
        inpaint: Known elements, which follow the path to their data.
        transform: After each step, `transform(t, x)` gets a float and the fp32 state, and returns the state
            to continue from.
        eta: A number or a function of the float t. If it is not 0, each Euler step is an `sde_step`.
        diffusion: In place of `eta`, the coefficient w of dx = (v + w score) dt + sqrt(2 w) dW.
        last_step: The last step of an SDE: `"sample"`, its `"mean"`, or an `"euler"` step of the ODE.
        generator: Seeds the noise of an SDE.
        noise_sampler: In place of `generator`, maps a tensor to standard normal noise of its shape.
        return_log_density: Whether to return the log-density of each SDE step too.
        rtol: The relative tolerance of dopri5. The default is 1e-5.
        atol: Its absolute tolerance. The default is 1e-5.
        trajectory: Whether to return the state at every time of the grid.
        callback: After each step and `transform`, `callback(index, t, x)` may read x or edit it in place.
        progress: Whether to show a tqdm progress bar.
        differentiable: Whether autograd records the solve.

    Returns:
        The final state, with x's structure, shapes and dtypes. With `trajectory`, each tensor is
        [steps + 1, B, ...]. With `return_log_density`, a pair of that and the [steps, B] log-densities.

    Raises:
        TypeError: If an argument or a model output has the wrong type.
        ValueError: If options conflict, a shape differs from x's, or the model writes x.
        RuntimeError: If dopri5 cannot reach the tolerance.

    >>> fm.sample(lambda x, t: torch.ones_like(x), torch.zeros(1, 2), steps=4)
    tensor([[1., 1.]])
    """
    check_path(path)
    with select_grad_mode(differentiable):
        solver = Solver(
            x,
            steps=steps,
            times=times,
            method=method,
            path=path,
            prediction=prediction,
            guidance=guidance,
            frozen=frozen,
            inpaint=inpaint,
            transform=transform,
            eta=eta,
            diffusion=diffusion,
            last_step=last_step,
            generator=generator,
            noise_sampler=noise_sampler,
            return_log_density=return_log_density,
            rtol=rtol,
            atol=atol,
        )
        for leaf in solver.leaves:
            validation.check_batch(f"x{leaf.suffix}", leaf.model_input)
        solver.share_step_sizes(model)
        call = ModelCall(
            model,
            solver.pack_state(),
            model_kwargs,
            guided=guidance is not None,
            uncond=uncond,
            uncond_kwargs=uncond_kwargs,
            on_write="raise",
            check_output=None,  # The solver validates each output.
        )
        result = run_loop(call, solver, trajectory=trajectory, callback=callback, progress=progress)
        return (result, solver.log_density) if return_log_density else result
