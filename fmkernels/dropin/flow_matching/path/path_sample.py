"""The result of sampling a path."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class PathSample:
    """The point `x_t`, its velocity `dx_t`, and the inputs that they were computed from."""

    x_1: Tensor
    x_0: Tensor
    t: Tensor
    x_t: Tensor
    dx_t: Tensor


@dataclass
class DiscretePathSample:
    """The tokens `x_t`, and the inputs that they were drawn from."""

    x_1: Tensor
    x_0: Tensor
    t: Tensor
    x_t: Tensor
