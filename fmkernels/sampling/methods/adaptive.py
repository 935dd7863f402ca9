"""Dormand-Prince 5(4), with Shampine's error estimate and dense output, and Hairer's initial step size."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from fmkernels.backends.sharding import to_full_tensor
from fmkernels.model.sharding import MaxReducer
from fmkernels.sampling.leaf import Leaf
from fmkernels.sampling.runge_kutta import ButcherTableau
from fmkernels.sampling.spec import SolveSpec
from fmkernels.sampling.stage import Stage

MAX_STEPS = 10_000
"""The limit on trial steps in one solve, so that a stiff or noisy model raises instead of hanging."""

_FIFTH_ORDER = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0]
_FOURTH_ORDER = [1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60]
_TABLEAU = ButcherTableau(
    a=[
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        _FIFTH_ORDER[:-1],
    ],
    b=_FIFTH_ORDER,
)
_ERROR_WEIGHTS = [fifth - fourth for fifth, fourth in zip(_FIFTH_ORDER, _FOURTH_ORDER)]
_MIDPOINT_WEIGHTS = [
    6025192743 / 60171106304,
    0,
    51252292925 / 130801643196,
    -2691868925 / 90256659456,
    187940372067 / 3189068634112,
    -1776094331 / 39487288512,
    11237099 / 470086768,
]

_FIRST_OPEN_STEP, _OPEN_STEP_RATIO = 1e-3, 16
"""The first trial size of the last step of an open grid, and the divisor of that size after a rejection."""

_SEGMENT_MARGIN = 1e-6
"""Guidance is evaluated at least this far inside a segment, so that it never sees the adjacent one."""


def _make_slope_terms(weights: Sequence[float], current_index: int = -1) -> dict[str, float]:
    """Returns the terms weights[i] k_i. The slope at `current_index` is not yet in a register."""
    return {"slope" if i == current_index else f"k{i}": weight for i, weight in enumerate(weights) if weight}


# The stages of a step of size 1. The first slope of a step is the last slope of the previous one.
_FIRST_SLOPE_STAGE = Stage.of(0, "x", {"k0": {"slope": 1}})
_INITIAL_NORMS_STAGE = Stage.of(0, "x", {"k0": {"slope": 1}, "#x": {"x": 1}, "#slope": {"slope": 1}})
_EULER_STAGE = Stage.of(0, "", {"point": {"x": 1, "k0": 1.0}})
_SLOPE_CHANGE_STAGE = Stage.of(1, "point", {"#change": {"slope": 1, "k0": -1}})
_LAST_EULER_STAGE = Stage.of(0, "", {"next": {"x": 1, "k0": 1.0}})
_LAST_MIDPOINT_STAGE = Stage.of(
    0.5, "point", {"next": {"x": 1, "slope": 1.0}, "#change": {"slope": 1.0, "k0": -1.0}}
)
_TRIAL_STAGES = [
    *(
        Stage.of(
            _TABLEAU.c[i],
            "point",
            {"next" if i == 5 else "point": {"x": 1, **_make_slope_terms(row, i)}, f"k{i}": {"slope": 1}},
        )
        for i, row in enumerate(_TABLEAU.a[1:], 1)
    ),
    Stage.of(1, "next", {"k6": {"slope": 1}, "#error": _make_slope_terms(_ERROR_WEIGHTS, 6)}),
]


def _compute_dense_weights(u: float) -> list[float]:
    """Evaluates the quartic that matches a step's endpoints, slopes and midpoint at the fraction u."""
    end, first_slope, last_slope = u * u * (3 - 2 * u), u * (1 - u) ** 2, -u * u * (1 - u)
    midpoint = 16 * (u * (1 - u)) ** 2
    weights = [
        (end - midpoint / 2) * full + midpoint * half for full, half in zip(_FIFTH_ORDER, _MIDPOINT_WEIGHTS)
    ]
    weights[0] += first_slope - midpoint / 8
    weights[-1] += last_slope + midpoint / 8
    return weights


def _count_unmasked_elements(leaf: Leaf) -> float:
    counts, batch_size = leaf.count_unmasked(), math.prod(leaf.shape[:1])
    return batch_size * (to_full_tensor(counts.mean()).item() if isinstance(counts, Tensor) else counts)


