"""The grid of steps that torchdiffeq uses, and the outputs at the times between its steps."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels.ops import validation

ZERO_TO_ONE, ONE_TO_ZERO = torch.tensor([0.0, 1.0], device="cpu"), torch.tensor([1.0, 0.0], device="cpu")


def compute_step_times(output_times: list[float], step_size: Tensor | float | None) -> list[float]:
    """Returns steps of `step_size` that ignore the interior output times. The last step may be shorter."""
    if step_size is None:
        return output_times
    size = step_size.item() if isinstance(step_size, Tensor) else step_size
    size = validation.validate_number("step_size", size, 0, strict=True)
    start, span = output_times[0], output_times[-1] - output_times[0]
    step_count = math.ceil(abs(span) / size * (1 - 1e-6))  # A rounding error must not add a step.
    return [*(start + index * math.copysign(size, span) for index in range(step_count)), output_times[-1]]


class OutputInterpolator:
    """Receives the states at `step_times`, and collects their interpolations at `output_times`."""

    def __init__(
        self,
        initial_state: Tensor,
        step_times: Sequence[float],
        output_times: Sequence[float],
        interpolate: Callable[[Tensor, Tensor, float], Tensor] = torch.lerp,
    ) -> None:
        self.outputs, self._previous, self._interpolate = [initial_state], initial_state, interpolate
        self._steps, self._output_times = itertools.pairwise(step_times), output_times

    def add_state(self, state: Tensor) -> None:
        start, end = next(self._steps)
        for t in self._output_times[len(self.outputs) :]:
            fraction = (t - start) / (end - start)
            if fraction > 1:
                break
            self.outputs.append(
                state if fraction == 1 else self._interpolate(self._previous, state, fraction)
            )
        self._previous = state
