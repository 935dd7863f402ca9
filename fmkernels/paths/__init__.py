"""Paths from noise to data."""

from fmkernels.paths.affine import (
    LINEAR,
    BridgePath,
    CosinePath,
    LinearPath,
    LinearVPPath,
    PolynomialPath,
    VPPath,
)
from fmkernels.paths.base import Path, Schedule, ScheduledPath, check_path
from fmkernels.paths.custom import AffinePath, CurvePath

__all__ = [
    "LINEAR",
    "AffinePath",
    "BridgePath",
    "CosinePath",
    "CurvePath",
    "LinearPath",
    "LinearVPPath",
    "Path",
    "PolynomialPath",
    "Schedule",
    "ScheduledPath",
    "VPPath",
    "check_path",
]
