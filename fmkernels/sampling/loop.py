"""`sample`: a whole solve from a model and an initial state."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.drivers import solve
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.model_calls import Model, bind_models
from fmkernels.sampling.solver import Solver


def check_batch(x: Any, name: str = "x") -> None:
    validation.check_field(name, x)
    if not x.ndim:
        raise ValueError(f"{name} needs a batch axis; got shape []")


def check_output(output: Any, x: Tensor) -> None:
    validation.check_field("model_output", output)
    if output.shape != x.shape:
        raise ValueError(f"model_output has shape {list(output.shape)}, but its input has {list(x.shape)}")


def sample(
    model: Model,
    x: Any,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    method: str = "euler",
    path: Path = LINEAR,
    prediction: str = "velocity",
    model_kwargs: Mapping[str, Any] | None = None,
    guidance: Any = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Mapping[str, Any] | None = None,
    frozen: Any = None,
    inpaint: Inpaint | None = None,
    transform: Callable[[float, Any], Any] | None = None,
    eta: float | Callable[[float], float] = 0.0,
    diffusion: float | Callable[[float], float] | None = None,
    last_step: str = "sample",
    generator: torch.Generator | None = None,
    noise_sampler: Callable[[Tensor], Tensor | LazyNoise] | None = None,
    return_log_density: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    trajectory: bool = False,
    callback: Callable[[int, float, Any], Any] | None = None,
    progress: bool = False,
    differentiable: bool = False,
) -> Any:
    """Solves dx/dt = v(x, t) from noise to data, with the state in fp32 or better.

    Args:
        model: Called as `model(x, t, **model_kwargs)`, with x in its initial dtype and [B] fp32 times. It
            may write t, but not x. It returns its `prediction` with x's structure and shapes, which may be
            wrapped in a 1-tuple or in an object with a `sample` attribute.
        x: The initial state: a tensor [B, ...], lazy noise, or a tuple, list or dict of those. B is the
            length of the first. For a container, `guidance` and `frozen` may be containers too.
        steps: The number of uniform steps along `path`. A singular endpoint is offset by 0.001.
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
    models = bind_models(model, model_kwargs, uncond, uncond_kwargs, guidance is not None)
    check_path(path)
    if callback is not None:
        validation.check_callable("callback", callback)
    with torch.set_grad_enabled(bool(differentiable)), contextlib.ExitStack() as stack:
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
        structure = solver.structure
        for leaf in solver.leaves:
            check_batch(leaf.visible, f"x{leaf.suffix}")
        if callback is not None:
            solver.set_callback(callback)
        states = [solver.pack_visible()] if trajectory else []
        if trajectory:
            solver.observers.append(states.append)
        if progress:
            from tqdm.auto import tqdm

            progress_bar = stack.enter_context(tqdm(total=len(solver.times) - 1))
            solver.observers.append(lambda state: progress_bar.update())
        solve(solver, models)
        result = solver.x
        if solver.stages is None and not differentiable:
            # dopri5 calls the model on the final state, and a model may set requires_grad on its input.
            result = structure.pack([leaf.visible.detach() for leaf in solver.leaves])
        if trajectory:
            columns = zip(*[structure.flatten("x", state) for state in states])
            result = structure.pack([torch.stack(column) for column in columns])
        return (result, solver.log_density) if return_log_density else result
