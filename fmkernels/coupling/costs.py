"""Cost matrices between point clouds [..., n, D], on the points' device.

All are float64, which is unaffected by autocast and TF32.
"""

import math

import torch
from torch import Tensor


def flatten_points(points: Tensor) -> Tensor:
    """Reshapes [B, ...] to [B, D], and detaches it."""
    points = points.detach()
    return points if points.ndim == 2 else points.reshape(points.shape[0], math.prod(points.shape[1:]))


def to_float64(values: Tensor) -> Tensor:
    """Converts on the same device. MPS has no float64, so its tensors move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def center_points(points: Tensor) -> Tensor:
    """Subtracts the median of a small subsample, which unlike the mean is robust to outliers."""
    points = to_float64(points)
    subsample = points[..., :: max(1, points.shape[-2] // 9), :].sort(dim=-2).values
    return points - subsample[..., subsample.shape[-2] // 2, None, :]


def compute_product_costs(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the squared distances without the squared norms, from one matmul.

    A constant per row or per column changes no transport plan, and omitting them avoids cancellation.
    """
    return (-2 * center_points(rows)) @ center_points(columns).mT


def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Sums squared differences, which is slower than a matmul, but free of cancellation."""
    mode = "donot_use_mm_for_euclid_dist"
    return torch.cdist(to_float64(rows), to_float64(columns), compute_mode=mode).square_()


def compute_expanded_distances(
    rows: Tensor, columns: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns squared distances from matmuls, and the mean squared norm that scales their error.

    `mask` has the shape of `rows`, and selects the coordinates that count in each row's distances.
    """
    center = to_float64(columns).mean(0)
    rows, columns = to_float64(rows) - center, to_float64(columns) - center
    if mask is None:
        column_terms = columns.square().sum(1)
    else:
        rows, column_terms = rows.mul_(mask), mask.double() @ columns.square().T
    row_terms = rows.square().sum(1, keepdim=True)
    return torch.addmm(column_terms, rows, columns.T, alpha=-2).add_(row_terms), row_terms.mean()


def compute_entropic_costs(rows: Tensor, columns: Tensor, reg: float) -> Tensor:
    """Returns product costs, or squared distances if the products' error is significant beside `reg`."""
    cost = compute_product_costs(rows, columns)
    magnitude = cost[:: max(1, len(cost) // 32)].abs().median()
    if magnitude <= 1e9 * reg:
        return cost
    distances = compute_squared_distances(rows, columns)
    return distances if distances.amin(1).median() < magnitude else cost


def has_cancellation(rows: Tensor, paired_columns: Tensor) -> bool:
    """Whether the distances of many pairs (rows[i], paired_columns[i]) are below the products' resolution.

    That happens when both point clouds share tight clusters that are far apart.
    """
    norm_product = center_points(rows).norm(dim=-1) * center_points(paired_columns).norm(dim=-1)
    distance = (to_float64(rows) - to_float64(paired_columns)).square().sum(-1)
    unresolved_count = ((distance > 0) & (distance < 1e-11 * norm_product)).sum(-1)
    is_total_unresolved = distance.sum(-1) < 1e-8 * norm_product.sum(-1)
    return bool(((unresolved_count > distance.shape[-1] / 4) | is_total_unresolved).any())
