"""The sampling loop. Every sampler calls `run_loop` with a `ModelCall` and a `StepRule`."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels.model import ModelCall, State, Structure
from fmkernels.ops import validation
from fmkernels.ops.progress import open_progress_bar
from fmkernels.sampling.guidance import Guidance

type Callback = Callable[[int, float, State], object]
"""Called as `callback(index, t, x)` after each step. It may edit x in place."""

type GridStep = Callable[[int, Tensor, Tensor, Tensor | None, Tensor | float | None], Tensor]
"""Computes the next x from the step index, x, both model outputs and the guidance scale."""


class StepRule:
    """A state and the rule that advances it. Until `done`, `advance` consumes one model evaluation.

    Attributes:
        times: The grid. The rule calls `finish_step` at each of its times but the first.
        call_times: The time arguments of the next model call.
        guided: Whether `advance` requires the unconditional output.
        done: Whether the state has reached the last time.
        observers: Functions that receive the state after each step, and must not edit it.
    """

    call_times: tuple[float, ...]

    def __init__(self, structure: Structure, times: Sequence[float]) -> None:
        self.structure, self.times = structure, list(times)
        self.guided = self.done = False
        self.observers: list[Callable[[State], object]] = []
        self.callback: Callback | None = None
        self.step_count = 0

    def get_leaves(self) -> list[Tensor]:
        """Returns the tensors of the model's next input, or those of the result once `done`."""
        raise NotImplementedError

    def get_planned_times(self) -> Sequence[tuple[float, ...]]:
        """Returns `call_times` for the whole solve, or an empty sequence if they are not known in advance."""
        raise NotImplementedError

    def advance(self, outputs: Sequence[Tensor], unconds: Sequence[Tensor] | None) -> None:
        """Consumes the leaves of the conditional output, and while `guided` the unconditional ones."""
        raise NotImplementedError

    def load_edits(self, name: str, x: State) -> None:
        """Continues from `x`, a container in which the caller may have replaced tensors."""

    def pack_state(self) -> State:
        return self.structure.pack(self.get_leaves())

    def finish_step(self) -> None:
        """Runs the callback and the observers at the next time of the grid."""
        self.step_count += 1
        if self.callback is not None:
            x = self.pack_state()
            self.callback(self.step_count - 1, self.times[self.step_count], x)
            self.load_edits("the callback's x", x)
        for observer in self.observers:
            observer(self.pack_state())


class GridRule(StepRule):
    """Calls the model at the start of each interval of `times`, and then `take_step`.

    `take_step` must not write x. Its unconditional output and its scale are None in an unguided step.
    """

    def __init__(
        self, x: Tensor, times: Sequence[float], take_step: GridStep, guidance: Guidance | None = None
    ) -> None:
        super().__init__(Structure(x), times)
        self._x, self._take_step, self._guidance = x, take_step, guidance
        self._load_next_step()

    def _load_next_step(self) -> None:
        t = self.times[self.step_count]
        self.call_times, self.done = (t,), self.step_count == len(self.times) - 1
        self._scale = None if self.done or self._guidance is None else self._guidance.get_scale(t)
        self.guided = self._scale is not None

    def get_leaves(self) -> list[Tensor]:
        return [self._x]

    def get_planned_times(self) -> Sequence[tuple[float, ...]]:
        return [(t,) for t in self.times[:-1]]

    def advance(self, outputs: Sequence[Tensor], unconds: Sequence[Tensor] | None) -> None:
        uncond = None if unconds is None else unconds[0]
        self._x = self._take_step(self.step_count, self._x, outputs[0], uncond, self._scale)
        self.finish_step()
        self._load_next_step()


def run_loop(
    call: ModelCall,
    rule: StepRule,
    *,
    trajectory: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> State:
    """Advances `rule` to its end, and returns the final state. `sample` documents the options."""
    if callback is not None:
        validation.check_callable("callback", callback)
    rule.callback, structure = callback, rule.structure
    states = [rule.get_leaves()] if trajectory else []
    if trajectory:
        rule.observers.append(lambda x: states.append([*structure.flatten("x", x)]))
    with contextlib.ExitStack() as stack:
        if progress:
            progress_bar = stack.enter_context(open_progress_bar(len(rule.times) - 1))
            rule.observers.append(lambda x: progress_bar.update())
        call.plan_times(rule.get_planned_times())
        while not rule.done:
            outputs, unconds = call.evaluate(rule.get_leaves(), rule.call_times, rule.guided)
            rule.advance(outputs, unconds)
            del outputs, unconds  # This frees them before the next model call.
    leaves = [torch.stack(column) for column in zip(*states)] if trajectory else rule.get_leaves()
    if not torch.is_grad_enabled():
        # dopri5 calls the model on the final state, and a model may set requires_grad on its input.
        leaves = [leaf.detach() if leaf.requires_grad else leaf for leaf in leaves]
    return structure.pack(leaves)
