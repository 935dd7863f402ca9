"""The two representations of an entropic transport problem: a stored cost matrix, or the points alone.

Both have uniform marginals, and are normalized so that each column of the transport plan sums to 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.coupling.conditions import ConditionCost, compute_condition_distances
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.pairwise import reduce_pairwise


class GibbsKernel(NamedTuple):
    """A matrix K as its products in the log domain: log(K exp(v)) and log(K^T exp(u))."""

    multiply: Callable[[Tensor], Tensor]
    multiply_transposed: Callable[[Tensor], Tensor]


class TransportProblem(Protocol):
    shape: tuple[int, int]
    check_interval: int  # Iterations between two evaluations of the marginals' error.

    def get_cost_range(self) -> float:
        """Returns the range of the points' costs, without that of the conditions."""

    def make_initial_potential(self) -> Tensor: ...

    def make_kernel(self, column_potential: Tensor, reg: float) -> tuple[GibbsKernel, Tensor]:
        """Does one iteration, and returns the resulting transport plan and column potential."""


class DenseProblem:
    """A float64 cost matrix [n, m]. After `make_kernel`, an iteration is two matrix-vector products."""

    check_interval = 10

    def __init__(self, cost: Tensor, condition_cost: ConditionCost | None = None) -> None:
        self.cost, self.shape = cost, (cost.shape[0], cost.shape[1])
        minimum, maximum = cost.aminmax()
        self.cost_range, self.buffer = float(maximum - minimum), torch.empty_like(cost)
        if condition_cost is not None:
            features, classes = condition_cost
            self.cost = compute_condition_distances(features).add_(cost)
            self.cost.masked_fill_(classes != classes[:, None], math.inf)

    def get_cost_range(self) -> float:
        return self.cost_range

    def make_initial_potential(self) -> Tensor:
        return self.cost.new_zeros(self.shape[1])

    def compute_plan(
        self, column_potential: Tensor, reg: float, min_exponent: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Does one iteration, and returns the plan and the new potential. The next call reuses the plan."""
        plan = torch.sub(column_potential, self.cost, out=self.buffer)
        # Each row and each column then has an entry of 1, so no sum underflows.
        column_maximum = plan.sub_(plan.amax(1, keepdim=True)).amax(0)
        plan.sub_(column_maximum).div_(reg * math.log(2))
        (plan if min_exponent is None else plan.clamp_(min=min_exponent)).exp2_()
        row_scaling = (self.shape[1] / self.shape[0]) / plan.mv((column_maximum / reg).exp_())
        column_sums = plan.T.mv(row_scaling)
        plan.mul_(row_scaling[:, None]).div_(column_sums)
        return plan, column_potential - column_maximum - reg * column_sums.log()

    def make_kernel(self, column_potential: Tensor, reg: float) -> tuple[GibbsKernel, Tensor]:
        # Subnormal numbers are slow, so the smallest entry is 2^-430.
        matrix, column_potential = self.compute_plan(column_potential, reg, -430)
        transposed = matrix.T
        kernel = GibbsKernel(lambda v: matrix.mv(v.exp()).log_(), lambda u: transposed.mv(u.exp()).log_())
        return kernel, column_potential


class MatrixFreeProblem:
    """Two point clouds [B, D] with the cost -2 <row, column>. An iteration is two pairwise reductions."""

    check_interval = 4

    def __init__(
        self, rows: Tensor, columns: Tensor, dtype: torch.dtype, condition_cost: ConditionCost | None
    ) -> None:
        centering_dtype = torch.promote_types(torch.promote_types(rows.dtype, columns.dtype), dtype)
        self.rows, self.columns = (
            (points.to(centering_dtype) - estimate_center(points)).to(dtype) for points in (rows, columns)
        )
        self.shape, self.point_dimension = (rows.shape[0], columns.shape[0]), rows.shape[1]
        self.classes: Tensor | None = None
        if condition_cost is not None:
            features, self.classes = (
                condition_cost.features.to(self.rows),
                condition_cost.classes.to(rows.device),
            )
            self.rows, self.columns = (torch.cat([x, features], dim=1) for x in (self.rows, self.columns))

    def _compute_point_norms(self) -> list[Tensor]:
        return [x[:, : self.point_dimension].norm(dim=1) for x in (self.rows, self.columns)]

    def get_cost_range(self) -> float:
        """Returns an upper bound."""
        return 4 * math.prod(float(norms.max()) for norms in self._compute_point_norms())

    def estimate_rounding_error(self) -> float:
        """Returns about the largest absolute error of a cost."""
        magnitude = 4 * float(self.rows.norm(dim=1).max()) * float(self.columns.norm(dim=1).max())
        return magnitude * torch.finfo(self.rows.dtype).eps

    def estimate_cost_std(self) -> Tensor:
        """Returns the standard deviation of the costs of isotropic points with these median norms."""
        row_norm, column_norm = (x.sort().values[x.shape[0] // 2] for x in self._compute_point_norms())
        return row_norm * column_norm * (2 / math.sqrt(self.point_dimension))

    def make_initial_potential(self) -> Tensor:
        """The conditions' squared norms complete their products to squared distances."""
        return -self.columns[:, self.point_dimension :].square().sum(1)

    def _compute_soft_transform(
        self, queries: Tensor, keys: Tensor, potential: Tensor, reg: Tensor | float
    ) -> Tensor:
        """Returns the potential of the queries that makes each of their sums in the transport plan 1."""
        scores = PairwiseScores(
            queries * (2 / reg), keys, potential / reg, None, None, self.classes, self.classes
        )
        return reduce_pairwise(scores, "logsumexp").log_sum_exp * -reg

    def update_rows(self, column_potential: Tensor, reg: Tensor | float) -> Tensor:
        return self._compute_soft_transform(self.rows, self.columns, column_potential, reg)

    def update_columns(self, row_potential: Tensor, reg: Tensor | float) -> Tensor:
        return self._compute_soft_transform(self.columns, self.rows, row_potential, reg)

    def make_kernel(self, column_potential: Tensor, reg: float) -> tuple[GibbsKernel, Tensor]:
        row_potential = self.update_rows(column_potential, reg)
        column_potential = self.update_columns(row_potential, reg)
        kernel = GibbsKernel(
            lambda v: (row_potential - self.update_rows(column_potential + reg * v, reg)) / reg,
            lambda u: (column_potential - self.update_columns(row_potential + reg * u, reg)) / reg,
        )
        return kernel, column_potential

    def draw_rows(self, row_potential: Tensor, reg: float, generator: torch.Generator | None) -> Tensor:
        """Draws one row from each column of the transport plan."""
        bias = row_potential / reg + 0 * row_potential.sum()  # One NaN makes every index invalid.
        scores = PairwiseScores(
            self.columns * (2 / reg), self.rows, bias, None, None, self.classes, self.classes
        )
        return reduce_pairwise(scores, "draw", generator).key_index


class SmallProblem(MatrixFreeProblem):
    """This problem stores its costs. For few points on a CPU, a pairwise reduction is mostly overhead."""

    def __init__(
        self, rows: Tensor, columns: Tensor, dtype: torch.dtype, condition_cost: ConditionCost | None
    ) -> None:
        super().__init__(rows, columns, dtype, condition_cost)
        self.cost = (-2 * self.rows.double() @ self.columns.double().T).to(dtype)
        if self.classes is not None:
            self.cost.masked_fill_(self.classes != self.classes[:, None], math.inf)

    def update_rows(self, column_potential: Tensor, reg: Tensor | float) -> Tensor:
        return (column_potential - self.cost).div_(reg).logsumexp(1).mul_(-reg)

    def update_columns(self, row_potential: Tensor, reg: Tensor | float) -> Tensor:
        return (row_potential[:, None] - self.cost).div_(reg).logsumexp(0).mul_(-reg)
