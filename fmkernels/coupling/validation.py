"""Argument checks for the coupling functions."""

import math

from torch import Tensor

from fmkernels.ops.validation import check_batch_dimension

MAX_POINTS = 16_384
"""The largest problem that is solved with a cost matrix, which then takes 2 GiB in float64."""


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        hint = "; call .tensor() on lazy noise" if hasattr(value, "tensor") else ""
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}{hint}")


def check_finite(name: str, values: Tensor) -> None:
    """The sum is a fast first test: it is finite only if every value is, but it may overflow."""
    if not (math.isfinite(values.detach().sum()) or values.isfinite().all()):
        raise ValueError(f"{name} must be finite, but contains NaN or infinity")


def check_point_count(name: str, point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise ValueError(
            f"{name} has {point_count:,} points in one problem, which exceeds the limit of {MAX_POINTS:,}. "
            "Pair within blocks instead, as ot_permutation(noise, data, chunk=1024) does."
        )


def check_points(name: str, points: Tensor) -> None:
    check_tensor(name, points)
    if not points.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype; got {points.dtype}")
    check_batch_dimension(name, points)


def check_noise_and_data(noise: Tensor, data: Tensor, subscript: str = "") -> None:
    check_points(f"noise{subscript}", noise)
    check_points(f"data{subscript}", data)
    names = f"noise{subscript} and data{subscript}"
    if noise.shape != data.shape:
        raise ValueError(
            f"{names} must have the same shape; got {tuple(noise.shape)} and {tuple(data.shape)}"
        )
    if noise.device != data.device:
        raise ValueError(f"{names} must be on one device; got {noise.device} and {data.device}")


def check_groups(groups: Tensor, sample_count: int) -> None:
    check_tensor("groups", groups)
    if groups.is_floating_point() or groups.is_complex():
        raise TypeError(f"groups must have an integer dtype; got {groups.dtype}")
    if groups.shape != (sample_count,):
        raise ValueError(
            f"groups must have shape ({sample_count},), one label per sample; got {tuple(groups.shape)}"
        )


def check_cost(cost: Tensor) -> None:
    check_tensor("cost", cost)
    if cost.is_complex():
        raise TypeError(f"cost must be real; got {cost.dtype}")
    if cost.ndim < 2 or cost.shape[-1] != cost.shape[-2]:
        raise ValueError(f"cost must be a square matrix or a batch of them; got shape {tuple(cost.shape)}")
