"""Classifier-free guidance: its options, and the formulas that a stage fuses."""

from fmkernels.sampling.guidance.options import APG, Guidance

__all__ = ["APG", "Guidance"]
