"""The path that follows a manifold's geodesics."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels.manifolds import programs
from fmkernels.manifolds.base import Manifold, check_tensor
from fmkernels.manifolds.builder import GeometrySpec
from fmkernels.manifolds.flat import Euclidean
from fmkernels.model import Structure
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path, ScheduledPath
from fmkernels.paths.base import is_endpoint, validate_affine_path
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.paths.masking import to_mask_tensor
from fmkernels.paths.spec import LoweredSchedule

type Factors[Value] = Value | tuple[Value, ...] | list[Value] | Mapping[Any, Value]
"""One value, or one for each factor of a product. `Mapping` is invariant in its key type, hence `Any`."""

_PREDICTIONS = ("velocity", "data")
_PRODUCT_MESSAGE = "path is on a product of manifolds; pass one factor, path[key], with its tensors"


def _get_keys(factors: object) -> Sequence[Hashable] | None:
    """Returns the keys or indices of a container, and None for a single value."""
    if isinstance(factors, Mapping):
        return list(factors)
    return list(range(len(factors))) if isinstance(factors, (tuple, list)) else None


def _get_values[Value](factors: Factors[Value]) -> list[Value]:
    if isinstance(factors, Mapping):
        return list(factors.values())
    return list(factors) if isinstance(factors, (tuple, list)) else [factors]


def _map_factors[Value, Mapped](
    function: Callable[[Value], Mapped], factors: Factors[Value]
) -> Factors[Mapped]:
    if isinstance(factors, Mapping):
        return {key: function(value) for key, value in factors.items()}
    return tuple(map(function, factors)) if isinstance(factors, (tuple, list)) else function(factors)


class GeodesicPath(Path):
    """x_t = exp(noise, kappa(t) log(noise, data)): the shortest curve on a manifold, in closed form.

    It works in `interpolate`, `target_velocity`, `sample_path`, the losses, `convert` and `sample`, for
    models that predict the velocity or the data. `noise` is a tensor of points, such as
    `manifold.sample_uniform(data.shape)`.

    Args:
        manifold: A manifold from `fm.manifolds`. For a product such as SE(3), a tuple or dict of them, with
            the structure of the state. `sample` and `FlowMatching` take the whole product, and the other ops
            take one factor, `path[key]`.
        path: An affine path. Its alpha is kappa, and it gives the direction of time. For a product, it may be
            a tuple or dict with a path for each factor.

    Raises:
        TypeError: If `manifold` is not a manifold, or a non-empty tuple or dict of manifolds.
        ValueError: If a path is not affine, or the paths of a product differ in direction or lack a factor.

    >>> path = fm.GeodesicPath(fm.manifolds.Sphere())
    >>> fm.sample_path(torch.tensor([1.0, 0.0, 0.0]), torch.tensor([0.0, 1.0, 0.0]), 1 / 3, path=path)
    (tensor([0.8660, 0.5000, 0.0000]), tensor([-0.7854,  1.3603,  0.0000]))
    """

    _arguments = ("manifold", "base_path")

    def __init__(self, manifold: Factors[Manifold], *, path: Factors[Path] = LINEAR) -> None:
        factors = _get_values(manifold)
        if not factors or not all(isinstance(factor, Manifold) for factor in factors):
            raise TypeError(
                "manifold must be a manifold such as fm.manifolds.Sphere(), or a tuple or dict of them; "
                f"got {manifold!r}"
            )
        keys, path_keys = _get_keys(manifold), _get_keys(path)
        if path_keys is not None and (keys is None or set(keys) != set(path_keys)):
            expected = "one path" if keys is None else f"one path, or a path for each of the factors {keys}"
            raise ValueError(f"path must be {expected}; got paths for {path_keys}")
        self.manifold = manifold
        self.base_path: Factors[ScheduledPath] = _map_factors(validate_affine_path, path)
        self.is_reversed, *other_directions = [factor.is_reversed for factor in _get_values(path)]
        if any(is_reversed != self.is_reversed for is_reversed in other_directions):
            raise ValueError(
                f"the factors share their times, so all or none of path must be reversed; got {path}"
            )

    def reversed(self) -> Self:
        base_path = _map_factors(lambda path: path.reversed(), self.base_path)
        return self._replace(base_path=base_path, is_reversed=not self.is_reversed)

    def __getitem__(self, key: Any) -> Path:
        """Returns the path of one factor of a product. For `Euclidean()` it is the affine path itself."""
        if isinstance(self.manifold, Manifold):
            raise TypeError(f"only a path on a tuple or dict of manifolds has factors; got {self!r}")
        factor = self.manifold[key]
        path = self.base_path if isinstance(self.base_path, Path) else self.base_path[key]
        return path if type(factor) is Euclidean else self._replace(manifold=factor, base_path=path)

    def get_leaf_paths(self, structure: Structure) -> list[Path]:
        """Returns the path of each tensor of a state. Raises if the structure differs from the product's."""
        if isinstance(self.manifold, Manifold):
            return [self] * len(structure.keys)
        structure.get_manifolds(self.manifold)
        return [self[key] for key in structure.keys]

    def check_prediction(self, prediction: str, t: Tensor | float) -> None:
        super().check_prediction(prediction, t)
        if prediction not in _PREDICTIONS:
            raise ValueError(f"prediction must be 'velocity' or 'data' on a GeodesicPath; got {prediction!r}")

    def get_single_manifold(self) -> Manifold:
        if not isinstance(self.manifold, Manifold):
            raise ValueError(_PRODUCT_MESSAGE)
        return self.manifold

    def get_single_base_path(self) -> ScheduledPath:
        if not isinstance(self.base_path, ScheduledPath):
            raise ValueError(_PRODUCT_MESSAGE)
        return self.base_path

    def validate_endpoints(
        self, noise: Tensor | LazyNoise, data: Tensor, z: Tensor | LazyNoise | None, *others: Tensor
    ) -> GeometrySpec:
        """Returns the spec of a program whose fields are `data`, `noise` and `others`."""
        check_tensor("noise", noise)
        self.check_z(z, noise)
        return self.get_single_manifold().get_spec("data", data, noise, *others)  # type: ignore[arg-type]

    def to_point_times(self, t: Tensor | float, points: Tensor) -> Tensor | float:
        """Removes the axes of `t` that align with the axes of a point. Each must have size 1."""
        if not isinstance(t, Tensor) or t.ndim <= max(points.ndim - 2, 0):
            return t
        batch_shape = self.manifold.get_batch_shape("data", points.shape)
        if t.ndim <= len(batch_shape):
            return t
        validation.check_alignment("t", t.shape, "data", points.shape)
        if any(size != 1 for size in t.shape[len(batch_shape) :]):
            raise ValueError(
                f"t has shape {list(t.shape)}, but needs one time for each point: {list(batch_shape)}"
            )
        return t.reshape(t.shape[: len(batch_shape)])

    def lower_progress(self, spec: GeometrySpec, t: Tensor | float, like: Tensor) -> LoweredSchedule:
        """Returns the spec and the operands of kappa, for a result of `to_point_times`."""
        base_path = self.get_single_base_path()
        like = like if spec.dtype is torch.float32 else like.new_empty((), dtype=spec.dtype)
        if not (is_compiling() and isinstance(t, Tensor) and t.is_cpu):
            return base_path.lower_schedule(t, like)
        # A compiled graph gives NaN for an invalid time on every path, but the CPU kernel would raise.
        validation.check_time_type("t", t)
        t = torch.where((t >= 0) & (t <= 1), t, torch.nan)
        path_spec, operands = ScheduledPath.lower_schedule(base_path, t, like)
        return path_spec, {**operands, "t": 0.5, "d_alpha": operands["d_alpha"] + (t - t).detach()}

    def evaluate(
        self,
        noise: Tensor | LazyNoise,
        data: Tensor,
        t: Tensor | float,
        z: Tensor | LazyNoise | None,
        dtype: torch.dtype | None,
        needs_x_t: bool,
        needs_velocity: bool,
    ) -> Sequence[Tensor]:
        """Returns those of x_t and the velocity that are needed. x_t has `dtype`, or else data's."""
        spec = self.validate_endpoints(noise, data, z)
        path_spec, schedule = self.lower_progress(spec, self.to_point_times(t, data), data)
        x_t_dtype = dtype or data.dtype if needs_x_t else None
        program = programs.build_path_program(spec, path_spec, x_t_dtype, needs_velocity)
        return self.manifold.run_program(spec, program, {"data": data, "noise": noise, **schedule})

    def convert(
        self, value: Tensor, x_t: Tensor, t: Tensor | float, source: str, to: str, dtype: torch.dtype | None
    ) -> Tensor:
        """Implements `fm.convert`: the velocity is log(x_t, data) kappa' / (1 - kappa)."""
        if source not in _PREDICTIONS or to not in _PREDICTIONS:
            raise ValueError(
                f"source and to must be 'velocity' or 'data' on a GeodesicPath; got {source!r} and {to!r}. "
                "For the other predictions, path must have the form alpha(t) data + beta(t) noise"
            )
        check_tensor("value", value)
        spec, base_path = self.get_single_manifold().get_spec("x_t", x_t, value), self.get_single_base_path()
        path_spec, operands = self.lower_progress(spec, self.to_point_times(t, x_t), x_t)
        if is_endpoint(t):  # This raises if the conversion is undefined, also for tensor coefficients.
            compute_conversion_weights(base_path.to_convex_schedule(base_path.schedule(t)), source, to)
        is_linear = path_spec.kind == "linear"
        if not is_linear:
            schedule = base_path.schedule_type(*[operands[name] for name in base_path.schedule_type._fields])
            operands["weight"] = compute_conversion_weights(
                base_path.to_convex_schedule(schedule), source, to
            )[0]
        program = programs.build_conversion_program(spec, path_spec if is_linear else None, source, to, dtype)
        return self.manifold.run_program(spec, program, {"x_t": x_t, "value": value, **operands})[0]

    def to_point_mask(self, mask: Tensor | bool, name: str, x: Tensor) -> Tensor:
        """Returns whether `mask` selects any component of the tangent vector at each point of `x`."""
        batch_rank = len(self.manifold.get_batch_shape(name, x.shape))
        if isinstance(mask, Tensor) and mask.ndim <= batch_rank:
            return mask
        tangent_like = x.new_empty(()).expand(self.manifold.get_tangent_shape(x.shape))
        is_selected = to_mask_tensor(mask, tangent_like)
        return is_selected.any(-1) if is_selected.ndim > batch_rank else is_selected

    def replace_padding(self, name: str, x: Tensor, mask: Tensor | bool) -> Tensor:
        """Returns `x` with a valid point in place of each invalid one that `mask` excludes from the loss."""
        return self.get_single_manifold().replace_padding(name, x, self.to_point_mask(mask, name, x))

    def __repr__(self) -> str:
        return f"GeodesicPath({self.manifold!r}, path={self.base_path!r})"
