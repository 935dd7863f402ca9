"""Discrete flows over tokens, on a mixture path: each token is the data's with probability kappa(t)."""

from fmkernels.discrete.loop import sample
from fmkernels.discrete.steps import euler_step
from fmkernels.discrete.training import generalized_kl_loss, interpolate

__all__ = ["euler_step", "generalized_kl_loss", "interpolate", "sample"]
