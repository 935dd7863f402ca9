"""The base class of probability paths."""

import abc

from torch import Tensor

from fmkernels.dropin.flow_matching.path.path_sample import PathSample
from fmkernels.ops import validation


class ProbPath(abc.ABC):
    """A path from the noise x_0 at t=0 to the data x_1 at t=1."""

    @abc.abstractmethod
    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> PathSample: ...

    def assert_sample_shape(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> None:
        if not isinstance(t, Tensor):
            raise TypeError(f"t must be a tensor; got {validation.describe_type(t)}")
        if t.ndim != 1 or not t.shape == x_0.shape[:1] == x_1.shape[:1]:
            raise ValueError(
                f"t must hold one time for each sample of x_0 {list(x_0.shape)} and x_1 {list(x_1.shape)}; "
                f"got {list(t.shape)}"
            )
