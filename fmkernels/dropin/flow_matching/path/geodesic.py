"""Geodesic paths on a manifold."""

from torch import Tensor

from fmkernels.dropin.flow_matching.path.path import ProbPath
from fmkernels.dropin.flow_matching.path.path_sample import PathSample
from fmkernels.dropin.flow_matching.path.scheduler.scheduler import SchedulerFunction, get_path
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import Manifold, check_manifold, get_geometry
from fmkernels.dropin.promotion import broadcast_pair, promote_dtype
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import validation
from fmkernels.ops.operands import align_left
from fmkernels.paths.custom import evaluate_with_derivative
from fmkernels.training.interpolation import sample_path


class GeodesicProbPath(ProbPath):
    """x_t = expmap(x_0, alpha_t logmap(x_0, x_1)). A custom manifold gets its velocity from autodiff.

    >>> from fmkernels.dropin.flow_matching.path import GeodesicProbPath, scheduler
    >>> from fmkernels.dropin.flow_matching.utils.manifolds import Sphere
    >>> path = GeodesicProbPath(scheduler.CondOTScheduler(), Sphere())
    >>> path.sample(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]), torch.tensor([1 / 3])).x_t
    tensor([[0.8660, 0.5000]])
    """

    def __init__(self, scheduler: SchedulerFunction, manifold: Manifold) -> None:
        validation.check_callable("scheduler", scheduler)
        check_manifold(manifold)
        self.scheduler, self.manifold = scheduler, manifold

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> PathSample:
        """Computes x_t and its velocity, for points [B, ..., D] and `t` [B]. Returns `t` as [B, ..., 1]."""
        noise, data = broadcast_pair(x_0, x_1, ("x_0", "x_1"))
        self.assert_sample_shape(x_0, x_1, t)
        point_times = align_left(t, data).expand(*data.shape[:-1], -1).clone()
        if (geometry := get_geometry(self.manifold)) is not None:
            dtype, path = promote_dtype(x_0, x_1, t), GeodesicPath(geometry, path=get_path(self.scheduler))
            x_t, dx_t = sample_path(noise, data, t, path=path, dtype=dtype)
            return PathSample(x_1, x_0, point_times, x_t, dx_t.to(dtype))
        velocity = self.manifold.logmap(noise, data)
        x_t, dx_t = evaluate_with_derivative(
            lambda t: self.manifold.expmap(noise, self.scheduler(t).alpha_t * velocity), point_times
        )
        return PathSample(x_1, x_0, point_times, x_t, dx_t)
