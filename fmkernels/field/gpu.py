"""The posterior's forward pass on the Triton backend, without synchronization."""

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.backends.triton import mixture as float64_kernel
from fmkernels.field.precision import estimate_logit_scale, is_resolved
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.pairwise import MAX_TRITON_MEAN_DIMENSION, reduce_pairwise


def compute_posterior(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, tolerance: float, for_density: bool
) -> tuple[Tensor, Tensor]:
    """Runs the pairwise reduction on all rows, and a float64 kernel on those that it did not resolve."""
    inputs, has_float64_result = (x, data, alpha, variance), tolerance < torch.finfo(torch.float32).eps
    if x.shape[1] <= float64_kernel.MAX_UNROLLED_DIMENSION:
        outputs = x.new_empty(x.shape), x.new_empty(len(x), 1)
        float64_kernel.compute_posterior(inputs, outputs, has_float64_result)
        return outputs

    # Above the kernel's dimension the reduction runs on matmuls, and the float64 kernel is too slow to
    # recompute many rows.
    is_float64 = has_float64_result or x.shape[1] > MAX_TRITON_MEAN_DIMENSION
    dtype = torch.float64 if is_float64 else torch.float32
    center = estimate_center(data).to(dtype)
    centered_x, query_scale = x.addcmul(alpha, center, value=-1), alpha / variance
    queries, norm_weights = centered_x * query_scale, (alpha * query_scale)[:, 0]
    key_norms = (data - center).norm(dim=1)
    bias = key_norms.square() * -0.5
    with backends.use_backend("reference" if is_float64 else "triton"):
        result = reduce_pairwise(PairwiseScores(queries.to(dtype), data, bias, center, norm_weights), "mean")

    center = center.double()
    mean = result.mean + center
    log_sum_exp = result.log_sum_exp[:, None].addcdiv(centered_x.square().sum(1, True), variance, value=-0.5)
    logit_scale = estimate_logit_scale(queries.norm(dim=1), norm_weights, key_norms)
    min_entropy = 1.0 if for_density else result.log_sum_exp - result.maximum
    is_done = is_resolved(logit_scale, dtype, tolerance, min_entropy)
    needs_differences = logit_scale > tolerance / torch.finfo(torch.float64).eps
    pending_first = is_done.view(torch.uint8).argsort(stable=True)
    selection = float64_kernel.RowSelection(pending_first, (~is_done).sum(), center, needs_differences)
    outputs = mean.contiguous(), log_sum_exp
    float64_kernel.compute_posterior(inputs, outputs, has_float64_result, selection)
    return outputs
