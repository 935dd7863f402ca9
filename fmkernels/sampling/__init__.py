"""Sampling: a method is a sequence of stages, and one solver runs each stage as a fused pass."""

from fmkernels.sampling.euler import euler_step
from fmkernels.sampling.graphs import GraphSampler
from fmkernels.sampling.grids import time_grid
from fmkernels.sampling.guidance import APG, Guidance
from fmkernels.sampling.likelihood.log_density import log_likelihood
from fmkernels.sampling.likelihood.trace import divergence
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.solve import sample
from fmkernels.sampling.stepper import Stepper
from fmkernels.sampling.stochastic.step import sde_step

__all__ = [
    "APG",
    "GraphSampler",
    "Guidance",
    "Inpaint",
    "Stepper",
    "divergence",
    "euler_step",
    "log_likelihood",
    "sample",
    "sde_step",
    "time_grid",
]
