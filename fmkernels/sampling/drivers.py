"""Drives a solver to its end: calls the model once for each stage, or twice, or on a doubled batch."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._torch_compat import get_version
from fmkernels.model.structure import check_leaf, unwrap_output
from fmkernels.model.writes import is_traced
from fmkernels.sampling.model_calls import BoundModels, Model
from fmkernels.sampling.solver import Solver
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.time_tensors import iterate_time_tensors

_MODEL_WROTE_X = "by the model, but it is the solver's state; use an out-of-place op, or clone x first"


def _protect_input(model: Model, solver: Solver) -> Model:
    """Wraps `model` so that a write to x raises. Under a tracer, it gets a copy of x instead."""
    leaves, pack = solver.leaves, solver.structure.pack
    if is_traced():
        return lambda x, t: model(pack([leaf.visible.clone() for leaf in leaves]), t)

    def call_on_tensor(x: Tensor, t: Tensor) -> Any:
        version = get_version(x)
        output = model(x, t)
        if get_version(x) != version:
            solver.check_versions([version], _MODEL_WROTE_X)
        return output

    def call_on_container(x: Any, t: Tensor) -> Any:
        versions = solver.get_versions()
        # The unconditional call must not see entries that the conditional one replaced.
        output = model(solver.pack_visible() if solver.guided else x, t)
        if solver.get_versions() != versions:
            solver.check_versions(versions, _MODEL_WROTE_X)
        return output

    return call_on_tensor if solver.structure.is_tensor else call_on_container


class _OutputCopier:
    """Copies the first output of two. The second call may overwrite it, as CUDA graphs share memory."""

    def __init__(self, solver: Solver) -> None:
        self._solver, self._can_reuse_buffers = solver, not (torch.is_grad_enabled() or is_traced())
        self._buffers: list[Tensor | None] = [None] * len(solver.leaves)

    def copy_tensor(self, output: Any, index: int = 0) -> Tensor:
        leaf, buffer = self._solver.leaves[index], self._buffers[index]
        if output is leaf.visible:
            return output
        leaf.check_output("model_output", output)
        if buffer is not None and buffer.dtype is output.dtype:
            return buffer.copy_(output)
        copy = output.clone()
        self._buffers[index] = copy if self._can_reuse_buffers else None
        return copy

    def copy_leaves(self, output: Any) -> list[Tensor]:
        tensors = self._solver.structure.flatten_output("model_output", output)
        return [self.copy_tensor(tensor, index) for index, tensor in enumerate(tensors)]


def _run_stages_on_tensor(
    solver: Solver,
    stages: Sequence[Stage],
    models: BoundModels,
    times: Iterator[Tensor],
    uncond_times: Iterator[Tensor],
) -> Tensor:
    leaf, model, uncond = solver.leaves[0], models.model, models.uncond if solver.guided else None
    step, x, copier = leaf.make_step_function(stages), leaf.visible, _OutputCopier(solver)
    for stage, t in zip(stages, times):
        version, uncond_output = get_version(x), None
        output = model(x, t)
        if not isinstance(output, Tensor):
            output = unwrap_output(output)
        if uncond is not None:
            output = copier.copy_tensor(output)
            uncond_output = uncond(x, next(uncond_times))
            if not isinstance(uncond_output, Tensor):
                uncond_output = unwrap_output(uncond_output)
        if get_version(x) != version:
            solver.check_versions([version], _MODEL_WROTE_X)
        x = step(stage, output, uncond_output)
        del output  # Frees it before the next model call.
    return x


def _run_stages_on_container(
    solver: Solver,
    stages: Sequence[Stage],
    models: BoundModels,
    times: Iterator[Tensor],
    uncond_times: Iterator[Tensor],
) -> Any:
    pack, flatten_output = solver.structure.pack, solver.structure.flatten_output
    model, uncond, copier = models.model, models.uncond if solver.guided else None, _OutputCopier(solver)
    steps = [leaf.make_step_function(stages) for leaf in solver.leaves]
    tensors = [leaf.visible for leaf in solver.leaves]
    for stage, t in zip(stages, times):
        versions = [*map(get_version, tensors)]
        if uncond is None:
            outputs = unconds = flatten_output("model_output", model(pack(tensors), t))
        else:
            outputs = copier.copy_leaves(model(pack(tensors), t))
            unconds = flatten_output("uncond_output", uncond(pack(tensors), next(uncond_times)))
        if [*map(get_version, tensors)] != versions:
            solver.check_versions(versions, _MODEL_WROTE_X)
        try:
            tensors = [*map(operator.call, steps, itertools.repeat(stage), outputs, unconds)]
        except (TypeError, ValueError):  # These raise an error that names the leaf.
            solver.flatten_output("model_output", pack(outputs))
            solver.flatten_output("uncond_output", pack(unconds))
            raise
        del outputs, unconds
    return pack(tensors)


def _solve_with_separate_calls(solver: Solver, models: BoundModels, time_shape: tuple[int, ...]) -> None:
    times = iterate_time_tensors(solver, time_shape)
    uncond_times = iter(()) if models.uncond is None else iterate_time_tensors(solver, time_shape)
    if (
        solver.stages is not None
        and solver.has_constant_guidance()
        and not (solver.has_hooks() or is_traced())
    ):
        # No hook runs between these stages, and host overhead dominates the cost of a small solve,
        # so these loops bypass `Solver.advance`.
        run_stages = _run_stages_on_tensor if solver.structure.is_tensor else _run_stages_on_container
        solver.x = None  # Frees the initial state after the first step.
        solver.x = run_stages(solver, solver.stages, models, times, uncond_times)
        return
    call, copier = _protect_input(models.model, solver), _OutputCopier(solver)
    call_uncond = None if models.uncond is None else _protect_input(models.uncond, solver)
    for t in times:
        uncond_t = next(uncond_times, t)
        if call_uncond is not None and solver.guided:
            output = solver.structure.pack(copier.copy_leaves(call(solver.x, t)))
            solver.advance(output, call_uncond(solver.x, uncond_t))
        else:
            solver.advance(call(solver.x, t))


def _call_on_doubled_batch(solver: Solver, model: Model, t: Tensor, uncond_index: int) -> tuple[Any, Any]:
    structure = solver.structure
    inputs = [torch.cat([leaf.visible, leaf.visible]) for leaf in solver.leaves]
    outputs = structure.flatten_output("model_output", model(structure.pack(inputs), t))
    halves = []
    for leaf, doubled, output in zip(solver.leaves, inputs, outputs):
        # The solver checks the other dimensions, which differ from x's on some manifolds.
        if not isinstance(output, Tensor) or output.shape[:1] != doubled.shape[:1]:
            check_leaf(f"model_output{leaf.suffix}", output, f"the doubled x{leaf.suffix}", doubled)
        halves.append(output.tensor_split(2))
    cond = structure.pack([pair[1 - uncond_index] for pair in halves])
    return cond, structure.pack([pair[uncond_index] for pair in halves])


def _solve_with_doubled_batch(solver: Solver, model: Model, uncond_index: int, batch_size: int) -> None:
    """The batch is doubled even where guidance is off, since the model's conditioning is."""
    for t in iterate_time_tensors(solver, (2 * batch_size,)):
        solver.advance(*_call_on_doubled_batch(solver, model, t, uncond_index))


def solve(solver: Solver, models: BoundModels, *, scalar_time: bool = False) -> None:
    """Leaves the final state in `solver.x`. The model's t has shape [B], or [] with `scalar_time`."""
    time_shape = () if scalar_time else (solver.leaves[0].shape[0],)
    if models.uncond_index is None:
        _solve_with_separate_calls(solver, models, time_shape)
    else:
        _solve_with_doubled_batch(solver, models.model, models.uncond_index, *time_shape)
