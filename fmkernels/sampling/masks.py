"""Elements that the solver does not integrate: frozen ones, and those that inpainting knows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fmkernels.model.structure import State, Structure
from fmkernels.ops import validation
from fmkernels.ops.operands import align_left
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.stage import Weight

_NOISE_END_TOLERANCE = 1.001e-3
"""A solve that starts this near the noise end, as the grids of diffusers may, starts from pure noise."""


@dataclass(frozen=True, eq=False)
class Inpaint:
    """The known elements of a sample, for `sample(inpaint=)`.

    Where `mask` is true, each point of the solve is alpha(t) data + beta(t) noise. The noise is the initial
    x, divided by beta at the noise end. A solve that starts after the noise end, as image-to-image does, uses
    the noise for which the path passes through the initial x.

    Args:
        data: The known values, with x's shape. For a tuple or dict state, a container like x, with None (or
            no key) for a tensor that has no known elements.
        mask: Boolean, aligned with x from the left. True selects a known element. For a tuple or dict state,
            one mask for all tensors, or a container like `data`.

    >>> inpaint = fm.Inpaint(torch.full((1, 2), 7.0), torch.tensor([[True, False]]))
    >>> fm.sample(lambda x, t: torch.ones_like(x), torch.zeros(1, 2), steps=4, inpaint=inpaint)
    tensor([[7., 1.]])
    """

    data: State
    mask: State


def split_inpaint(inpaint: Inpaint, structure: Structure) -> list[Inpaint | None]:
    """Returns the `Inpaint` of each leaf, or None for a leaf that lacks data or a mask."""
    if not isinstance(inpaint, Inpaint):
        raise TypeError(f"inpaint must be an Inpaint; got {validation.describe_type(inpaint)}")
    if structure.is_tensor:
        return [inpaint]
    if not isinstance(inpaint.data, (Mapping, tuple, list)):
        raise TypeError(
            f"inpaint.data must be a container like x; got {validation.describe_type(inpaint.data)}"
        )
    leaves = zip(
        structure.broadcast("inpaint.data", inpaint.data), structure.broadcast("inpaint.mask", inpaint.mask)
    )
    return [None if data is None or mask is None else Inpaint(data, mask) for data, mask in leaves]


class InpaintSchedule:
    """The weights of the data and of the initial x in a known element."""

    def __init__(self, flow: Flow, start: float) -> None:
        self._flow = flow
        schedule = flow.get_differentiable_schedule(start)
        self._start_alpha, self._start_beta = schedule.alpha, schedule.beta
        if abs(start - flow.is_reversed) <= _NOISE_END_TOLERANCE:
            noise_end = flow.get_differentiable_schedule(float(flow.is_reversed))
            self._start_alpha, self._start_beta = 0.0, noise_end.beta
        elif flow.get_schedule(start).beta == 0:
            raise ValueError(
                f"inpaint requires an initial x that contains noise; times starts at t={start:g}"
            )

    def get_weights(self, t: float) -> dict[str, Weight]:
        schedule = self._flow.get_differentiable_schedule(t)
        start_weight = schedule.beta / self._start_beta
        data_weight = schedule.alpha - start_weight * self._start_alpha
        return {"inpaint_data_weight": data_weight, "inpaint_start_weight": start_weight}


def check_mask(name: str, mask: Tensor, x_name: str, x: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"{name} must be a boolean tensor; got {validation.describe_type(mask)}")
    validation.check_alignment(name, mask.shape, x_name, x.shape)
    if mask.device != x.device and not (mask.ndim == 0 and mask.is_cpu):
        raise ValueError(f"{name} is on device {mask.device}, but {x_name} is on {x.device}")


def count_unmasked(x: Tensor, masks: list[Tensor]) -> Tensor | int:
    """Returns the number of elements in each sample of `x` that no mask selects: an int, [1] or [B]."""
    element_count = math.prod(x.shape[1:])
    if not masks:
        return element_count
    is_unmasked = ~align_left(masks[0].to(x.device), x)
    for mask in masks[1:]:
        is_unmasked = is_unmasked & ~align_left(mask.to(x.device), x)
    row_count, row_length = math.prod(is_unmasked.shape[:1]), math.prod(is_unmasked.shape[1:])
    counts = is_unmasked.reshape(row_count, row_length).sum(1) * (element_count // max(row_length, 1))
    return counts.to(torch.promote_types(x.dtype, torch.float32))
