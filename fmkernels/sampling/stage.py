"""A stage: one model call, and the linear combinations that a solver computes from its output.

A row (target, terms) defines its target as a weighted sum of sources. Targets and sources are names of
registers, which hold tensors of x's shape between stages. Rows read the registers' values from before the
stage. These names are reserved:

| Name | Meaning |
|---|---|
| output | the model's output, after guidance |
| slope | `output` converted to the prediction type that the solver integrates |
| x | the state |
| next, p1, p2, ... | an intermediate point: the model's input within a step, kept for later stages |
| point | an intermediate point that no later stage reads |
| dense | the dense output: a state interpolated within an adaptive step |
| _name | a temporary, which later rows of the same stage read |
| #name | a value of which only the squared norm is returned, in units of the tolerance |
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

type Weight = float | Tensor
"""A number, or a tensor that is aligned from the left."""

type Terms = Mapping[str, Weight | Fraction]
"""The weight of each source in a row."""

type Rows = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]
"""Targets, each with its (source, weight) terms. A weight is a coefficient's name or a float literal.

A literal is a string because torch.compile with dynamic=True would make a float symbolic.
"""


def is_point(name: str) -> bool:
    """Whether the register `name` holds a position on the trajectory, as opposed to a slope or a sum."""
    return name in ("x", "next", "point", "dense") or (name[0] == "p" and name[1:].isdigit())


class Stage(NamedTuple):
    t: float  # The time of the model call.
    input_name: str  # The register that the model is called on.
    rows: Rows
    weights: dict[str, Weight]  # The keys are the names of coefficients in `rows`.
    t_next: float = math.nan  # The time of the point that the rows compute.
    t_guidance: float | None = None  # The time at which guidance is evaluated, if it is not `t`.

    @staticmethod
    def of(t: float, input_name: str, rows: Mapping[str, Terms]) -> "Stage":
        """Builds a stage from {target: {source: weight}}.

        An int or Fraction weight is a constant of the kernel. Any other is passed at run time.
        """
        weights: dict[str, Weight] = {}
        named_rows = []
        for target, terms in rows.items():
            named_terms: list[tuple[str, str]] = []
            for source, weight in terms.items():
                if type(weight) is int or isinstance(weight, Fraction):
                    named_terms.append((source, str(float(weight))))
                else:
                    weights[name := f"w{len(weights)}"] = weight
                    named_terms.append((source, name))
            named_rows.append((target, tuple(named_terms)))
        return Stage(t, input_name, tuple(named_rows), weights)

    def with_times(self, t: float, t_next: float, t_guidance: float | None = None) -> "Stage":
        return Stage(t, self.input_name, self.rows, self.weights, t_next, t_guidance)

    def with_conversion(self, weights: tuple[Weight, Weight] | None) -> "Stage":
        """Returns this stage with slope = weights[0] output + weights[1] input. None changes nothing."""
        if weights is None:
            return self
        rows = (("slope", (("output", "output_weight"), (self.input_name, "input_weight"))), *self.rows)
        all_weights = {**self.weights, "output_weight": weights[0], "input_weight": weights[1]}
        return Stage(self.t, self.input_name, rows, all_weights, self.t_next, self.t_guidance)
