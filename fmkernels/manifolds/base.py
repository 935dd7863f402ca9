"""The public methods of every manifold: validation and dtypes, around each subclass's geometry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.operands import align_left, to_compute_dtype
from fmkernels.ops.tracing import get_readable_values

TOLERANCE = 0.02
"""The largest deviation of a valid point from its manifold: about five times the rounding error of bf16."""


def check_tensor(name: str, value: Any) -> None:
    if isinstance(value, LazyNoise):
        raise TypeError(
            f"{name} must be a tensor, not Gaussian lazy noise; use manifold.sample_uniform(shape)"
        )
    validation.check_field(name, value)


class Manifold:
    """The base class of manifolds. A tensor of points has batch dimensions, followed by those of one point.

    Arithmetic is in fp32, or float64 if an input is. Points are returned in x's dtype, and tangent vectors in
    that of the arithmetic. A point that is off the manifold by more than 0.02 raises ValueError on the CPU.
    Where that check would synchronize, on a GPU or under torch.compile, the point gives NaN.

    >>> isinstance(fm.manifolds.Sphere(), fm.manifolds.Manifold)
    True
    """

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Follows the geodesic from `x` with the initial velocity `u` for unit time: the exponential map.

        Args:
            x: Points.
            u: Tangent vectors at `x`, whose batch dimensions broadcast with x's. A normal part is ignored.

        Returns:
            The end points.
        """
        points, u = self._prepare_tangent_pair(x, u, "u")
        points = self._project(self.check_points("x", points))
        return self.round_points(self._exp(points, self._project_tangent(points, u)), x.dtype)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Computes the shortest tangent vector u with exp(x, u) = y: the logarithmic map.

        Args:
            x: Points.
            y: Points, which broadcast with `x`.

        Returns:
            Tangent vectors at `x`. At an antipode, where several are shortest, it is always the same one.
        """
        check_tensor("x", x)
        check_tensor("y", y)
        x, y = to_compute_dtype(x, y)
        x, y = self.check_points("x", x), self.check_points("y", y)
        batch_shape = self._broadcast_batches(x, "y", y, self.get_batch_shape("y", y.shape))
        point_shape = x.shape[len(self.get_batch_shape("x", x.shape)) :]
        if y.shape[y.ndim - len(point_shape) :] != point_shape:
            raise ValueError(f"y has shape {list(y.shape)}, but x has {list(x.shape)}")
        shape = (*batch_shape, *point_shape)
        return self._log(x.expand(shape), y.expand(shape))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the geodesic distance between `x` and `y`, which broadcast: one value for each point."""
        u = self.log(x, y)
        return u.norm(dim=-1) if len(self.get_batch_shape("x", x.shape)) < x.ndim else u.abs()

    def project(self, x: Tensor) -> Tensor:
        """Returns the nearest point of the manifold to each point `x` of the ambient space."""
        check_tensor("x", x)
        self.get_batch_shape("x", x.shape)
        return self.round_points(self._project(*to_compute_dtype(x)), x.dtype)

    def project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        """Returns the part of each vector `u` that is tangent to the manifold at `x`."""
        x, u = self._prepare_tangent_pair(x, u, "u")
        return self._project_tangent(self.check_points("x", x), u)

    def sample_uniform(
        self,
        shape: Sequence[int],
        *,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Draws points from the uniform distribution, the usual source of a flow on a compact manifold.

        Args:
            shape: The result's shape, including the dimensions of a point, such as `data.shape`.
            generator: The source of randomness. The default is torch's.
            device: The result's device.
            dtype: The result's dtype.

        Raises:
            ValueError: If `shape` does not end in the shape of a point, or the manifold is not compact.
        """
        if not isinstance(shape, (tuple, list)):
            raise TypeError(f"shape must be a tuple of integers; got {validation.describe_type(shape)}")
        validation.check_generator(generator)
        validation.check_dtype(dtype)
        self.get_batch_shape("the result", shape)
        options = {
            "generator": generator,
            "device": device,
            "dtype": torch.promote_types(dtype, torch.float32),
        }
        return self.round_points(self._sample_uniform(tuple(shape), options), dtype)

    # The interface of GeodesicPath and of the sampler.

    def get_batch_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape` without the dimensions of one point. Raises ValueError if it does not end in those."""
        return tuple(shape)

    def get_tangent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the tangent vectors at points of `shape`, and so of a model's output."""
        return tuple(shape)

    def check_points(self, name: str, x: Tensor) -> Tensor:
        """Raises for an invalid point, or returns `x` with NaN in its place. `x` has the compute dtype."""
        self.get_batch_shape(name, x.shape)
        deviation = self._compute_deviation(x.detach())
        if deviation is None:
            return x
        is_invalid = deviation > TOLERANCE  # A NaN point propagates, as in every other op.
        values = get_readable_values(is_invalid)
        if values is None:
            return x * align_left(torch.where(is_invalid, torch.nan, 1.0), x)
        if values.any():
            raise ValueError(
                f"{name} must lie on {self!r}, but {int(values.sum())} of its points are off it by more than "
                f"{TOLERANCE}; use manifold.project({name})"
            )
        return x

    def validate_points(self, name: str, x: Tensor) -> Tensor:
        """`x`, checked as by `check_points`, and then projected."""
        check_tensor(name, x)
        return self.round_points(self._project(self.check_points(name, *to_compute_dtype(x))), x.dtype)

    def is_valid(self, x: Tensor) -> Tensor:
        """Whether each point is finite and on the manifold. The result has the batch's shape."""
        deviation = self._compute_deviation(*to_compute_dtype(x.detach()))
        return x.isfinite() if deviation is None else deviation <= TOLERANCE

    def round_points(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def compute_geodesic(
        self, x: Tensor, y: Tensor, fraction: Any, speed: Any, needs_point: bool, needs_velocity: bool
    ) -> tuple[Any, Any]:
        """exp(x, fraction log(x, y)) and `speed` times its derivative in `fraction`. An omitted one is None.

        `x` and `y` are checked points. `fraction` and `speed` are floats, or tensors with the batch's rank.
        This default holds where a geodesic's velocity has constant coordinates, as on a flat manifold.
        """
        u = self._log(x, y)
        fraction, speed = [align_left(v, u) if isinstance(v, Tensor) else v for v in (fraction, speed)]
        return self._exp(x, fraction * u) if needs_point else None, speed * u if needs_velocity else None

    def to_ambient(self, x: Tensor, output: Tensor) -> Tensor:
        """dx/dt in the ambient space, with x's shape, for a model's `output` at the points `x`."""
        return self._to_ambient(*self._prepare_tangent_pair(x, output, "model_output"))

    def retract(self, x: Tensor, stepped: Tensor) -> Tensor:
        """exp(x, u), where `stepped` is the result x + u of an Euler step in the ambient space."""
        return self.project(stepped)

    def make_point(self, like: Tensor) -> Tensor:
        """Some valid point, which broadcasts with `like`. It replaces masked points."""
        return like.new_zeros(())

    # The geometry. Arguments have the compute dtype, and equal batch shapes.

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        raise NotImplementedError

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _project(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def _to_ambient(self, x: Tensor, u: Tensor) -> Tensor:
        return self._project_tangent(x, u)

    def _sample_uniform(self, shape: tuple[int, ...], options: dict[str, Any]) -> Tensor:
        raise ValueError(f"{self!r} has no uniform distribution; draw its noise with torch.randn")

    def _compute_deviation(self, x: Tensor) -> Tensor | None:
        """Each point's distance from the manifold, or None if every point is valid."""
        return None

    def _broadcast_batches(self, x: Tensor, name: str, other: Tensor, other_batch_shape: Any) -> Any:
        if other.device != x.device:
            raise ValueError(f"{name} is on device {other.device}, but x is on {x.device}")
        batch_shape = self.get_batch_shape("x", x.shape)
        if batch_shape == tuple(other_batch_shape):
            return batch_shape
        try:
            return torch.broadcast_shapes(batch_shape, other_batch_shape)
        except RuntimeError:
            raise ValueError(f"{name} has shape {list(other.shape)}, but x has {list(x.shape)}") from None

    def _prepare_tangent_pair(self, x: Any, u: Any, name: str) -> tuple[Tensor, Tensor]:
        """Points and tangent vectors in the compute dtype, expanded to one batch shape."""
        check_tensor("x", x)
        check_tensor(name, u)
        batch_ndim, tangent_shape = len(self.get_batch_shape("x", x.shape)), self.get_tangent_shape(x.shape)
        vector_shape = tangent_shape[batch_ndim:]
        u_batch_ndim = max(u.ndim - len(vector_shape), 0)
        if tuple(u.shape[u_batch_ndim:]) != vector_shape:
            raise ValueError(
                f"{name} has shape {list(u.shape)}, but tangent vectors at x have {list(tangent_shape)}"
            )
        batch_shape = self._broadcast_batches(x, name, u, u.shape[:u_batch_ndim])
        x, u = to_compute_dtype(x, u)
        return x.expand((*batch_shape, *x.shape[batch_ndim:])), u.expand((*batch_shape, *vector_shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
