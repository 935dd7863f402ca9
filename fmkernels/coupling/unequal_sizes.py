"""Exact transport between uniform distributions of unequal size, which is no assignment problem."""

import numpy as np


def solve_transport(cost: np.ndarray) -> np.ndarray:
    """Returns an optimal plan for float64 costs [n, m]. It sums to 1.

    POT is optional, because it has to be compiled on installation. SciPy reaches the same optimum, slowly.
    """
    row_count, column_count = cost.shape
    # Both solvers have absolute tolerances. These shifts and this scale leave the optimal plan unchanged.
    cost = cost - cost.min(1, keepdims=True)
    cost -= cost.min(0)
    cost /= cost.max() or 1
    # Integer supplies and demands make every flow an integer, which the solvers compute exactly.
    supplies, demands = np.full(row_count, float(column_count)), np.full(column_count, float(row_count))
    try:
        from ot import emd
    except ModuleNotFoundError:
        return _solve_linear_program(cost, supplies, demands) / cost.size
    return emd(supplies, demands, cost, numItermax=2**62) / cost.size


def _solve_linear_program(cost: np.ndarray, supplies: np.ndarray, demands: np.ndarray) -> np.ndarray:
    from scipy import optimize, sparse

    row_sums = sparse.kron(sparse.eye_array(len(supplies)), np.ones((1, len(demands))))
    column_sums = sparse.kron(np.ones((1, len(supplies))), sparse.eye_array(len(demands)))
    result = optimize.linprog(
        cost.ravel() * 1e6,  # This scale puts the solver's tolerance of 1e-7 near the costs' rounding error.
        A_eq=sparse.vstack([row_sums, column_sums]),
        b_eq=np.concatenate([supplies, demands]),
        options={"presolve": False},
    )
    if not result.success:
        raise RuntimeError(f"SciPy could not solve the transport problem ({result.message}); install POT")
    return result.x.round().reshape(cost.shape)
