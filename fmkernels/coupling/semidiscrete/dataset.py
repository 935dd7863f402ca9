"""Validates a data set and computes its statistics, in chunks, so that it is never copied whole."""

import math
import warnings
from collections.abc import Callable
from typing import overload

import numpy as np
import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64, hash_rows
from fmkernels.coupling import costs, validation
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.validation import check_batch_dimension

_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**17, 2**22
_PCA_SAMPLE_ELEMENTS = 2**24


@overload
def convert_array(value: Tensor | np.ndarray) -> Tensor: ...
@overload
def convert_array(value: None) -> None: ...
def convert_array(value: Tensor | np.ndarray | None) -> Tensor | None:
    """Converts a NumPy array to a tensor, which shares its memory if torch supports its layout."""
    if not isinstance(value, np.ndarray):
        return value
    if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():  # A read-only memory map is never written here.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(value)


def to_data_tensor(data: Tensor | np.ndarray) -> Tensor:
    """Validates `data`, and returns it as a detached tensor."""
    data = convert_array(data)
    validation.check_tensor("data", data)
    check_batch_dimension("data", data)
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


def map_chunks(
    function: Callable[[Tensor], Tensor], points: Tensor, out: Tensor, rows: Tensor | None = None
) -> Tensor:
    """Fills `out` with `function` of each float64 chunk [n, D] of `points`, or of `points[rows]`.

    Results that were allocated between the chunks' temporaries would fragment the heap, which then grows to
    several times the size of the data.
    """
    chunk_elements = _CPU_CHUNK_ELEMENTS if points.is_cpu else _GPU_CHUNK_ELEMENTS
    chunk_size = max(chunk_elements // points.shape[1:].numel(), 1)
    for start in range(0, len(out), chunk_size):
        chunk = slice(start, start + chunk_size)
        values = points[chunk if rows is None else rows[chunk]]
        out[chunk] = function(costs.flatten_points(values).double())
    return out


def hash_points(points: Tensor) -> Tensor:
    """Hashes each point independently of dtype, layout and device, and checks that it is finite."""

    def hash_chunk(chunk: Tensor) -> Tensor:
        if points.is_floating_point():
            validation.check_finite("data", chunk)
        return hash_rows(chunk)

    return map_chunks(hash_chunk, points, torch.empty(len(points), dtype=torch.int64, device="cpu"))


def compute_fingerprint(point_hashes: Tensor, weights: Tensor | None, groups: Tensor | None) -> int:
    """Returns a hash of the values and their order. Saved states depend on its exact value."""
    combined = point_hashes + torch.arange(len(point_hashes), device="cpu")
    for values in (weights, groups):
        combined = hash_int64(combined)
        if values is not None:
            combined += hash_rows(values.detach().cpu().double()[:, None])
    return int(hash_int64(combined).sum())


def compute_radii(points: Tensor, center: Tensor, rows: Tensor | None = None) -> Tensor:
    """Returns the float64 distance of each point from `center`, on the CPU, without overflow or underflow."""

    def compute_chunk(chunk: Tensor) -> Tensor:
        offsets = chunk - center
        scale = offsets.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
        return offsets.div_(scale).norm(dim=1) * scale[:, 0]

    radii = torch.empty(len(points if rows is None else rows), dtype=torch.float64, device="cpu")
    return map_chunks(compute_chunk, points, radii, rows)


def compute_principal_axes(points: Tensor, axis_count: int) -> Tensor:
    """Returns orthonormal float64 columns [D, axis_count] for a subsample's top principal components."""
    dimension = points.shape[1:].numel()
    generator = torch.Generator().manual_seed(0)
    sample_size = max(_PCA_SAMPLE_ELEMENTS // dimension, 2 * axis_count)
    rows = torch.randperm(len(points), generator=generator, device="cpu")[:sample_size].sort().values
    sample = costs.flatten_points(points[rows]).double()
    sample -= sample.mean(0)
    sample /= float(sample.abs().max()) or 1.0
    # Subspace iteration. torch.pca_lowrank takes no generator, and no more axes than it has points.
    axes = torch.randn(dimension, axis_count, generator=generator, dtype=torch.float64, device="cpu")
    axes = axes.to(points.device)
    for _ in range(8):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    return axes


def project_points(points: Tensor, axes: Tensor) -> Tensor:
    """Returns (points - center) @ axes in float64, whose matmuls are unaffected by autocast and TF32."""
    center = estimate_center(points).flatten()
    return map_chunks(
        lambda chunk: (chunk - center) @ axes, points, axes.new_empty(len(points), axes.shape[1])
    )


def select_compute_dtype(radii: Tensor, reg: float) -> torch.dtype:
    """Returns float32, unless the scores, or their quotient by `reg`, would overflow or underflow in it."""
    exponent, reg_exponent = math.log10(float(radii.max()) or 1.0), math.log10(reg or 1.0)
    is_in_range = max(abs(exponent), abs(reg_exponent), abs(exponent - reg_exponent)) < 25
    return torch.float32 if is_in_range else torch.float64
