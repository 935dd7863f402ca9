"""Compares the JVP of attention with the textbook formula in float64."""

import math

import torch

import fmkernels as fm


def attend_by_formula(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """softmax(scale Q K^T + mask) V in the inputs' dtype, with 0 in a fully masked row."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    has_key = (scores > -math.inf).any(-1, keepdim=True)
    return scores.where(has_key, 0).softmax(-1).where(has_key, 0).to(value.dtype) @ value


def compute_jvp(attend, inputs, tangents, **options):
    """`inputs` and `tangents` map argument names to tensors. An input may have no tangent."""

    def call(*values):
        return attend(**inputs | dict(zip(tangents, values)), **options)

    return torch.func.jvp(call, tuple(inputs[name] for name in tangents), tuple(tangents.values()))


def to_float64(tensors):
    return {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def make_inputs(query_shape, key_shape=None, value_size=None, dtype=torch.float32):
    """Random (inputs, tangents)."""
    key_shape = key_shape or query_shape
    shapes = {"query": query_shape, "key": key_shape, "value": (*key_shape[:-1], value_size or key_shape[-1])}
    return [{name: torch.randn(shape).to(dtype) for name, shape in shapes.items()} for _ in range(2)]


def assert_jvp_is_accurate(inputs, tangents, **options):
    """Our error is at most twice that of the formula in the same dtype, or a few roundings."""
    actual = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents, **options)
    plain = compute_jvp(attend_by_formula, inputs, tangents, **options)
    expected = compute_jvp(attend_by_formula, to_float64(inputs), to_float64(tangents), **options)
    dtype = inputs["query"].dtype
    min_tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16)
    for actual_value, plain_value, expected_value in zip(actual, plain, expected):
        assert (actual_value.shape, actual_value.dtype) == (expected_value.shape, dtype)
        tolerance = max(2 * compute_relative_error(plain_value, expected_value), min_tolerance)
        assert compute_relative_error(actual_value, expected_value) <= tolerance
    return actual
