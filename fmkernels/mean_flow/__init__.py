"""MeanFlow: trains a model of the average velocity between two times, and samples with it in one step."""

from fmkernels.mean_flow.loss import mean_flow_loss
from fmkernels.mean_flow.sampling import mean_flow_sample, sample_time_pair

__all__ = ["mean_flow_loss", "mean_flow_sample", "sample_time_pair"]
