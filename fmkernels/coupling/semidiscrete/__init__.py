"""Semi-discrete optimal transport, from a standard normal to a whole data set."""

from fmkernels.coupling.semidiscrete.module import SemiDiscreteCoupling

__all__ = ["SemiDiscreteCoupling"]
