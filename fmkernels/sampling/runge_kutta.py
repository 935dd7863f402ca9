"""Explicit Runge-Kutta methods: Butcher tableaux, and their stages on a grid."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import overload

from fmkernels.sampling.grids import specialize_number
from fmkernels.sampling.stage import Stage, Terms


def _to_fraction(value: float | Fraction) -> Fraction:
    """Returns the simplest fraction that rounds to `value`, so that 3 (1/3) - 1 cancels exactly."""
    simplified = Fraction(value).limit_denominator(10**6)
    return simplified if float(simplified) == value else Fraction(value)


def _eliminate_slopes(rows: list[list[Fraction]]) -> list[dict[int, Fraction]]:
    """Returns for each row the weights of p_i - x, by i, that replace every slope but the row's last."""
    slopes: list[dict[int, Fraction]] = []  # h k_j, in terms of p_i - x.
    differences = []
    for index, row in enumerate(rows):
        weights = {
            i: sum((weight * slope.get(i, 0) for weight, slope in zip(row, slopes)), Fraction())
            for i in range(1, index + 1)
        }
        differences.append({i: weight for i, weight in weights.items() if weight})
        if index < len(rows) - 1:
            slopes.append({i: -weight / row[-1] for i, weight in weights.items()} | {index + 1: 1 / row[-1]})
    return differences


def _make_rows(target: str, differences: dict[str, Fraction], slope_weight: float) -> dict[str, Terms]:
    """Returns the rows of target = x + differences + slope, in a form that keeps a constant state exact."""
    terms = {
        name: weight for name, weight in {"x": 1 - sum(differences.values()), **differences}.items() if weight
    }
    if len(terms) <= 2 and all(abs(weight) in (Fraction(1, 2), 1, 2) for weight in terms.values()):
        return {target: {**terms, "slope": slope_weight}}
    rows: dict[str, Terms] = {f"_{name}": {name: 1, "x": -1} for name in differences}
    rows["_step"] = {**{f"_{name}": weight for name, weight in differences.items()}, "slope": slope_weight}
    return {**rows, target: {"x": 1, "_step": 1}}


class ButcherTableau(Sequence[Stage]):
    """An explicit Runge-Kutta method. As a sequence, it holds the stages of a step of length 1.

    The stages are in Shu-Osher form: earlier slopes enter through the points that they produced, so no slope
    is stored, and a register is reused once no later stage reads it.

    Args:
        a: The rows of the Runge-Kutta matrix below the first. Row i has i entries, and the last is not zero.
        b: The weights of the slopes in the step. The nodes c are the row sums of `a`.

    Raises:
        ValueError: If the rows have other lengths, or a row of `a` ends in zero.

    >>> from fmkernels.sampling.runge_kutta import ButcherTableau
    >>> [stage.t for stage in ButcherTableau(a=[[0.5]], b=[0, 1])]
    [0.0, 0.5]
    """

    def __init__(self, a: Sequence[Sequence[float]], b: Sequence[float]) -> None:
        rows = [[_to_fraction(weight) for weight in row] for row in (*a, b)]
        if any(len(row) != index + 1 for index, row in enumerate(rows)) or not all(row[-1] for row in a):
            raise ValueError(
                "row i of a must have i entries and end in a nonzero one, and b one entry more; "
                f"got a={a}, b={b}"
            )
        self.a, self.b = a, b
        self.c = [0.0, *(float(sum(row)) for row in rows[:-1])]
        differences = _eliminate_slopes(rows)
        names = ["x"]  # The register of each point.
        self._stages = []
        for index, (row, weights) in enumerate(zip(rows, differences)):
            live_points = {i for later in differences[index + 1 :] for i in later}
            live_names = {names[i] for i in live_points if i <= index}
            if index == len(a):
                target = "x"
            elif index + 1 in live_points:
                target = next(name for i in itertools.count(1) if (name := f"p{i}") not in live_names)
            else:
                target = "point"
            named_weights = {names[i]: weight for i, weight in weights.items()}
            self._stages.append(
                Stage.of(self.c[index], names[-1], _make_rows(target, named_weights, float(row[-1])))
            )
            names.append(target)

    def __len__(self) -> int:
        return len(self._stages)

    @overload
    def __getitem__(self, index: int) -> Stage: ...
    @overload
    def __getitem__(self, index: slice) -> list[Stage]: ...
    def __getitem__(self, index: int | slice) -> Stage | list[Stage]:
        return self._stages[index]


TABLEAUX: dict[str, Sequence[Stage]] = {
    "euler": ButcherTableau(a=[], b=[1]),
    "midpoint": ButcherTableau(a=[[1 / 2]], b=[0, 1]),
    "heun": ButcherTableau(a=[[1]], b=[1 / 2, 1 / 2]),
    "heun3": ButcherTableau(a=[[1 / 3], [0, 2 / 3]], b=[1 / 4, 0, 3 / 4]),
    "rk4": ButcherTableau(a=[[1 / 3], [-1 / 3, 1], [1, -1, 1]], b=[1 / 8, 3 / 8, 3 / 8, 1 / 8]),
}
"""The fixed-step Runge-Kutta methods by name: a `ButcherTableau`, or the stages of a step of length 1."""


def generate_runge_kutta_stages(method: str, times: Sequence[float]) -> Iterator[Stage]:
    unit_stages = TABLEAUX[method][:]
    for start, end in itertools.pairwise(times):
        step_size = end - start
        for stage in unit_stages:
            node = specialize_number(stage.t)
            weights = {name: step_size * specialize_number(weight) for name, weight in stage.weights.items()}
            yield Stage(end if node == 1 else start + node * step_size, stage.input_name, stage.rows, weights)
