"""The tangent of attention against the float64 formula, for each option, dtype and layout."""

import contextlib
import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmkernels as fm
from tests.attention.comparison import (
    assert_jvp_is_accurate,
    attend_by_formula,
    compute_jvp,
    compute_relative_error,
    make_inputs,
    to_float64,
)
from tests.conftest import force_backend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("head_size", [5, 64, 72, 128, 160, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_head_sizes(attention_backend, head_size, dtype):
    inputs = make_inputs((1, 1, 21, head_size), (1, 1, 70, head_size), dtype=dtype)
    is_unsupported = attention_backend == "triton" and head_size * dtype.itemsize > 512
    if is_unsupported:
        with pytest.raises(RuntimeError, match=f"cannot run a {dtype} head of size {head_size}"):
            assert_jvp_is_accurate(*inputs)
    with force_backend(None) if is_unsupported else contextlib.nullcontext():
        assert_jvp_is_accurate(*inputs)


@pytest.mark.parametrize("lengths", [(1, 1), (150, 150), (140, 37), (37, 140), (128, 64)], ids=str)
def test_causal_mask(attention_backend, lengths):
    inputs, tangents = make_inputs((1, 1, lengths[0], 16), (1, 1, lengths[1], 16), dtype=torch.float16)
    assert_jvp_is_accurate(inputs, tangents, is_causal=True)


@pytest.mark.parametrize(
    "names", [["query"], ["key"], ["value"], ["attn_mask"], ["key", "attn_mask"]], ids=str
)
def test_tangents_on_some_inputs(attention_backend, names):
    inputs, tangents = make_inputs((2, 1, 9, 16), (2, 1, 40, 16))
    inputs["attn_mask"], tangents["attn_mask"] = torch.randn(2, 9, 40)
    assert_jvp_is_accurate(inputs, {name: tangents[name] for name in names})


@pytest.mark.parametrize("head_size", [6, 72])
def test_views_of_packed_qkv(attention_backend, head_size):
    packed = torch.randn(2, 2, 35, 3, 2, head_size).bfloat16().permute(0, 3, 1, 4, 2, 5)
    assert_jvp_is_accurate(*(dict(zip(["query", "key", "value"], x)) for x in packed))


@pytest.mark.parametrize(
    ("query_shape", "key_shape"),
    [
        ((9, 8), (11, 8)),
        ((3, 9, 8), (11, 8)),
        ((1, 1, 9, 8), (2, 2, 11, 8)),
        ((2, 2, 1, 9, 8), (2, 1, 11, 8)),
    ],
    ids=str,
)
def test_broadcast_batch_dimensions(attention_backend, query_shape, key_shape):
    inputs, tangents = make_inputs(query_shape, key_shape)
    assert_jvp_is_accurate(inputs | {"attn_mask": torch.rand(9, 11) < 0.8}, tangents)


def test_key_and_value_with_different_group_sizes(attention_backend):
    inputs, tangents = make_inputs((1, 6, 9, 8), (1, 3, 11, 8))
    inputs["value"], tangents["value"] = torch.randn(2, 1, 2, 11, 8)
    assert_jvp_is_accurate(inputs, tangents, enable_gqa=True)


@pytest.mark.parametrize("masked_value", [False, -math.inf, torch.finfo(torch.float32).min])
def test_fully_masked_row_matches_torch(attention_backend, masked_value):
    inputs, tangents = make_inputs((1, 1, 5, 8), (1, 1, 72, 8))
    mask = torch.ones(5, 72, dtype=torch.bool) if masked_value is False else torch.zeros(5, 72)
    mask[1], mask[2, :64], mask[3, 8:] = masked_value, masked_value, masked_value
    actual = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents, attn_mask=mask)
    expected = compute_jvp(fm.reference.scaled_dot_product_attention, inputs, tangents, attn_mask=mask)
    torch.testing.assert_close(actual, expected)


def test_offset_shared_by_key_tangents_costs_no_precision(attention_backend):
    """Softmax cancels the offset, so rounding its products to 16 bits would dominate the error."""
    inputs, tangents = make_inputs((1, 1, 16, 32), (1, 1, 128, 32), dtype=torch.bfloat16)
    tangents["key"] += 100 * torch.randn(32).bfloat16()
    actual = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents)[1]
    expected = compute_jvp(attend_by_formula, to_float64(inputs), to_float64(tangents))[1]
    assert compute_relative_error(actual, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    "shapes", [((0, 2, 4, 8), None), ((1, 2, 0, 8), (1, 2, 3, 8)), ((1, 2, 3, 8), (1, 2, 0, 8))], ids=str
)
def test_empty_inputs(attention_backend, shapes):
    for actual in compute_jvp(fm.scaled_dot_product_attention, *make_inputs(*shapes)):
        assert torch.equal(actual, torch.zeros(shapes[0]))


