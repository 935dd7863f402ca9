"""The public methods of every manifold: validation and broadcasting, around the programs of its geometry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.manifolds import launch, programs, step_programs
from fmkernels.manifolds.builder import POINT_MASK, GeometrySpec, PointProgram
from fmkernels.manifolds.geometry import (
    MAX_COMPONENT_COUNT,
    MAX_FLOAT64_COMPONENT_COUNT,
    ROWS,
    TOLERANCE,
    Geometry,
)
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operands
from fmkernels.ops.tracing import get_readable_values


def check_tensor(name: str, value: object) -> None:
    if isinstance(value, LazyNoise):
        raise TypeError(
            f"{name} must be a tensor, not Gaussian lazy noise; use manifold.sample_uniform(shape)"
        )
    if not (
        isinstance(value, Tensor) and value.dtype in validation.FLOAT_DTYPES
    ):  # A plan checks the layout.
        validation.check_field(name, value)


def get_vector_size(length: int) -> int:
    """Returns the `size` of a geometry. Comparing, unlike `min`, makes a symbolic `length` a constant."""
    for size in range(1, MAX_COMPONENT_COUNT + 1):
        if length == size:
            return size
    return ROWS


def _make_spec(
    geometry_type: type[Geometry], size: int, dtype: torch.dtype, counts_invalid: bool
) -> GeometrySpec:
    uses_rows = dtype is torch.float64 and size > MAX_FLOAT64_COMPONENT_COUNT
    return GeometrySpec(geometry_type, ROWS if uses_rows else size, dtype, counts_invalid)


class Manifold:
    """The base class of manifolds. A tensor of points has batch dimensions, followed by those of one point.

    Arithmetic is in fp32, or float64 if an input is. Points are returned in x's dtype, and tangent vectors in
    that of the arithmetic. A point that is off the manifold by more than 0.02, or is not inside the Poincaré
    ball, raises ValueError on the CPU. Where that check would synchronize, on a GPU or under torch.compile,
    the point gives NaN.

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
        spec, operands = self._broadcast(x, "u", u)
        return self.run_program(spec, programs.build_exp_program(spec, x.dtype), operands)[0]

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Computes the shortest tangent vector u with exp(x, u) = y: the logarithmic map.

        Args:
            x: Points.
            y: Points, which broadcast with `x`.

        Returns:
            Tangent vectors at `x`. At an antipode, where several are shortest, it is always the same one.
        """
        spec, operands = self._broadcast(x, "y", y)
        return self.run_program(spec, programs.build_log_program(spec), operands)[0]

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Computes the length of the shortest geodesic from `x` to `y`. Its gradient at x = y is 0.

        Args:
            x: Points.
            y: Points, which broadcast with `x`.

        Returns:
            One value for each point. On `FlatTorus` and `Euclidean`, each element is a point.

        >>> fm.manifolds.Sphere().distance(torch.tensor([1.0, 0.0]), torch.eye(2))
        tensor([0.0000, 1.5708])
        """
        spec, operands = self._broadcast(x, "y", y)
        return self.run_program(spec, programs.build_distance_program(spec), operands)[0]

    def project(self, x: Tensor) -> Tensor:
        """Returns the nearest point of the manifold to each point `x` of the ambient space."""
        spec = self.get_spec("x", x)
        return self._make_points(spec, programs.build_projection_program(spec, "x", False, x.dtype), {"x": x})

    def project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        """Returns the part of each vector `u` that is tangent to the manifold at `x`."""
        spec, operands = self._broadcast(x, "u", u)
        return self.run_program(spec, programs.build_tangent_projection_program(spec), operands)[0]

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
        geometry_type, size, _ = self._select_geometry("the result", shape)
        like = torch.empty((), dtype=torch.promote_types(dtype, torch.float32), device=device)
        spec = _make_spec(geometry_type, size, like.dtype, False)
        random = self._draw_random(shape, like, generator)
        return self._make_points(spec, programs.build_uniform_program(spec, dtype), {"random": random})

    # The following methods serve GeodesicPath and the sampler.

    def get_batch_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns `shape` without the dimensions of a point. Raises ValueError if it lacks those."""
        return tuple(shape[: len(shape) - self._select_geometry(name, shape)[2]])

    def get_tangent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the tangent vectors at points of `shape`."""
        return tuple(shape)

    def get_spec(self, name: str, x: Tensor, *others: Tensor) -> GeometrySpec:
        """Returns the spec of a program whose fields are the points `x` and the tensors `others`."""
        check_tensor(name, x)
        geometry_type, size, _ = self._select_geometry(name, x.shape)
        dtype = torch.float32
        for tensor in (x, *others):
            dtype = torch.float64 if tensor.dtype is torch.float64 else dtype
        # On CPU tensors, Triton runs the same program as on a GPU, and the host checks the points separately.
        counts_invalid = (
            geometry_type.has_constraint
            and backends.forced_backend.name != "triton"
            and get_readable_values(x) is not None
        )
        return _make_spec(geometry_type, size, dtype, counts_invalid)

    def run_program(self, spec: GeometrySpec, program: PointProgram, operands: Operands) -> Sequence[Tensor]:
        """Returns the results of `program`. Raises ValueError for an invalid point that the host can read."""
        operands = {**operands, **self._get_parameters(spec.dtype)}
        results = launch.run_passes(spec, program, operands)
        if program.checked_names and (
            invalid := launch.find_invalid_points(spec, program, operands, results)
        ):
            name, count = invalid
            raise ValueError(
                f"{name} must lie on {self!r}, but {count} of its points {self._describe_invalid_points()}; "
                f"use manifold.project({name})"
            )
        return results[: program.result_count]

    def validate_points(self, name: str, x: Tensor) -> Tensor:
        """Checks the points `x`, and returns their projections."""
        spec = self.get_spec(name, x)
        return self.run_program(
            spec, programs.build_projection_program(spec, name, True, x.dtype), {name: x}
        )[0]

    def is_valid(self, x: Tensor) -> Tensor:
        """Returns whether each point of `x` is finite and on the manifold."""
        spec = self.get_spec("x", x)
        return self.run_program(spec, programs.build_validity_program(spec), {"x": x})[0].bool()

    def replace_padding(self, name: str, x: Tensor, mask: Tensor | bool) -> Tensor:
        """Replaces each invalid point by a valid one where `mask`, which aligns with the batch, is false."""
        spec = self.get_spec(name, x)
        return self._make_points(
            spec, programs.build_padding_program(spec, name, x.dtype), {name: x, POINT_MASK: mask}
        )

    def make_point(self, like: Tensor) -> Tensor:
        """Returns one valid point, which broadcasts with the points `like`."""
        point_shape = like.shape[len(self.get_batch_shape("x", like.shape)) :]
        return self.replace_padding("x", like.new_full(point_shape, torch.nan), False)

    def round_points(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Converts `x` to `dtype`, and keeps each point valid."""
        spec = self.get_spec("x", x)
        return self.run_program(spec, programs.build_rounding_program(spec, dtype), {"x": x})[0]

    def to_ambient(self, x: Tensor, velocity: Tensor) -> Tensor:
        """Returns dx/dt in the ambient space, with x's shape, for the tangent vectors `velocity`."""
        spec, operands = self.get_spec("x", x, velocity), {"x": x, "model_output": velocity, "weight": 1.0}
        return self.run_program(spec, step_programs.build_ambient_program(spec, "velocity", False), operands)[
            0
        ]

    # A subclass overrides the next four methods.

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        """Returns the geometry for points of `shape`, its `size`, and the number of dimensions of a point."""
        raise NotImplementedError

    def _get_parameters(self, dtype: torch.dtype) -> dict[str, float]:
        """Returns the coefficients that the geometry's formulas read."""
        return {}

    def _draw_random(self, shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draws the input of `Geometry.to_uniform_point`, with the dtype and device of `like`."""
        raise ValueError(
            f"{self!r} has no uniform distribution; draw its noise with "
            "manifold.exp(torch.zeros(shape), torch.randn(shape))"
        )

    def _describe_invalid_points(self) -> str:
        return f"are off it by more than {TOLERANCE}"

    def _make_points(self, spec: GeometrySpec, program: PointProgram, operands: Operands) -> Tensor:
        """Preparing float64 inputs is no computation of a kernel, so it works under any forced backend."""
        if spec.dtype is torch.float64 and backends.forced_backend.name:
            with backends.use_backend("reference"):
                return self.run_program(spec, program, operands)[0]
        return self.run_program(spec, program, operands)[0]

    def _broadcast(self, x: Tensor, name: str, other: Tensor) -> tuple[GeometrySpec, Operands]:
        """Expands the points `x` and `other` to one batch shape. `other` is points, unless named "u"."""
        check_tensor(name, other)
        spec = self.get_spec("x", x, other)
        expected = self.get_tangent_shape(x.shape) if name == "u" else x.shape
        if other.shape == expected:
            return spec, {"x": x, name: other}
        batch_rank = len(self.get_batch_shape("x", x.shape))
        vector_shape = tuple(expected[batch_rank:])
        other_batch_rank = max(other.ndim - len(vector_shape), 0)
        sizes = zip(reversed(x.shape[:batch_rank]), reversed(other.shape[:other_batch_rank]))
        if other.shape[other_batch_rank:] != vector_shape or any(
            a != b and 1 not in (a, b) for a, b in sizes
        ):
            subject = "tangent vectors at x have" if name == "u" else "x has"
            raise ValueError(f"{name} has shape {list(other.shape)}, but {subject} {list(expected)}")
        batch_shape = torch.broadcast_shapes(x.shape[:batch_rank], other.shape[:other_batch_rank])
        x = x.expand((*batch_shape, *x.shape[batch_rank:]))
        return spec, {"x": x, name: other.expand((*batch_shape, *vector_shape))}

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
