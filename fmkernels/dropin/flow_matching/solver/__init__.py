"""flow_matching's solvers."""

from fmkernels.dropin.flow_matching.solver.discrete_solver import MixtureDiscreteEulerSolver
from fmkernels.dropin.flow_matching.solver.ode_solver import ODESolver
from fmkernels.dropin.flow_matching.solver.riemannian_ode_solver import RiemannianODESolver
from fmkernels.dropin.flow_matching.solver.solver import Solver

__all__ = ["MixtureDiscreteEulerSolver", "ODESolver", "RiemannianODESolver", "Solver"]
