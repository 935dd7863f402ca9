"""The properties of a path that select a program, as opposed to the values that are its operands."""

from typing import Literal, NamedTuple

from torch import Tensor

from fmkernels.ops.results import Operand


class PathSpec(NamedTuple):
    """How a program obtains x_t and its velocity.

    | `kind` | x_t and the velocity |
    |---|---|
    | "linear" | are computed from t in the kernel |
    | "coefficients" | use the operands "alpha", "beta", "d_alpha" and "d_beta" |
    | "precomputed" | are the operands "x_t" and "velocity" |
    | "endpoints" | are unavailable: the program reads only noise and data |
    """

    kind: Literal["linear", "coefficients", "precomputed", "endpoints"]
    is_reversed: bool = False  # Only "linear" reads it. Other kinds have the direction in their operands.
    has_sigma_min: bool = False  # Only "linear" reads it.
    has_z: bool = False  # x_t has the term gamma z.
    has_z_velocity: bool = False  # The velocity has the term d_gamma z.
    is_loss_only: bool = False  # The operands are masked, so x_t and the target need their own pass.


type LoweredPath = tuple[PathSpec, dict[str, Operand]]
"""A spec, and the operands of the programs built from it. The first operand is a field."""

type LoweredSchedule = tuple[PathSpec, dict[str, Tensor | float]]
"""A spec, and the coefficients from which a program obtains the schedule."""
