"""Runs a program on tensors: validation, autograd, torch.compile and the choice of backend."""

from fmkernels.ops.dispatch import run

__all__ = ["run"]
