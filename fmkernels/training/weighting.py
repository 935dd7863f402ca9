"""The operands of a loss's named weightings."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.formula import Program
from fmkernels.ops import run
from fmkernels.ops.results import Operands
from fmkernels.paths import Path
from fmkernels.paths.base import is_endpoint
from fmkernels.training.loss_options import LossOptions, LossSpec

ADAPTIVE_OFFSET = 0.01


def compute_adaptive_operands(
    build_program: Callable[[LossSpec], Program], loss: LossOptions, operands: Operands
) -> dict[str, Tensor]:
    """Computes MeanFlow's weight 1/(S + 0.01)^power, with a first pass for each sample's detached sum S."""
    sum_spec = LossSpec("sample_sum", loss.spec.penalty, None, loss.spec.has_weight, loss.spec.has_mask)
    with torch.no_grad():
        sums = run(build_program(sum_spec), operands)[0].detach()
    return {"sample_sum": sums, "adaptive_weight": (sums + ADAPTIVE_OFFSET) ** -loss.power}


def compute_noise_level(path: Path, t: Tensor | float, weighting: str) -> Tensor | float:
    """Returns the operand "noise_level". Raises ValueError if `weighting` is infinite at a float `t`."""
    noise_level = path.compute_progress(t)[1]
    if weighting == "sigma_sqrt" and is_endpoint(t) and not noise_level:
        raise ValueError(f"weighting='sigma_sqrt' is infinite at t={t}, where the noise level is 0")
    return noise_level
