"""The names of the marginal ops, and their dense float64 reference."""

import torch

import fmkernels as fm

MARGINALS = ["marginal_velocity", "marginal_log_prob"]


def compute_float64_reference(name, x, data, t, **options):
    t = t.double() if isinstance(t, torch.Tensor) else t
    return getattr(fm.reference, name)(x.double(), data.double(), t, **options)
