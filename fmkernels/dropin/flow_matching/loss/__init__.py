"""Loss functions."""

from fmkernels.dropin.flow_matching.loss.generalized_loss import MixturePathGeneralizedKL

__all__ = ["MixturePathGeneralizedKL"]
