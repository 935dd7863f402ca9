"""The mixture path of a discrete flow."""

import torch
from torch import Tensor

from fmkernels import discrete
from fmkernels.discrete.validation import check_logits, check_token_range, check_tokens
from fmkernels.dropin.flow_matching.path.path import ProbPath
from fmkernels.dropin.flow_matching.path.path_sample import DiscretePathSample
from fmkernels.dropin.flow_matching.path.scheduler.scheduler import ConvexScheduler, get_path
from fmkernels.dropin.promotion import promote_dtype, to_dtype
from fmkernels.ops import validation
from fmkernels.ops.operands import align_left
from fmkernels.ops.tracing import can_read_values


class MixtureDiscreteProbPath(ProbPath):
    """Each element is x_1's with probability alpha_t, and otherwise x_0's.

    >>> from fmkernels.dropin.flow_matching import CondOTScheduler, MixtureDiscreteProbPath
    >>> x_0, x_1 = torch.tensor([[0], [0]]), torch.tensor([[5], [6]])
    >>> MixtureDiscreteProbPath(CondOTScheduler()).sample(x_0, x_1, torch.tensor([0.0, 1.0])).x_t
    tensor([[0],
            [6]])
    """

    def __init__(self, scheduler: ConvexScheduler) -> None:
        if not isinstance(scheduler, ConvexScheduler):
            raise TypeError(f"scheduler must be a ConvexScheduler; got {validation.describe_type(scheduler)}")
        self.scheduler = scheduler

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> DiscretePathSample:  # type: ignore[override]
        """`x_0` and `x_1` are [B, ...] tensors of any dtype, and `t` is [B]."""
        self.assert_sample_shape(x_0, x_1, t)
        path = get_path(self.scheduler)
        if x_0.dtype is x_1.dtype is torch.int64 and x_0.shape == x_1.shape:
            x_t = discrete.interpolate(x_0, x_1, t, path=path)
        else:
            is_data = discrete.interpolate(0, torch.ones_like(x_1, dtype=torch.uint8), t, path=path)
            x_t = torch.where(is_data.bool(), x_1, x_0)
        return DiscretePathSample(x_1=x_1, x_0=x_0, t=t, x_t=x_t)

    def posterior_to_velocity(self, posterior_logits: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        """Returns the [B, ..., V] rates alpha_t' / (1 - alpha_t) (softmax(logits) - one_hot(x_t))."""
        check_tokens("x_t", x_t)
        check_logits("posterior_logits", posterior_logits, "x_t", x_t)
        if can_read_values(x_t):
            check_token_range("x_t", x_t, posterior_logits.shape[-1])
        posterior, index = posterior_logits.softmax(-1), x_t.long().unsqueeze(-1)
        difference = posterior.scatter_add(-1, index, posterior.new_full(index.shape, -1))
        path, t = get_path(self.scheduler), align_left(t, posterior)
        _, one_minus_alpha, d_alpha, _ = path.to_convex_schedule(path.compute_schedule(t))
        rate = torch.div(d_alpha, one_minus_alpha)
        return to_dtype(rate * difference, promote_dtype(difference, t))
