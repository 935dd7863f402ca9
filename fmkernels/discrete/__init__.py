"""Discrete flows over tokens, on a mixture path: each token is the data's with probability kappa(t)."""

import fmkernels.discrete.format_v2  # noqa: F401  The import registers ops that saved programs call.
from fmkernels.discrete.interpolation import interpolate
from fmkernels.discrete.losses import generalized_kl_loss, masked_cross_entropy
from fmkernels.discrete.solve import sample
from fmkernels.discrete.steps import euler_step

__all__ = ["euler_step", "generalized_kl_loss", "interpolate", "masked_cross_entropy", "sample"]
