"""A robust center of a point cloud. Subtracting it prevents cancellation in inner products."""

import torch
from torch import Tensor

_SUBSAMPLE_SIZE = 64


def estimate_center(points: Tensor) -> Tensor:
    """Returns the interquartile mean [D] of an evenly spaced subsample of `points`, in fp32 or wider."""
    subsample = points.detach()[:: -(-points.shape[0] // _SUBSAMPLE_SIZE)].sort(dim=0).values
    trimmed_count = (subsample.shape[0] + 1) // 4
    is_wide_integer = not points.is_floating_point() and points.itemsize > 2  # float32 would round it.
    dtype = torch.float64 if is_wide_integer else torch.promote_types(points.dtype, torch.float32)
    return subsample[trimmed_count : subsample.shape[0] - trimmed_count].mean(0, dtype=dtype)
