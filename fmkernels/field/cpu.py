"""The posterior's forward pass on the CPU. Each row is computed in the cheapest precision that suffices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels._torch_compat import run_cpu_flash_attention
from fmkernels.field import mixture
from fmkernels.field.precision import estimate_logit_scale, is_resolved
from fmkernels.ops.centering import estimate_center


def _compute_attention(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns softmax(queries keys^T) keys and the log-sum-exp, both in float64."""
    dimension = keys.shape[1]
    if dimension < 16 and keys.dtype == torch.float32:  # Narrower matmuls are not vectorized.
        queries, keys = F.pad(queries, (0, 16 - dimension)), F.pad(keys, (0, 16 - dimension))
    keys = keys[None, None]
    mean, log_sum_exp = run_cpu_flash_attention(queries[None, None], keys, keys, scale=1.0)
    return mean[0, 0, :, :dimension].double(), log_sum_exp[0, 0].double()


def compute_posterior(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, tolerance: float, for_density: bool
) -> tuple[Tensor, Tensor]:
    """Tries attention in float32, then attention in float64, then float64 with a center for each row."""
    center = estimate_center(data).double()
    centered_x, keys = x - alpha * center, data - center
    # With half the squared norm as one more column, a single matmul gives the logits.
    keys = torch.cat([keys, torch.einsum("nd,nd->n", keys, keys)[:, None] / 2], dim=1)
    queries = torch.cat([centered_x, -alpha], dim=1) * (alpha / variance)
    logit_scale = estimate_logit_scale(queries[:, :-1].norm(dim=1), -queries[:, -1], (2 * keys[:, -1]).sqrt())

    mean, log_sum_exp = torch.empty_like(queries), torch.empty_like(logit_scale)
    is_pending = torch.ones_like(logit_scale, dtype=torch.bool)
    for dtype in (torch.float32, torch.float64):
        rows = is_pending & is_resolved(logit_scale, dtype, tolerance, float(for_density))
        if tolerance > torch.finfo(dtype).eps and rows.any():
            mean[rows], log_sum_exp[rows] = _compute_attention(queries[rows].to(dtype), keys.to(dtype))
            entropy = (log_sum_exp - (queries * mean).sum(1)).abs()
            is_pending &= ~(rows & is_resolved(logit_scale, dtype, tolerance, entropy))
    mean = mean[:, :-1] + center
    log_sum_exp = log_sum_exp[:, None] - centered_x.square().sum(1, keepdim=True) / (2 * variance)
    if is_pending.any():
        x, alpha, variance = x[is_pending], alpha[is_pending], variance[is_pending]
        centers = (x / alpha).where(alpha != 0, center)
        mean[is_pending], log_sum_exp[is_pending] = mixture.compute_posterior(
            x, data, alpha, variance, centers
        )
    return mean, log_sum_exp
