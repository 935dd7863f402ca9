"""Sizes that overflow 32-bit offsets, grids or fp32 sums, and sums that must be bitwise reproducible."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm


def test_more_than_2_to_the_31_elements(fast_backend):
    noise, data = (torch.full((1, 2**20), value, dtype=torch.bfloat16).expand(2049, -1) for value in (0, 2))
    x_t = fm.interpolate(noise, data, torch.full((2049,), 0.5))
    assert (x_t[-1] == 1).all()
    x_t[-1] = 2050
    assert fm.regression_loss(x_t, data, reduction="sample")[-2:].tolist() == [
        1,
        (x_t[-1, 0].item() - 2) ** 2,
    ]


def test_offsets_past_2_to_the_31(backend):
    """Only two rows of the buffer are touched, so it takes no memory."""
    rows = torch.empty(2**31 + 2**20, dtype=torch.bfloat16).as_strided((2, 64), (2**31 + 64, 1))
    rows.copy_(torch.arange(128).view(2, 64))
    fm.euler_step(rows, rows, 1.0, out=rows)
    assert rows.flatten().tolist() == list(range(0, 256, 2))


@pytest.mark.parametrize("shape", [(70_000, 2), (1, 2**27)])
def test_many_rows_and_one_long_row(fast_backend, shape):
    data = torch.full(shape, 2.0, dtype=torch.bfloat16)
    data[-1, -1] = 4
    t = torch.rand(shape[0])
    x_t = fm.interpolate(torch.zeros_like(data), data, t)
    assert torch.equal(x_t[:, -2:], (t[:, None] * data[:, -2:]).bfloat16())
    assert_close(
        fm.regression_loss(data, data[:1, :1].expand(shape), reduction="sample")[-1].item(), 4 / shape[1]
    )


def test_long_sum_loses_no_precision(fast_backend):
    ones = torch.ones(2**25 + 3, dtype=torch.bfloat16)
    assert fm.regression_loss(ones, torch.zeros_like(ones)).item() == pytest.approx(1, abs=2e-7)
    assert fm.regression_loss(ones[3:], torch.zeros_like(ones[3:])) == 1


def test_sums_are_the_same_at_any_thread_count(fast_backend):
    pred, data, t = torch.randn(9, 50_001), torch.randn(9, 50_001), torch.rand(9)
    noise, thread_count, losses = fm.lazy_noise(data), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            losses.append(
                [fm.flow_matching_loss(pred, noise, data, t, reduction=r).tolist() for r in ("sum", "sample")]
            )
    finally:
        torch.set_num_threads(thread_count)
    assert all(loss == losses[0] for loss in losses)


@pytest.mark.parametrize("shape", [(3,), (100,), (700,), (20, 33), (3072,), (9001,)])
def test_a_sample_has_the_same_loss_in_any_batch(backend, shape):
    if backend == "reference":
        pytest.skip("only the kernels guarantee a summation order")
    pred = torch.randn(3, *reversed(shape)).permute(0, *range(len(shape), 0, -1))
    noise, data, t = *torch.randn(2, 3, *shape), torch.rand(3)

    def compute_losses(rows):
        return fm.flow_matching_loss(
            pred[rows], noise[rows], data[rows], t[rows], weight=t[rows], reduction="sample"
        )

    assert torch.equal(
        compute_losses(slice(None)), torch.cat([compute_losses(slice(0, 1)), compute_losses(slice(1, 3))])
    )
