"""The cost that keeps paired noise independent of the data's conditions (arXiv 2503.10636).

Noise i takes the condition of row i, and pairing it with data j costs an extra weight * |c_i - c_j|^2. The
weight is the largest at which `eligible_fraction` of the pairs cost no more than the data's own noise does.
Rows that share a condition with more than that fraction of the others are a class: they are paired only
with each other, and take no part in the choice of the weight.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_rows
from fmkernels.coupling import costs, validation
from fmkernels.ops.tracing import can_read_values
from fmkernels.ops.validation import describe_type, validate_number

type Conditions = Tensor | tuple[Tensor, ...] | list[Tensor] | None

ELIGIBLE_FRACTION = 0.01

_MAX_DIFFERENCE_DIMENSION = 32
_TINY = torch.finfo(torch.float64).tiny


class ConditionCost(NamedTuple):
    """A pair costs an extra |features[i] - features[j]|^2, and is forbidden if its `classes` differ."""

    features: Tensor
    classes: Tensor


def validate_conditions(conditions: Conditions, eligible_fraction: float, data: Tensor) -> list[Tensor]:
    """Returns the tensors of `conditions` on the device of `data`."""
    if validate_number("eligible_fraction", eligible_fraction, 0, strict=True) > 1:
        raise ValueError(f"eligible_fraction must be at most 1; got {eligible_fraction}")
    if conditions is None:
        return []
    tensors = conditions if isinstance(conditions, (tuple, list)) else [conditions]
    for index, tensor in enumerate(tensors):
        name = f"conditions[{index}]" if tensors is conditions else "conditions"
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise TypeError(f"{name} must be a real tensor; got {describe_type(tensor)}")
        if tensor.shape[:1] != data.shape[:1]:
            raise ValueError(
                f"{name} must have one row for each of the {data.shape[0]} samples; "
                f"got shape {list(tensor.shape)}"
            )
    return [x.to(data.device, non_blocking=x.is_cpu) for x in tensors if math.prod(x.shape[1:])]


def embed_conditions(conditions: list[Tensor], allow_synchronization: bool = True) -> Tensor:
    """Joins the conditions into float64 rows [B, C], in which each tensor has the same typical spread."""
    parts = []
    for condition in conditions:
        values = costs.to_float64(costs.flatten_points(condition))
        magnitude = values.abs().amax()
        if can_read_values(magnitude, allow_synchronization=allow_synchronization):
            validation.check_finite("conditions", magnitude)
        parts.append(values / magnitude.clamp(min=_TINY))
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part / _estimate_spread(part) for part in parts], dim=1)


def _estimate_spread(values: Tensor) -> Tensor:
    """Returns the median of the nonzero distances from the center, which an outlier cannot inflate."""
    radii = costs.center_points(values).norm(dim=1)
    radii = radii.where(radii > 0, math.inf).sort().values
    return radii.index_select(0, (radii < math.inf).sum()[None] // 2).nan_to_num(posinf=1.0)


def label_classes(keys: Tensor, block_size: Tensor | int, eligible_fraction: float) -> Tensor:
    """Gives each class of equal int64 `keys` a label from 1 to B, and all other rows the label 0."""
    sorted_keys = keys.sort().values
    start, end = torch.searchsorted(sorted_keys, keys), torch.searchsorted(sorted_keys, keys, right=True)
    return (start + 1) * (end - start > 1 + eligible_fraction * block_size)


def count_eligible_pairs(size: int, eligible_fraction: float) -> int:
    return max(math.ceil(eligible_fraction * (size * (size - 1))), 1)


def compute_condition_distances(features: Tensor) -> Tensor:
    """Returns the squared distances [B, B], which are exactly 0 between equal rows."""
    if features.shape[1] <= _MAX_DIFFERENCE_DIMENSION:
        return costs.compute_squared_distances(features, features)
    features = costs.center_points(features)
    products = features @ features.T
    norm_sums = products.diagonal() + products.diagonal()[:, None]
    distances = torch.sub(norm_sums, products, alpha=2)
    return distances.masked_fill_(distances < 1e-13 * norm_sums, 0)


def compute_condition_weight(
    cost: Tensor, distances: Tensor, eligible_fraction: float, is_included: Tensor | None = None
) -> Tensor:
    """Returns the weight [1], without synchronizing.

    Args:
        cost: [B, B] costs with the data as rows. A constant for each row may be left out.
        distances: [B, B] squared distances between the conditions.
        eligible_fraction: The fraction of the pairs that cost no more than the diagonal at this weight.
        is_included: [B] whether each row takes part. None includes all.
    """
    is_ignored = distances == 0
    if is_included is not None:
        is_ignored |= ~(is_included & is_included[:, None])
    ratios = (cost.diagonal()[:, None] - cost).div_(distances).masked_fill_(is_ignored, 0)
    largest = (
        ratios.flatten().topk(count_eligible_pairs(cost.shape[0], eligible_fraction)).values.clamp_(min=0)
    )
    if is_included is None:
        return largest[-1:]
    size = is_included.sum().double()
    rank = (eligible_fraction * (size * (size - 1))).ceil().long().clamp_(min=1)
    return largest.index_select(0, rank[None] - 1)


def make_condition_cost(
    noise: Tensor, data: Tensor, features: Tensor, eligible_fraction: float, max_sample_count: int
) -> ConditionCost:
    """Takes points [B, D], and chooses the weight from at most `max_sample_count` evenly spaced rows."""
    classes = label_classes(hash_rows(features), features.shape[0], eligible_fraction)
    rows = slice(None, None, -(-features.shape[0] // max_sample_count))
    weight = compute_condition_weight(
        costs.compute_expanded_distances(data[rows], noise[rows])[0],
        compute_condition_distances(features[rows]),
        eligible_fraction,
        classes[rows] == 0,
    )
    # A class needs no features, and large ones would cost its scores their precision.
    return ConditionCost(costs.center_points(features) * (weight.sqrt() * (classes == 0)[:, None]), classes)
