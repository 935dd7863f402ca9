"""The training ops: times, interpolation, losses and conversions between prediction types."""

from fmkernels.training.conversion import convert
from fmkernels.training.flow_matching import FlowMatching
from fmkernels.training.interpolation import interpolate, sample_path, target_velocity
from fmkernels.training.losses import flow_matching_loss, fused_flow_matching, regression_loss
from fmkernels.training.mean_flow import mean_flow_loss
from fmkernels.training.mean_flow_sampling import mean_flow_sample, sample_time_pair
from fmkernels.training.times import sample_time

__all__ = [
    "FlowMatching",
    "convert",
    "flow_matching_loss",
    "fused_flow_matching",
    "interpolate",
    "mean_flow_loss",
    "mean_flow_sample",
    "regression_loss",
    "sample_path",
    "sample_time",
    "sample_time_pair",
    "target_velocity",
]
