"""Exact transport between uniform distributions of unequal size."""

import sys

import numpy as np
import pytest
import torch

from bench.point_clouds import make_difficult_point_clouds
from fmkernels.coupling.unequal_sizes import solve_transport
from tests.coupling.optimality import compute_distances, solve_with_scipy


@pytest.mark.parametrize("row_count, column_count", [(1, 1), (1, 5), (7, 1), (12, 11), (8, 20)])
@pytest.mark.parametrize("has_pot", [True, False])
def test_matches_assignment_of_repeated_points(row_count, column_count, has_pot, monkeypatch):
    if has_pot:
        pytest.importorskip("ot")
    else:
        monkeypatch.setitem(sys.modules, "ot", None)
    for noise, data in make_difficult_point_clouds(20, 2).values():
        cost = compute_distances(noise[:column_count], data[:row_count])
        plan = solve_transport(cost.numpy())
        np.testing.assert_allclose(plan.sum(1), np.full(row_count, 1 / row_count))
        np.testing.assert_allclose(plan.sum(0), np.full(column_count, 1 / column_count))
        repeated = cost.repeat(column_count, row_count)
        optimum = repeated[torch.arange(len(repeated)), solve_with_scipy(repeated)].mean().item()
        assert (cost.numpy() * plan).sum() == pytest.approx(optimum, rel=1e-9)
