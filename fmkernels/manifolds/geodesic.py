"""The path that follows a manifold's geodesics."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fmkernels.manifolds.base import Manifold, check_tensor
from fmkernels.manifolds.flat import Euclidean
from fmkernels.ops import validation
from fmkernels.ops.operands import align_left, to_compute_dtype
from fmkernels.ops.tracing import get_readable_values
from fmkernels.paths import LINEAR, Path
from fmkernels.paths.base import validate_affine_path
from fmkernels.paths.custom import check_path_inputs
from fmkernels.paths.masking import replace_masked_times, to_mask_tensor
from fmkernels.paths.spec import LoweredPath, PathSpec

_TANGENT_SPEC = PathSpec("tangent", is_loss_only=True)


class GeodesicPath(Path):
    """x_t = exp(noise, kappa(t) log(noise, data)): the shortest curve on a manifold, in closed form.

    It works in `interpolate`, `target_velocity`, `sample_path`, the losses and `sample`, for models that
    predict the velocity. `noise` is a tensor of points, such as `manifold.sample_uniform(data.shape)`.

    Args:
        manifold: A manifold from `fm.manifolds`. For a product such as SE(3), a tuple or dict of them, with
            the structure of the state. `sample` and `FlowMatching` take the whole product, and the other ops
            take one factor, `path[key]`.
        path: An affine path. Its alpha is kappa, and it gives the direction of time.

    Raises:
        TypeError: If `manifold` is not a manifold, or a non-empty tuple or dict of manifolds.
        ValueError: If `path` is not affine.

    >>> path = fm.GeodesicPath(fm.manifolds.Sphere())
    >>> fm.sample_path(torch.tensor([1.0, 0.0, 0.0]), torch.tensor([0.0, 1.0, 0.0]), 1 / 3, path=path)
    (tensor([0.8660, 0.5000, 0.0000]), tensor([-0.7854,  1.3603,  0.0000]))
    """

    _arguments = ("manifold", "base_path")

    def __init__(self, manifold: Any, *, path: Path = LINEAR) -> None:
        factors = list(manifold.values()) if isinstance(manifold, Mapping) else manifold
        factors = factors if isinstance(factors, (tuple, list)) else [factors]
        if not factors or not all(isinstance(factor, Manifold) for factor in factors):
            raise TypeError(
                "manifold must be a manifold such as fm.manifolds.Sphere(), or a tuple or dict of them; "
                f"got {manifold!r}"
            )
        self.manifold, self.base_path = manifold, validate_affine_path(path)
        self.is_reversed = path.is_reversed

    def reversed(self) -> Self:
        return self._replace(base_path=self.base_path.reversed(), is_reversed=not self.is_reversed)

    def __getitem__(self, key: Any) -> Path:
        """The path of one factor of a product. For `Euclidean()` it is the affine path itself."""
        if isinstance(self.manifold, Manifold):
            raise TypeError(f"only a path on a tuple or dict of manifolds has factors; got {self!r}")
        factor = self.manifold[key]
        return self.base_path if type(factor) is Euclidean else self._replace(manifold=factor)

    def check_prediction(self, prediction: str, t: Any) -> None:
        super().check_prediction(prediction, t)
        if prediction != "velocity":
            raise ValueError(f"prediction must be 'velocity' on a GeodesicPath; got {prediction!r}")

    def evaluate(
        self, noise: Any, data: Any, t: Any, z: Any, dtype: Any, needs_x_t: bool, needs_velocity: bool
    ) -> tuple[Any, Any]:
        """x_t in `dtype` (by default data's) and the velocity. An omitted one is None."""
        validation.check_dtype(dtype)
        x, y, time = self._prepare_inputs(noise, data, t, z)
        x_t, velocity = self._compute(x, y, time, needs_x_t, needs_velocity)
        return self.manifold.round_points(x_t, dtype or data.dtype) if needs_x_t else None, velocity

    def lower(
        self, noise: Any, data: Any, t: Any, z: Any, mask: Any, needs_x_t: bool, needs_velocity: bool
    ) -> LoweredPath:
        """Serves a loss. x_t may differ from the velocity in shape, so it comes from `evaluate`."""
        x, y, time = self._prepare_inputs(noise, data, t, z)
        loss_time = time if isinstance(t, Tensor) else t
        if mask is not None:
            is_selected, placeholder = self._make_point_mask(mask, y), self.manifold.make_point(y)
            if isinstance(time, Tensor):
                time = replace_masked_times(time, mask, self._make_tangent_like(y), 0.5)
            x, y = torch.where(is_selected, x, placeholder), torch.where(is_selected, y, placeholder)
        return _TANGENT_SPEC, {"velocity": self._compute(x, y, time, False, True)[1], "t": loss_time}

    def replace_padding(self, name: str, x: Any, mask: Any) -> Tensor:
        """`x` with a valid point in place of each invalid one that `mask` excludes from the loss."""
        check_tensor(name, x)
        self.manifold.get_batch_shape(name, x.shape)
        is_kept = self._make_point_mask(mask, x) | align_left(self.manifold.is_valid(x), x)
        return torch.where(is_kept, x, self.manifold.make_point(x))

    def _make_tangent_like(self, x: Tensor) -> Tensor:
        return x.new_empty(()).expand(self.manifold.get_tangent_shape(x.shape))

    def _make_point_mask(self, mask: Any, x: Tensor) -> Tensor:
        """Whether `mask` selects any component of each point's tangent vector. It broadcasts with `x`."""
        tangent_like = self._make_tangent_like(x)
        is_selected = to_mask_tensor(mask, tangent_like)
        if tangent_like.ndim > len(self.manifold.get_batch_shape("data", x.shape)):
            is_selected = is_selected.any(-1)
        return align_left(is_selected, x)

    def _prepare_inputs(self, noise: Any, data: Any, t: Any, z: Any) -> tuple[Tensor, Tensor, Any]:
        """noise and data in the compute dtype, and a float or a tensor of times with the batch's rank."""
        if not isinstance(self.manifold, Manifold):
            raise ValueError(
                "path is on a product of manifolds; pass one factor, path[key], with its tensors"
            )
        check_tensor("noise", noise)
        check_tensor("data", data)
        self.check_z(z, noise)
        batch_shape = self.manifold.get_batch_shape("data", data.shape)
        x, y = to_compute_dtype(noise, data)
        time = self.base_path.prepare_time(t, y)
        if isinstance(time, Tensor) and time.ndim == 0:
            time = time.to(y.device)
        check_path_inputs({"noise": noise, "data": data}, time)
        if not isinstance(time, Tensor):
            return x, y, time
        if any(size != 1 for size in time.shape[len(batch_shape) :]):
            raise ValueError(
                f"t has shape {list(time.shape)}, but needs one time for each point: {list(batch_shape)}"
            )
        if (values := get_readable_values(time)) is not None:
            validation.check_time_range("t", values)
        else:
            time = torch.where((time >= 0) & (time <= 1), time, torch.nan)
        return x, y, time.reshape((*time.shape, *[1] * len(batch_shape))[: len(batch_shape)])

    def _compute(
        self, x: Tensor, y: Tensor, time: Any, needs_x_t: bool, needs_velocity: bool
    ) -> tuple[Any, Any]:
        x, y = self.manifold.check_points("noise", x), self.manifold.check_points("data", y)
        schedule = self.base_path.compute_schedule(time)
        kappa, d_kappa = schedule.alpha, schedule.d_alpha
        if isinstance(time, Tensor):
            # The second term passes on the NaN of an invalid time, which a constant derivative would hide.
            kappa, d_kappa = kappa.to(y.dtype), (d_kappa + (time - time).detach()).to(y.dtype)
        return self.manifold.compute_geodesic(x, y, kappa, d_kappa, needs_x_t, needs_velocity)

    def __repr__(self) -> str:
        return f"GeodesicPath({self.manifold!r}, path={self.base_path!r})"
