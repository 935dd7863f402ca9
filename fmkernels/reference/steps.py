"""The Euler step."""

import torch
from torch import Tensor

from fmkernels.reference.operands import align_coefficient, to_compute_dtype


def euler_step(
    x: Tensor,
    velocity: Tensor,
    dt: Tensor | float,
    *,
    uncond: Tensor | None = None,
    guidance: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if (uncond is None) != (guidance is None):
        raise ValueError("uncond and guidance require each other; give both or neither")
    if uncond is None or guidance is None:
        x, velocity = to_compute_dtype(x, velocity)
    else:
        x, velocity, uncond = to_compute_dtype(x, velocity, uncond)
        velocity = uncond + align_coefficient("guidance", guidance, x) * (velocity - uncond)
    x_next = x + align_coefficient("dt", dt, x) * velocity
    return x_next.to(dtype or x.dtype) if out is None else out.copy_(x_next)