class DormandPrince:
    """Yields the stages that call the model, and runs the others itself. Each trial step synchronizes.

    The times of its methods are values of the grid's integration variable.

    Args:
        leaves: The state.
        spec: The validated options of the solve.
        report: Called when the leaves show the state at the next of `times`. Returns whether it changed them.
        share_norms: Maximizes error norms over the ranks that must take the same steps.
    """

    def __init__(
        self, leaves: Sequence[Leaf], spec: SolveSpec, report: Callable[[], bool], share_norms: MaxReducer
    ) -> None:
        flow, method, grid, _ = spec
        self._share_norms = share_norms
        self._leaves, self._flow, self._grid, self._report = leaves, flow, grid, report
        first, last = grid.times[0], grid.times[-1]
        for t in (first, last):
            flow.get_conversion_weights(grid.clamp_call_time(t), "velocity")  # It raises before any call.
        self._times = times = [grid.to_variable(t) for t in grid.times]
        self._last_call_time = grid.to_variable(grid.clamp_call_time(last))
        self._discontinuities: list[float] = []  # No step crosses these. They divide the solve into segments.
        for leaf in leaves:
            leaf.constants.update(rtol=method.rtol, atol=method.atol)
            if leaf.guidance is not None:
                jumps = leaf.guidance.options.find_discontinuities(first, last)
                self._discontinuities += [grid.to_variable(t) for t in jumps]
        self._direction = math.copysign(1, times[-1] - times[0])
        self._element_counts = [max(_count_unmasked_elements(leaf), 1) for leaf in leaves]
        self._report_index = 1
        self._segment = first, last

    def _enter_segment(self, t: float, horizon: float) -> float:
        """Returns the end of the segment that starts at t, which is `horizon` at the latest."""
        later = [bound for bound in self._discontinuities if (bound - t) * self._direction > 0]
        end = min([*later, horizon], key=lambda bound: bound * self._direction)
        self._segment = self._grid.to_time(min(t, end)), self._grid.to_time(max(t, end))
        return end

    def _scale_stage(self, unit_stage: Stage, t: float, t_next: float, h: float = 0.0) -> Stage:
        """Returns `unit_stage` at the time t, in a step of size h."""
        grid, t_guidance = self._grid, None
        t = grid.clamp_call_time(grid.to_time(t))
        if self._discontinuities:
            low, high = self._segment
            margin = min(_SEGMENT_MARGIN, (high - low) / 2)
            t_guidance = min(max(t, low + margin), high - margin)
        weights = {name: h * weight for name, weight in unit_stage.weights.items()}
        return Stage(t, unit_stage.input_name, unit_stage.rows, weights, grid.to_time(t_next), t_guidance)

    def _make_call_stage(self, unit_stage: Stage, t: float, t_next: float, h: float = 0.0) -> Stage:
        """`_scale_stage` for a stage that calls the model, whose output it converts to a slope."""
        stage = self._scale_stage(unit_stage, t, t_next, h)
        return self._grid.convert_to_slope(stage, self._flow, self._grid.to_time(t))

    def _raise_failure(self, t: float, cause: str) -> NoReturn:
        raise RuntimeError(f"dopri5 stopped at t={self._grid.to_time(t):.6g}{cause}")

    def _read_norms(self) -> list[float]:
        """Returns the root mean squares over the batch in units of the tolerance, maximized over leaves."""
        norms = [
            [math.sqrt(to_full_tensor(total).item() / count) for total in leaf.squared_norms]
            for leaf, count in zip(self._leaves, self._element_counts)
        ]
        # A maximum would drop NaN, so infinity stands for it.
        return self._share_norms([max(x) if math.isfinite(sum(x)) else math.inf for x in zip(*norms)])

    def _combine_slopes(self, unit_stage: Stage, t_next: float, h: float) -> None:
        """Runs a stage that reads no model output."""
        stage = self._scale_stage(unit_stage, t_next, t_next, h)
        for leaf in self._leaves:
            leaf.compute_point(stage, {})

    def _estimate_first_step(self, t: float, end: float) -> Generator[Stage, None, float]:
        yield self._make_call_stage(_INITIAL_NORMS_STAGE, t, t)
        x_norm, slope_norm = self._read_norms()
        if not math.isfinite(x_norm + slope_norm):
            self._raise_failure(t, ": the state or the model's output is not finite")
        probe = min(0.01 * x_norm / slope_norm if min(x_norm, slope_norm) >= 1e-5 else 1e-6, abs(end - t))
        t_probe = end if probe == abs(end - t) else t + self._direction * probe
        self._combine_slopes(_EULER_STAGE, t_probe, self._direction * probe)
        yield self._make_call_stage(_SLOPE_CHANGE_STAGE, t_probe, t_probe)
        rate = max(slope_norm, self._read_norms()[0] / probe)
        if not 1e-15 < rate < math.inf:
            return max(1e-6, 1e-3 * probe)
        return min(100 * probe, (0.01 / rate) ** 0.2)

    def _generate_trial_stages(self, t: float, end: float) -> Iterator[Stage]:
        h = end - t
        times = [end if node == 1 else t + node * h for node in _TABLEAU.c]
        self._combine_slopes(_EULER_STAGE, times[1], _TABLEAU.c[1] * h)
        for unit_stage, t_stage, t_next in zip(_TRIAL_STAGES, times[1:], [*times[2:], end]):
            yield self._make_call_stage(unit_stage, t_stage, t_next, h)

    def _try_open_step(self, t: float) -> Generator[Stage, None, bool]:
        """Steps to the last time without a model call there. Returns whether the error is acceptable.

        The step is the midpoint rule, and its error estimate is its difference from an Euler step. Beyond the
        range of model calls, it is that Euler step.
        """
        last = self._times[-1]
        h = last - t
        if abs(h) <= 2 * abs(last - self._last_call_time):
            self._combine_slopes(_LAST_EULER_STAGE, last, h)
            return True
        self._combine_slopes(_EULER_STAGE, t + h / 2, h / 2)
        yield self._make_call_stage(_LAST_MIDPOINT_STAGE, t + h / 2, last, h)
        return self._read_norms()[0] <= 1

    def _accept_step(self, t: float, end: float) -> tuple[float, bool]:
        """Reports the grid times within the step. Returns the new time, and whether k0 is valid there."""
        end_points = [leaf.model_input for leaf in self._leaves]
        for index in range(self._report_index, len(self._times) - 1):
            t_report = self._times[index]
            if (end - t_report) * self._direction < 0:
                break
            terms = _make_slope_terms(_compute_dense_weights((t_report - t) / (end - t)))
            self._combine_slopes(Stage.of(0, "", {"dense": {"x": 1, **terms}}), t_report, end - t)
            self._report_index += 1
            if self._report():  # The rest of the step is discarded.
                for leaf in self._leaves:
                    leaf.swap_registers("x", "dense")
                    leaf.input_name = "x"
                return t_report, False
        for leaf, end_point in zip(self._leaves, end_points):
            leaf.swap_registers("x", "next")
            leaf.swap_registers("k0", "k6")
            leaf.model_input, leaf.input_name = end_point, "x"
        return end, True

    def generate_stages(self) -> Iterator[Stage]:
        t, last = self._times[0], self._times[-1]
        min_step = 64 * torch.finfo(torch.float64).eps * max(abs(t), abs(last))
        # On an open grid, Dormand-Prince steps end at `horizon`, and `_try_open_step` covers the remainder.
        horizon = last
        if self._grid.is_open:
            horizon = min(
                last - self._direction * _FIRST_OPEN_STEP, self._times[-2], key=lambda x: abs(last - x)
            )
        segment_end = self._enter_segment(t, horizon)
        step = max((yield from self._estimate_first_step(t, segment_end)), min_step)
        for _ in range(MAX_STEPS):
            end = segment_end if step >= abs(segment_end - t) else t + self._direction * step
            yield from self._generate_trial_stages(t, end)
            (error,) = self._read_norms()
            growth = min(10, 0.9 * max(error, 1e-10) ** -0.2) if math.isfinite(error) else 0
            next_step = abs(end - t) * max(growth, 1 if error < 1 else 0.2)
            if error <= 1:
                # The end of a segment may have shortened this step, but it does not limit the next one.
                next_step = max(next_step, step) if end == segment_end else next_step
                t, has_slope = self._accept_step(t, end)
                if t == segment_end and t != horizon:
                    segment_end, has_slope = self._enter_segment(t, horizon), False
                if not has_slope:
                    yield self._make_call_stage(_FIRST_SLOPE_STAGE, t, t)
                if t == horizon and t != last:
                    self._enter_segment(t, last)
                    if (yield from self._try_open_step(t)):
                        t = self._accept_step(t, last)[0]
                    remainder = max(abs(last - t) / _OPEN_STEP_RATIO, abs(last - self._last_call_time))
                    horizon = last - self._direction * remainder
                    segment_end = self._enter_segment(t, horizon)
                if t == last:
                    self._report()
                    return
            elif next_step < min_step:
                cause = "the step size underflowed" if math.isfinite(error) else "the state is not finite"
                self._raise_failure(t, f": {cause}")
            step = next_step
        self._raise_failure(t, f" after {MAX_STEPS} steps; increase rtol and atol, or use fixed steps")
