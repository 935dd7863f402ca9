"""Couplings, which pair noise with data by optimal transport."""

from fmkernels.coupling.distributed import gather_batch
from fmkernels.coupling.exact import assign, ot_permutation
from fmkernels.coupling.semidiscrete import SemiDiscreteCoupling
from fmkernels.coupling.sinkhorn import sample_pairs, sinkhorn_pairs, sinkhorn_plan

__all__ = [
    "SemiDiscreteCoupling",
    "assign",
    "gather_batch",
    "ot_permutation",
    "sample_pairs",
    "sinkhorn_pairs",
    "sinkhorn_plan",
]
