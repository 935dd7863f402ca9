"""A change of the time variable that removes a singular velocity at an endpoint of a path.

If the path's speed grows as t^(n - 1) toward t=0, with n < 1, no uniform grid in t resolves it. In the
variable u = t^n the speed is bounded, so a solver integrates dx/du = v dt/du on a uniform grid in u.
"""

from typing import NamedTuple


class TimeWarp(NamedTuple):
    """t = 1 - (1 - u^p)^q. The exponent p removes a singularity at t=0, and q one at t=1."""

    p: float
    q: float

    def to_time(self, u: float) -> float:
        return u**self.p if self.q == 1 else 1 - (1 - u**self.p) ** self.q

    def to_uniform(self, t: float) -> float:
        return (t if self.q == 1 else 1 - (1 - t) ** (1 / self.q)) ** (1 / self.p)

    def compute_derivative(self, t: float) -> float:
        """Returns dt/du at the time t."""
        return self.p * self.to_uniform(t) ** (self.p - 1) * self.q * (1 - t) ** (1 - 1 / self.q)
