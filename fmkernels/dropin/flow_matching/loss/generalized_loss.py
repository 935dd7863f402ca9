"""The generalized KL loss of a discrete flow."""

import torch
from torch import Tensor, nn

from fmkernels import discrete
from fmkernels.dropin.flow_matching.path.mixture import MixtureDiscreteProbPath
from fmkernels.dropin.flow_matching.path.scheduler.scheduler import get_path
from fmkernels.ops import validation


class MixturePathGeneralizedKL(nn.Module):
    """`fmkernels.discrete.generalized_kl_loss` on the schedule of `path`.

    `reduction` is `"mean"`, `"sum"` or `"none"`.
    """

    def __init__(self, path: MixtureDiscreteProbPath, reduction: str = "mean") -> None:
        super().__init__()
        self.path, self.reduction = path, reduction

    def forward(self, logits: Tensor, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        """`logits` is [B, ..., V], `x_1` and `x_t` are [B, ...] tokens, and `t` is [B]."""
        validation.check_option("reduction", self.reduction, ("mean", "sum", "none"))
        path = get_path(self.path.scheduler)
        loss = discrete.generalized_kl_loss(logits, x_1, x_t, t, path=path, reduction=self.reduction)
        return loss.to(torch.result_type(logits, t))
