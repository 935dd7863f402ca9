"""Validates a data set and computes its statistics, in chunks, so that it is never copied whole."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64
from fmkernels.coupling import validation

_CHUNK_ELEMENTS = 2**20
_PCA_SAMPLE_ELEMENTS = 2**24


def convert_array(value: Any) -> Any:
    """Converts a NumPy array to a tensor, which shares its memory if torch supports its layout."""
    if not isinstance(value, np.ndarray):
        return value
    if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():  # A read-only memory map is never written here.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(value)


def to_data_tensor(data: Any) -> Tensor:
    """Validates `data`, and returns it as a detached tensor."""
    data = convert_array(data)
    validation.check_tensor("data", data)
    validation.check_batch_dimension("data", data)
    if data.is_complex():
        raise TypeError(f"data must be real; got {data.dtype}")
    if data.numel() == 0:
        raise ValueError(f"data must not be empty; got shape {list(data.shape)}")
    return data.detach()


def normalize_weights(weights: Tensor | None, group_index: Tensor, group_labels: Tensor) -> Tensor:
    """Returns float64 weights [N] that sum to 1 within each group, on the CPU like the other arguments."""
    if weights is None and len(group_labels) == 1:
        return group_index.new_full((1,), 1 / len(group_index), dtype=torch.float64).expand_as(group_index)
    if weights is None:
        weights = torch.ones_like(group_index)
    validation.check_tensor("weights", weights)
    if weights.shape != group_index.shape:
        raise ValueError(
            f"weights must have shape ({len(group_index)},), one per data point; got {tuple(weights.shape)}"
        )
    weights = weights.detach().cpu().double()
    validation.check_finite("weights", weights)
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(f"weights must be non-negative and not all 0; the smallest is {weights.min():g}")
    totals = group_index.bincount(weights)
    if totals.min() == 0:
        raise ValueError(
            f"groups has no data of positive weight for the label {group_labels[totals.argmin()]}"
        )
    return weights / totals[group_index]


def iterate_float64_chunks(points: Tensor) -> Iterator[Tensor]:
    for chunk in points.split(max(_CHUNK_ELEMENTS // points.shape[1], 1)):
        yield chunk.double()


def hash_rows(values: Tensor) -> Tensor:
    """A 64-bit hash of each row of a float64 matrix. Adding 0 makes -0.0 equal to 0.0."""
    column_keys = hash_int64(torch.arange(values.shape[1], device=values.device))
    return hash_int64((values + 0.0).view(torch.int64) ^ column_keys).sum(1)


def compute_fingerprint(points: Tensor, weights: Tensor | None, groups: Tensor | None) -> int:
    """A hash of the values and their order, independent of dtype and device. Also checks for finite data."""
    row_hashes = []
    for chunk in iterate_float64_chunks(points):
        validation.check_finite("data", chunk)
        row_hashes.append(hash_rows(chunk).cpu())
    combined = torch.cat(row_hashes) + torch.arange(len(points), device="cpu")
    for values in (weights, groups):
        combined = hash_int64(combined)
        if values is not None:
            combined += hash_rows(values.detach().cpu().double()[:, None])
    return int(hash_int64(combined).sum())


def compute_radii(points: Tensor, center: Tensor) -> Tensor:
    """The float64 distance of each point from `center`, on the CPU, without overflow or underflow."""
    radii = []
    for chunk in iterate_float64_chunks(points):
        offsets = chunk - center
        scale = offsets.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
        radii.append((offsets.div_(scale).norm(dim=1) * scale[:, 0]).cpu())
    return torch.cat(radii)


def compute_principal_axes(points: Tensor, axis_count: int) -> Tensor:
    """Orthonormal float64 columns [D, axis_count] that span the top principal components of a subsample."""
    dimension = points.shape[1]
    generator = torch.Generator().manual_seed(0)
    sample_size = max(_PCA_SAMPLE_ELEMENTS // dimension, 2 * axis_count)
    rows = torch.randperm(len(points), generator=generator, device="cpu")[:sample_size].sort().values
    sample = points[rows].to(torch.float64, copy=True)
    sample -= sample.mean(0)
    sample /= float(sample.abs().max()) or 1.0
    # Subspace iteration. torch.pca_lowrank takes no generator, and no more axes than it has points.
    axes = torch.randn(dimension, axis_count, generator=generator, dtype=torch.float64, device="cpu")
    axes = axes.to(points.device)
    for _ in range(8):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    return axes


def project_points(points: Tensor, center: Tensor, axes: Tensor, dtype: torch.dtype) -> Tensor:
    """(points - center) @ axes. float64 matmuls are unaffected by autocast and TF32."""
    return torch.cat([((chunk - center) @ axes).to(dtype) for chunk in iterate_float64_chunks(points)])


def select_compute_dtype(radii: Tensor, reg: float) -> torch.dtype:
    """float32, unless the scores at this scale, or their quotient by `reg`, would overflow or underflow."""
    exponent, reg_exponent = math.log10(float(radii.max()) or 1.0), math.log10(reg or 1.0)
    is_in_range = max(abs(exponent), abs(reg_exponent), abs(exponent - reg_exponent)) < 25
    return torch.float32 if is_in_range else torch.float64
