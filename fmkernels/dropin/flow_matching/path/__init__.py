"""Probability paths."""

from fmkernels.dropin.flow_matching.path.affine import AffineProbPath, CondOTProbPath
from fmkernels.dropin.flow_matching.path.geodesic import GeodesicProbPath
from fmkernels.dropin.flow_matching.path.mixture import MixtureDiscreteProbPath
from fmkernels.dropin.flow_matching.path.path import ProbPath
from fmkernels.dropin.flow_matching.path.path_sample import DiscretePathSample, PathSample

__all__ = [
    "AffineProbPath",
    "CondOTProbPath",
    "DiscretePathSample",
    "GeodesicProbPath",
    "MixtureDiscreteProbPath",
    "PathSample",
    "ProbPath",
]
