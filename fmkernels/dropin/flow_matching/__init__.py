"""The classes of Meta's flow_matching. Put `fmkernels.dropin.` in front of the import."""

from fmkernels.dropin.flow_matching.loss import MixturePathGeneralizedKL
from fmkernels.dropin.flow_matching.path import (
    AffineProbPath,
    CondOTProbPath,
    DiscretePathSample,
    GeodesicProbPath,
    MixtureDiscreteProbPath,
    PathSample,
    ProbPath,
)
from fmkernels.dropin.flow_matching.path.scheduler import (
    CondOTScheduler,
    ConvexScheduler,
    CosineScheduler,
    LinearVPScheduler,
    PolynomialConvexScheduler,
    Scheduler,
    SchedulerOutput,
    ScheduleTransformedModel,
    VPScheduler,
)
from fmkernels.dropin.flow_matching.solver import (
    MixtureDiscreteEulerSolver,
    ODESolver,
    RiemannianODESolver,
    Solver,
)
from fmkernels.dropin.flow_matching.utils import ModelWrapper

__all__ = [
    "AffineProbPath",
    "CondOTProbPath",
    "CondOTScheduler",
    "ConvexScheduler",
    "CosineScheduler",
    "DiscretePathSample",
    "GeodesicProbPath",
    "LinearVPScheduler",
    "MixtureDiscreteEulerSolver",
    "MixtureDiscreteProbPath",
    "MixturePathGeneralizedKL",
    "ModelWrapper",
    "ODESolver",
    "PathSample",
    "PolynomialConvexScheduler",
    "ProbPath",
    "RiemannianODESolver",
    "ScheduleTransformedModel",
    "Scheduler",
    "SchedulerOutput",
    "Solver",
    "VPScheduler",
]
