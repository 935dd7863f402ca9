"""The base class of solvers."""

import abc
from typing import Any

from torch import Tensor, nn


class Solver(abc.ABC, nn.Module):
    @abc.abstractmethod
    def sample(self, *args: Any, **options: Any) -> Tensor:
        """Each solver has its own parameters. mypy allows that only if these are annotated as `Any`."""
