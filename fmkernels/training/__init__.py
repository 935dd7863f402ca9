"""The training ops: times, interpolation, losses and conversions between prediction types."""

from fmkernels.training.conversion import convert
from fmkernels.training.flow_matching import FlowMatching
from fmkernels.training.interpolation import interpolate, sample_path, target_velocity
from fmkernels.training.losses import flow_matching_loss, fused_flow_matching, regression_loss
from fmkernels.training.times import sample_time

__all__ = [
    "FlowMatching",
    "convert",
    "flow_matching_loss",
    "fused_flow_matching",
    "interpolate",
    "regression_loss",
    "sample_path",
    "sample_time",
    "target_velocity",
]
