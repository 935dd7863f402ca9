"""Per-sample sums have the same bits whether the batch is the innermost or the outermost axis in memory."""

import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmkernels as fm

# Batches that are narrower than a vector, one block wide, and split evenly and unevenly. Samples that are
# shorter than a vector, shorter than a chunk, and longer than a tile.
SHAPES = [
    (2, 20011),
    (33, 21, 431),
    (7, 3, 5, 11),
    (128, 3, 700),
    (530, 9, 33),
    (5003, 3),
    (6000, 2, 9),
    (17, 2, 8300),
]


def make_batch_innermost(values, padding=0):
    """A copy whose batch stride is 1, with `padding` NaNs after the last sample."""
    batch_size, *sample_shape = values.shape
    padded = torch.full((*sample_shape, batch_size + padding), torch.nan, dtype=values.dtype)
    return padded.movedim(-1, 0)[:batch_size].copy_(values)


def make_wide_range_values(shape, dtype=torch.float32):
    """Values of many magnitudes, whose sum depends on the order of addition."""
    return (torch.randn(shape) * torch.randn(shape).exp()).to(dtype)


def compute_losses_and_gradients(pred, noise, data, t, weight, mask):
    pred, weight = pred.detach().requires_grad_(), weight.detach().requires_grad_()
    losses = fm.flow_matching_loss(pred, noise, data, t, weight=weight, mask=mask, reduction="sample")
    return losses, *torch.autograd.grad(losses.sum(), [pred, weight])


def assert_layout_is_irrelevant(shape, dtype, is_batch_innermost, padding, mask_rank):
    fields = [make_wide_range_values(shape, dtype) for _ in range(3)]
    t, weight = torch.rand(2, shape[0])
    mask = torch.rand(shape[:mask_rank]) < 0.7 if mask_rank else None
    copies = [
        make_batch_innermost(x, padding) if moved else x for x, moved in zip(fields, is_batch_innermost)
    ]
    actual = compute_losses_and_gradients(*copies, t, weight, mask)
    expected = compute_losses_and_gradients(*fields, t, weight, mask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("mask_rank", [0, 2])
def test_losses_and_gradients_match_contiguous_operands(shape, mask_rank):
    assert_layout_is_irrelevant(shape, torch.float32, [True] * 3, 0, mask_rank)


@settings(max_examples=int(os.environ.get("FMKERNELS_EXAMPLES", "40")))
@given(
    batch_size=st.sampled_from([2, 3, 8, 16, 19, 64, 100, 192, 700]),
    sample_shape=st.lists(st.sampled_from([1, 2, 3, 9, 16, 33, 130, 600]), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    is_batch_innermost=st.lists(st.booleans(), min_size=3, max_size=3).filter(any),
    padding=st.sampled_from([0, 5]),
    mask_rank=st.integers(0, 3),
)
def test_random_layouts_match_contiguous_operands(
    batch_size, sample_shape, dtype, is_batch_innermost, padding, mask_rank
):
    torch.manual_seed(0)
    while batch_size * math.prod(sample_shape) > 300_000:
        sample_shape[sample_shape.index(max(sample_shape))] //= 2
    assert_layout_is_irrelevant((batch_size, *sample_shape), dtype, is_batch_innermost, padding, mask_rank)


@pytest.mark.parametrize("shape", [(33, 21, 431), (530, 9, 33)], ids=str)
def test_sample_loss_is_independent_of_batch_and_thread_count(shape):
    pred, target = (make_batch_innermost(make_wide_range_values(shape)) for _ in range(2))
    slices = [slice(0, 1), slice(1, 4), slice(4, 21), slice(21, None)]
    expected = torch.cat([fm.regression_loss(pred[x], target[x], reduction="sample") for x in slices])
    original_thread_count = torch.get_num_threads()
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            assert torch.equal(fm.regression_loss(pred, target, reduction="sample"), expected)
    finally:
        torch.set_num_threads(original_thread_count)
    exact = (pred.double() - target.double()).square().mean((1, 2))
    torch.testing.assert_close(expected.double(), exact, rtol=3e-7, atol=0)
