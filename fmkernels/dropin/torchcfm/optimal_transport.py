"""Transport plans between two batches, pairs drawn from them, and Wasserstein distances."""

import itertools
import math
import warnings

import numpy as np
import torch
from torch import Tensor

from fmkernels.coupling import assign, costs, ot_permutation, sample_pairs
from fmkernels.coupling import validation as coupling_validation
from fmkernels.coupling.sinkhorn import MAX_ITERATIONS, TOLERANCE, compute_entropic_plan
from fmkernels.coupling.unequal_sizes import solve_transport
from fmkernels.ops import validation
from fmkernels.ops.validation import validate_number

type Labels = Tensor | np.ndarray | None

# This applies to a plan or a distance that is returned. Random draws use the looser TOLERANCE.
_RESULT_TOLERANCE = 1e-7

# Unequal batches are repeated to a common size if that multiplies the larger one by at most this factor.
_MAX_REPEAT_FACTOR = 4


def _check_method(method: str, valid_methods: tuple[str, ...]) -> None:
    if method == "unbalanced":
        raise ValueError("method='unbalanced' is not supported; use torchcfm's own OTPlanSampler for it")
    validation.check_option("method", method, valid_methods)


def _validate_batches(x0: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the batches flattened to [n, D] and [m, D]."""
    for name, points in (("x0", x0), ("x1", x1)):
        coupling_validation.check_points(name, points)
        coupling_validation.check_point_count(name, len(points))
        coupling_validation.check_finite(name, points)
    rows, columns = costs.flatten_points(x0), costs.flatten_points(x1)
    if rows.shape[1] != columns.shape[1] or not (len(rows) and len(columns)):
        raise ValueError(
            "x0 and x1 must be non-empty batches of points of the same dimension; "
            f"got {list(x0.shape)} and {list(x1.shape)}"
        )
    return rows, columns


def _solve_exact_transport(x0: Tensor, x1: Tensor, power: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the optimal plan's entries on the CPU: indices into x0, indices into x1, and masses."""
    size = math.lcm(len(x0), len(x1))
    if size > min(_MAX_REPEAT_FACTOR * max(len(x0), len(x1)), coupling_validation.MAX_POINTS):
        cost = costs.compute_squared_distances(x0, x1).pow_(power / 2).cpu().numpy()
        transport_plan = torch.from_numpy(solve_transport(cost))
        rows, columns = transport_plan.nonzero(as_tuple=True)
        return rows, columns, transport_plan[rows, columns]
    rows, columns = (torch.arange(size, device="cpu") % len(x) for x in (x0, x1))
    if power == 2:
        permutation = ot_permutation(x0[rows], x1[columns])
    else:
        permutation = assign(costs.compute_squared_distances(x1, x0).sqrt_()[columns[:, None], rows])
    return rows[permutation.cpu()], columns, rows.new_full((size,), 1 / size, dtype=torch.float64)


def _draw_unequal_pairs(transport_plan: Tensor, replace: bool) -> tuple[Tensor, Tensor]:
    """Draws as many entries as the plan has rows. The columns' counts differ by at most 1."""
    row_count, column_count = transport_plan.shape
    round_count, remainder = divmod(row_count, column_count)
    all_columns = torch.arange(column_count, device=transport_plan.device)
    extra_columns = torch.randperm(column_count, device=transport_plan.device)[:remainder].sort().values
    remaining_mass, rows, columns = transport_plan.clone(), [], []
    for round_columns in [*[all_columns] * round_count, extra_columns]:
        rows.append(sample_pairs(remaining_mass[:, round_columns]))
        columns.append(round_columns)
        if not replace:
            remaining_mass[rows[-1], round_columns] = 0
    return torch.cat(rows), torch.cat(columns)


def _select[Values: Labels](values: Values, index: Tensor | None) -> Values | Tensor:
    if values is None or index is None:
        return values
    if isinstance(values, Tensor):
        return values.index_select(0, index.to(values.device))
    return values[index.cpu()]


class OTPlanSampler:
    """Pairs two batches by optimal transport under the squared distance.

    For batches of equal size, x1 keeps its order and exact pairs are a permutation of x0. Otherwise there
    are len(x0) pairs, as in torchcfm, and no sample of x1 is repeated before all have been used.

    Args:
        method: "exact", "sinkhorn" or "partial". As in torchcfm, "partial" transports all the mass, which
            makes it the entropic plan.
        reg: The entropic regularization.
        reg_m: Unused; any value but 1 gives a warning.
        normalize_cost: Divides the costs by their maximum.
        num_threads: Unused; any value but 1 gives a warning.
        warn: Whether to warn if Sinkhorn's iteration does not converge.

    Raises:
        ValueError: If `method` is unknown or "unbalanced", or an entropic `reg` is not positive.

    >>> from fmkernels.dropin.torchcfm import OTPlanSampler
    >>> OTPlanSampler("exact").sample_plan(torch.tensor([0.0, 10.0, 20.0]), torch.tensor([21.0, 1.0, 11.0]))
    (tensor([20.,  0., 10.]), tensor([21.,  1., 11.]))
    """

    def __init__(
        self,
        method: str,
        reg: float = 0.05,
        reg_m: float = 1.0,
        normalize_cost: bool = False,
        num_threads: int | str = 1,
        warn: bool = True,
    ) -> None:
        _check_method(method, ("exact", "sinkhorn", "partial"))
        validate_number("reg", reg, 0, strict=method != "exact")
        if reg_m != 1:
            warnings.warn("reg_m has no effect: it requires method='unbalanced'", stacklevel=2)
        if num_threads != 1:
            warnings.warn("num_threads has no effect: the solver follows torch.set_num_threads", stacklevel=2)
        self.method, self.reg, self.reg_m = method, reg, reg_m
        self.normalize_cost, self.warn = normalize_cost, warn

    def _compute_transport_plan(self, x0: Tensor, x1: Tensor, tolerance: float) -> Tensor:
        x0, x1 = _validate_batches(x0, x1)
        if self.method == "exact":
            rows, columns, masses = _solve_exact_transport(x0, x1)
            return masses.new_zeros(len(x0), len(x1)).index_put_((rows, columns), masses, accumulate=True)
        reg = self.reg
        if self.normalize_cost:
            reg *= torch.cdist(costs.to_float64(x0), costs.to_float64(x1)).max().item() ** 2 or 1
        cost = costs.compute_entropic_costs(x0, x1, reg)
        return compute_entropic_plan(cost, reg, tolerance, MAX_ITERATIONS, self.warn)

    def get_map(self, x0: Tensor, x1: Tensor) -> np.ndarray:
        """Returns the float64 transport plan [n, m], which sums to 1."""
        return self._compute_transport_plan(x0, x1, _RESULT_TOLERANCE).cpu().numpy()

    def sample_map(self, pi: np.ndarray, batch_size: int, replace: bool = True) -> tuple[np.ndarray, ...]:
        """Returns the rows and columns of `batch_size` entries of `pi`, drawn by NumPy's global generator."""
        entries = np.random.choice(pi.size, batch_size, replace, pi.ravel() / pi.sum())
        return np.divmod(entries, pi.shape[1])

    def _draw_pairs(self, x0: Tensor, x1: Tensor, replace: bool) -> tuple[Tensor, Tensor | None]:
        """Returns indices into x0 and into x1. The latter are None if x1 keeps its order."""
        has_equal_shapes = isinstance(x0, Tensor) and isinstance(x1, Tensor) and x0.shape == x1.shape
        if has_equal_shapes and self.method == "exact":
            return ot_permutation(x0, x1), None
        transport_plan = self._compute_transport_plan(x0, x1, TOLERANCE)
        if has_equal_shapes:
            return sample_pairs(transport_plan), None
        return _draw_unequal_pairs(transport_plan, replace)

    def sample_plan(self, x0: Tensor, x1: Tensor, replace: bool = True) -> tuple[Tensor, Tensor]:
        """Returns both batches, reordered into pairs. Without `replace`, no pair occurs twice."""
        rows, columns = self._draw_pairs(x0, x1, replace)
        return _select(x0, rows), _select(x1, columns)

    def sample_plan_with_labels(
        self, x0: Tensor, x1: Tensor, y0: Labels = None, y1: Labels = None, replace: bool = True
    ) -> tuple:
        """Returns the result of `sample_plan`, followed by each batch's reordered labels."""
        rows, columns = self._draw_pairs(x0, x1, replace)
        for name, labels, points in (("y0", y0, x0), ("y1", y1, x1)):
            if labels is not None and len(labels) != len(points):
                raise ValueError(
                    f"{name} must have one label for each of {len(points)} samples; got {len(labels)}"
                )
        return _select(x0, rows), _select(x1, columns), _select(y0, rows), _select(y1, columns)

    def sample_trajectory(self, X: Tensor) -> np.ndarray:
        """Reorders populations [B, times, ...] so that each row follows the plans between adjacent times."""
        coupling_validation.check_points("X", X)
        if X.ndim < 2:
            raise ValueError(f"X must have shape [B, times, ...]; got {list(X.shape)}")
        populations, index = X.detach().unbind(1), torch.arange(len(X), device=X.device)
        trajectory = [populations[0]]
        for previous, current in itertools.pairwise(populations):
            if self.method == "exact":
                index = ot_permutation(current, previous)[index]
            else:
                index = sample_pairs(self._compute_transport_plan(current, previous, TOLERANCE)[:, index])
            trajectory.append(current[index])
        return torch.stack(trajectory, dim=1).cpu().numpy()


def wasserstein(
    x0: Tensor, x1: Tensor, method: str | None = None, reg: float = 0.05, power: int = 2, **kwargs: object
) -> float:
    """Computes the Wasserstein distance between two uniformly weighted point clouds.

    Args:
        x0: [n, ...] points.
        x1: [m, ...] points of the same dimension.
        method: "exact" (or None), or "sinkhorn" for the transport cost of the entropic plan.
        reg: The entropic regularization.
        power: The order of the distance, 1 or 2.

    Returns:
        The distance.

    Raises:
        ValueError: If a batch is empty, not finite or above 16,384 points, or an option is invalid.
        TypeError: If any other keyword is given.

    >>> from fmkernels.dropin.torchcfm import wasserstein
    >>> wasserstein(torch.tensor([0.0, 10.0]), torch.tensor([13.0, 3.0]))
    3.0
    """
    if kwargs:
        raise TypeError(f"wasserstein does not support {', '.join(kwargs)}")
    if power not in (1, 2):
        raise ValueError(f"power must be 1 or 2; got {power!r}")
    if method is not None:
        _check_method(method, ("exact", "sinkhorn"))
    x0, x1 = map(costs.to_float64, _validate_batches(x0, x1))
    if method == "sinkhorn":
        validate_number("reg", reg, 0, strict=True)
        cost = costs.compute_squared_distances(x0, x1) ** (power / 2)
        total_cost = (compute_entropic_plan(cost, reg, _RESULT_TOLERANCE, MAX_ITERATIONS) * cost).sum()
    else:
        rows, columns, masses = _solve_exact_transport(x0, x1, power)
        total_cost = (x0[rows] - x1[columns]).norm(dim=1).cpu() ** power @ masses
    return total_cost.item() ** (1 / power)
