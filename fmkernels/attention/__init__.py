"""Attention with a forward-mode derivative that does not store the scores."""

from fmkernels.attention.functional import scaled_dot_product_attention
from fmkernels.attention.mode import enable_attention_jvp

__all__ = ["enable_attention_jvp", "scaled_dot_product_attention"]
