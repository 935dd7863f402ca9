"""Cached launches, flat indexing and the reduction of partial sums, on Triton's backend only."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends.triton.reduction import PartialsReduction
from fmkernels.backends.triton.source import compute_magic_divisor
from tests.conftest import force_backend


@pytest.fixture(autouse=True)
def triton_backend():
    with force_backend("triton"):
        yield


@given(st.sampled_from([32, 64]), st.data())
def test_magic_division_is_exact(bit_count, data):
    limit = 2 ** (bit_count - 1) - 1
    divisor = data.draw(st.integers(1, 20) | st.integers(1, limit))
    multiplier, shift = compute_magic_divisor(divisor, bit_count)
    assert -limit - 1 <= multiplier <= limit
    last_multiple = limit // divisor * divisor
    for index in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, limit):
        assert ((index * (multiplier % 2**bit_count) >> bit_count) + index) >> shift == index // divisor


def test_cached_kernel_never_serves_another_alignment_or_dtype():
    for dtype in (torch.bfloat16, torch.float16):
        buffers = torch.randn(2, 4104).to(dtype)
        for x_offset, velocity_offset in [(0, 0), (1, 0), (0, 3), (8, 8), (1, 0), (0, 3)]:
            x, velocity = buffers[0, x_offset:][:4096], buffers[1, velocity_offset:][:4096]
            assert torch.equal(fm.euler_step(x, velocity, 0.5), x.float() + 0.5 * velocity.float())


@pytest.mark.parametrize("seed", [0, 1, 16, 2**32, 2**63 - 1, -5])
def test_any_64_bit_seed_gives_the_reference_noise(seed):
    data = torch.zeros(3, 50)
    noise = fm.lazy_noise(data, seed=seed)
    values = noise.tensor()
    assert torch.equal(fm.interpolate(noise, data, 0.0), values)
    with fm.use_backend("reference"):
        assert_close(values, noise.tensor(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "width"),
    [((3, 1371), None), ((3, 2051), None), ((3, 2056), None), ((1500, 3), None), ((7, 50, 32), 14)],
)
@pytest.mark.parametrize("grad_output", [1.0, 3.0])
def test_full_and_partial_blocks_of_unaligned_rows(shape, width, grad_output, monkeypatch):
    monkeypatch.setattr("fmkernels.backends.triton.codegen.MAX_LOOPING_PROGRAMS", 2)
    pred, data = (torch.randn(shape).half()[..., :width] for _ in range(2))
    noise, t = fm.lazy_noise(data), torch.rand(len(data))

    def compute_results(ops):
        loss = ops.flow_matching_loss(pred.requires_grad_(), noise, data, t, weight=t, reduction="sum")
        return ops.interpolate(noise, data, t), loss, torch.autograd.grad(grad_output * loss, pred)[0]

    assert_close(compute_results(fm), compute_results(fm.reference))


@pytest.mark.parametrize(("total_count", "partial_count"), [(1, 3), (70, 32), (3, 33), (2, 9000)])
def test_partial_sums_are_added_in_float64(total_count, partial_count):
    totals = torch.empty(total_count)
    reduction = PartialsReduction(total_count, partial_count, total_count > 1, totals.device)
    partials = reduction.allocate_partials().view(total_count, -1).fill_(1)
    partials[:, 0], partials[:, -1] = 2.0**40, -(2.0**40)
    partials[:, 1] = torch.arange(total_count)
    reduction.reduce(partials, totals, 2)
    assert totals.tolist() == [(partial_count - 3 + row) / 2 for row in range(total_count)]


def test_coefficient_of_long_rows_may_skip_an_axis():
    x, dt = torch.ones(2, 2, 3, 2050), torch.rand(2, 1, 3)
    assert torch.equal(fm.euler_step(0 * x, x, dt), dt[..., None] * x)
