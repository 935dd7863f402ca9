"""Compares assignments with SciPy's optimum on float64 squared distances."""

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fmkernels.backends.cpu import library

parametrize_solvers = pytest.mark.parametrize(
    "backend", ["reference", *library.INSTRUCTION_SETS], indirect=True
)


def compute_distances(noise, data):
    rows = [points.reshape(len(points), -1).double().cpu() for points in (data, noise)]
    return torch.from_numpy(cdist(*rows, "sqeuclidean"))


def solve_with_scipy(cost):
    return torch.from_numpy(linear_sum_assignment(cost.double())[1])


def assert_minimum_cost(cost, columns, tolerance=1e-9):
    rows = torch.arange(len(cost))
    assert columns.dtype == torch.int64
    assert torch.equal(columns.cpu().sort().values, rows)
    optimal_costs = cost.double()[rows, solve_with_scipy(cost)]
    assert (cost.double()[rows, columns.cpu()] - optimal_costs).sum() <= tolerance * optimal_costs.abs().sum()


def assert_optimal(noise, data, index):
    assert_minimum_cost(compute_distances(noise, data), index)
