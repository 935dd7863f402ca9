"""Helpers for models, shapes and gradients."""

from fmkernels.dropin.flow_matching.utils.categorical_sampler import categorical
from fmkernels.dropin.flow_matching.utils.model_wrapper import ModelWrapper
from fmkernels.dropin.flow_matching.utils.utils import expand_tensor_like, gradient, unsqueeze_to_match

__all__ = [
    "ModelWrapper",
    "categorical",
    "expand_tensor_like",
    "gradient",
    "unsqueeze_to_match",
]
