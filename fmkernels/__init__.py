"""Fused kernels for flow matching."""

from fmkernels import discrete, manifolds, reference
from fmkernels.attention import enable_attention_jvp, scaled_dot_product_attention
from fmkernels.backends import use_backend
from fmkernels.coupling import (
    SemiDiscreteCoupling,
    assign,
    gather_batch,
    ot_permutation,
    sample_pairs,
    sinkhorn_pairs,
    sinkhorn_plan,
)
from fmkernels.field import conditional_velocity, marginal_log_prob, marginal_velocity
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.mean_flow import MeanFlow, mean_flow_loss, mean_flow_sample, sample_time_pair
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import (
    AffinePath,
    BridgePath,
    CosinePath,
    CurvePath,
    LinearPath,
    LinearVPPath,
    PolynomialPath,
    VPPath,
)
from fmkernels.paths.shift import flux_shift, shift_time
from fmkernels.sampling import (
    APG,
    GraphSampler,
    Guidance,
    Inpaint,
    Stepper,
    divergence,
    euler_step,
    log_likelihood,
    sample,
    sde_step,
    time_grid,
)
from fmkernels.training import (
    FlowMatching,
    convert,
    flow_matching_loss,
    fused_flow_matching,
    interpolate,
    regression_loss,
    sample_path,
    sample_time,
    target_velocity,
)

__all__ = [
    "APG",
    "AffinePath",
    "BridgePath",
    "CosinePath",
    "CurvePath",
    "FlowMatching",
    "GeodesicPath",
    "GraphSampler",
    "Guidance",
    "Inpaint",
    "LazyNoise",
    "LinearPath",
    "LinearVPPath",
    "MeanFlow",
    "PolynomialPath",
    "SemiDiscreteCoupling",
    "Stepper",
    "VPPath",
    "assign",
    "conditional_velocity",
    "convert",
    "discrete",
    "divergence",
    "enable_attention_jvp",
    "euler_step",
    "flow_matching_loss",
    "flux_shift",
    "fused_flow_matching",
    "gather_batch",
    "interpolate",
    "lazy_noise",
    "log_likelihood",
    "manifolds",
    "marginal_log_prob",
    "marginal_velocity",
    "mean_flow_loss",
    "mean_flow_sample",
    "ot_permutation",
    "reference",
    "regression_loss",
    "sample",
    "sample_pairs",
    "sample_path",
    "sample_time",
    "sample_time_pair",
    "scaled_dot_product_attention",
    "sde_step",
    "shift_time",
    "sinkhorn_pairs",
    "sinkhorn_plan",
    "target_velocity",
    "time_grid",
    "use_backend",
]
