"""`GraphSampler`, which replays a whole fixed-step solve from a CUDA graph."""

from fmkernels.sampling.graphs.sampler import GraphSampler

__all__ = ["GraphSampler"]
