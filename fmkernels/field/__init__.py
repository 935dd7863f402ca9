"""The exact velocity field and density of a path from a standard normal to a finite data set."""

from fmkernels.field import format_v1  # noqa: F401
from fmkernels.field.conditional import conditional_velocity
from fmkernels.field.marginal import marginal_log_prob, marginal_velocity

__all__ = ["conditional_velocity", "marginal_log_prob", "marginal_velocity"]
