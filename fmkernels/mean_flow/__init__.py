"""MeanFlow: trains a model of the average velocity between two times, and samples with it in one step."""

from fmkernels.mean_flow.loss import mean_flow_loss
from fmkernels.mean_flow.objective import MeanFlow
from fmkernels.mean_flow.sampling import mean_flow_sample
from fmkernels.mean_flow.times import sample_time_pair

__all__ = ["MeanFlow", "mean_flow_loss", "mean_flow_sample", "sample_time_pair"]