def test_autocast(attention_backend, device_type):
    inputs, tangents = make_inputs((1, 2, 9, 16))
    inputs["value"], tangents["value"] = inputs["value"].bfloat16(), tangents["value"].bfloat16()
    inputs["attn_mask"] = torch.randn(9, 9)
    with torch.autocast(device_type, torch.bfloat16):
        actual = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents)
    rounded = [{name: x.bfloat16() for name, x in tensors.items()} for tensors in (inputs, tangents)]
    torch.testing.assert_close(actual, assert_jvp_is_accurate(*rounded), rtol=0, atol=0)


def test_float64_and_large_heads_use_torch_ops():
    inputs, tangents = make_inputs((1, 2, 9, 300), dtype=torch.float64)
    actual = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents)
    torch.testing.assert_close(
        actual, compute_jvp(attend_by_formula, inputs, tangents), rtol=1e-12, atol=1e-12
    )


def make_layout(tensor, layout):
    """The same values in other strides. Padding is NaN, so that a read out of bounds changes the result."""
    if layout == "padded":
        padded = torch.full([size + 3 for size in tensor.shape], math.nan, dtype=tensor.dtype)
        return padded[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)
    dimensions = {"contiguous": (0, 0), "heads inner": (1, 2), "length inner": (2, 3)}[layout]
    return tensor.transpose(*dimensions).contiguous().transpose(*dimensions)


@settings(max_examples=int(os.environ.get("FMKERNELS_EXAMPLES", "20")))
@given(data=st.data())
def test_random_options(attention_backend, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(0)
    dtype, batch_size, (head_count, key_head_count) = (
        choose(*DTYPES),
        choose(1, 2),
        choose((1, 1), (2, 2), (2, 1)),
    )
    query_length, key_length, key_size = choose(1, 17, 64, 130), choose(2, 33, 64, 100), choose(8, 20, 40)
    inputs, tangents = make_inputs(
        (batch_size, head_count, query_length, key_size),
        (batch_size, key_head_count, key_length, key_size),
        choose(None, 24),
        dtype,
    )
    for tensors in (inputs, tangents):
        for name in tensors:
            tensors[name] = make_layout(
                tensors[name], choose("contiguous", "heads inner", "padded", "length inner")
            )
    mask_kind = choose(None, "causal", "boolean", "additive")
    mask_shape = (choose(1, batch_size), choose(1, head_count), choose(query_length, 1), key_length)
    if mask_kind in ("boolean", "additive"):
        mask = torch.rand(mask_shape) < 0.7
        mask[..., 0] = True
        inputs["attn_mask"] = (
            mask if mask_kind == "boolean" else torch.randn(mask_shape).where(mask, -math.inf).to(dtype)
        )
    names = choose(["query", "key", "value"], ["query"], ["key", "value"])
    options = {
        "is_causal": mask_kind == "causal",
        "scale": choose(None, 0.3),
        "enable_gqa": key_head_count < head_count,
    }
    assert_jvp_is_accurate(inputs, {name: tangents[name] for name in names}, **options)
