"""The textbook formulas in plain PyTorch, with the same signatures as the fused ops.

Apart from `sample`, they share no arithmetic with the kernels, so tests and `python -m fmkernels check`
can compare the kernels with them. Pass float64 tensors for a float64 result.
"""

from fmkernels.reference import discrete
from fmkernels.reference.coupling import assign, ot_permutation, sinkhorn_pairs
from fmkernels.reference.field import conditional_velocity, marginal_log_prob, marginal_velocity
from fmkernels.reference.interpolation import convert, interpolate, sample_path, target_velocity
from fmkernels.reference.losses import flow_matching_loss, fused_flow_matching, regression_loss
from fmkernels.reference.mean_flow import mean_flow_loss, mean_flow_sample, scaled_dot_product_attention
from fmkernels.reference.sampling import sample, sde_step
from fmkernels.reference.steps import euler_step

__all__ = [
    "assign",
    "conditional_velocity",
    "convert",
    "discrete",
    "euler_step",
    "flow_matching_loss",
    "fused_flow_matching",
    "interpolate",
    "marginal_log_prob",
    "marginal_velocity",
    "mean_flow_loss",
    "mean_flow_sample",
    "ot_permutation",
    "regression_loss",
    "sample",
    "sample_path",
    "scaled_dot_product_attention",
    "sde_step",
    "sinkhorn_pairs",
    "target_velocity",
]
