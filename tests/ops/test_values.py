"""Known values, including regression tests for the faults of similar kernels."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.accuracy import assert_accurate

REVERSED = fm.LinearPath().reversed()


def make_vector(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def test_direction(backend):
    for t in (0.25, make_vector(0.25), torch.tensor(0.25), make_vector(0.25, dtype=torch.float64)):
        assert [x.item() for x in fm.sample_path(make_vector(1), make_vector(5), t)] == [2, 4]
        assert [x.item() for x in fm.sample_path(make_vector(1), make_vector(5), t, path=REVERSED)] == [4, -4]


def test_sigma_min_keeps_noise_at_the_data_endpoint(backend):
    x_t, target = fm.sample_path(make_vector(2), make_vector(5), make_vector(1), path=fm.LinearPath(0.25))
    assert (x_t.item(), target.item()) == (5.5, 3.5)


def test_endpoints_are_exact(backend):
    noise, data = torch.randn(2, 2, 50)
    assert torch.equal(fm.interpolate(noise, data, make_vector(0, 1)), torch.stack([noise[0], data[1]]))
    assert fm.target_velocity(
        make_vector(1, 1, 1), make_vector(3, 3, 3), make_vector(0, 0.5, 1)
    ).tolist() == [2, 2, 2]


def test_times_align_from_the_left(backend):
    assert fm.interpolate(torch.zeros(2, 2), torch.ones(2, 2), make_vector(0, 0.5)).tolist() == [
        [0, 0],
        [0.5, 0.5],
    ]
    zeros, ones, t = torch.zeros(3, 3, 3), torch.ones(3, 3, 3), torch.rand(3, 3)
    assert torch.equal(fm.interpolate(zeros, ones, t), t[:, :, None] * ones)
    assert torch.equal(fm.interpolate(zeros, ones, t[:, None]), t[:, None] * ones)


def test_time_is_not_rounded_to_the_data_dtype(backend):
    zero, one = make_vector(0, dtype=torch.bfloat16), make_vector(1, dtype=torch.bfloat16)
    for t in (0.999, make_vector(0.999)):
        assert fm.interpolate(zero, one, t, path=REVERSED).item() == pytest.approx(0.001, rel=2**-8)
    assert fm.interpolate(zero, one, 0.999, path=REVERSED, dtype=torch.float32) == make_vector(0.001)


def test_result_dtypes(backend):
    a, b = torch.randn(4, 3).bfloat16(), torch.randn(4, 3).half()
    assert [x.dtype for x in fm.fused_flow_matching(b, b, a, 0.5)] == [
        torch.bfloat16,
        torch.float32,
        torch.float32,
    ]
    assert fm.interpolate(b, a, 0.5, dtype=torch.float16).dtype == torch.float16
    assert fm.euler_step(a, a, 0.5).dtype == torch.float32
    assert fm.euler_step(a, a, 0.5, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_float64_stays_float64():
    noise, data, t = (
        make_vector(1, dtype=torch.float64),
        make_vector(1 + 2**-40, dtype=torch.float64),
        make_vector(0.5),
    )
    x_t, target, loss = fm.fused_flow_matching(make_vector(0), noise, data, t)
    assert (x_t.item(), target.item(), loss.item()) == (1 + 2**-41, 2**-40, 2**-80)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(backend, dtype):
    values_16_bit = (
        torch.arange(-(2**15), 2**15, 13 if backend == "triton" else 1).to(torch.int16).view(dtype)
    )
    zero_tolerance = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(
        fm.euler_step(values_16_bit, torch.zeros_like(values_16_bit), 0.0),
        values_16_bit.float(),
        **zero_tolerance,
    )
    ties = (
        values_16_bit[:-1].double() / 2 + values_16_bit.view(torch.int16).add(1).view(dtype)[:-1].double() / 2
    ).float()
    payload_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    values_fp32 = torch.cat(
        [ties, ties.nextafter(torch.zeros(())), make_vector(65519.9, 65520, 3.4e38), payload_nan]
    )
    assert_close(
        fm.euler_step(values_fp32, torch.zeros_like(values_fp32), 0.0, dtype=dtype),
        values_fp32.to(dtype),
        **zero_tolerance,
    )


def test_reductions(backend):
    pred, zeros = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.zeros(2, 2)
    options = {"weight": make_vector(2, 1), "mask": torch.tensor([[True, True], [False, True]])}
    actual = {
        name: fm.regression_loss(pred, zeros, reduction=name, **options).tolist()
        for name in ("sum", "sample", "none")
    }
    assert actual == {"sum": 26, "sample": [5, 16], "none": [[2, 8], [0, 16]]}
    assert fm.regression_loss(pred, zeros, **options) == make_vector(26) / 3
    assert fm.regression_loss(pred, zeros, mask=torch.tensor([False, True]), weight=2) == 25
    assert fm.regression_loss(pred, zeros, mask=True) == 7.5
    assert fm.regression_loss(pred, zeros, mask=False) == 0


@pytest.mark.parametrize("denominator", [lambda: 4, lambda: torch.tensor(4), lambda: make_vector(4)])
def test_micro_batch_losses_sum_to_the_full_mean(backend, denominator):
    parts = [
        fm.regression_loss(x, torch.zeros_like(x), denominator=denominator())
        for x in (make_vector(2), make_vector(1, 1, 1))
    ]
    assert sum(parts).item() == 1.75


def test_fp16_sums_do_not_overflow(backend):
    assert fm.regression_loss(make_vector(300, 0, 0, 0, dtype=torch.float16), torch.zeros(4).half()) == 22500


def test_masked_nan_reaches_no_value_or_gradient(backend):
    pred, weight = make_vector(1, torch.nan).requires_grad_(), make_vector(1, torch.inf).requires_grad_()
    data, t = make_vector(0, torch.nan).requires_grad_(), make_vector(0.5, 0.5).requires_grad_()
    loss = fm.flow_matching_loss(
        pred, make_vector(0, torch.inf), data, t, weight=weight, mask=torch.tensor([True, False])
    )
    assert loss == 1
    gradients = torch.autograd.grad(loss, [pred, data, weight, t])
    assert [x.tolist() for x in gradients] == [[2, 0], [-2, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize("reduction", ["mean", "sample"])
def test_all_false_mask(backend, reduction):
    pred = torch.randn(2, 3, requires_grad=True)
    loss = fm.regression_loss(
        pred, torch.zeros(2, 3), mask=torch.zeros(2, dtype=torch.bool), reduction=reduction
    )
    assert not loss.any()
    assert not torch.autograd.grad(loss.sum(), pred)[0].any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0,)])
def test_empty_tensors(backend, shape):
    data, pred = torch.zeros(shape), torch.zeros(shape, requires_grad=True)
    x_t, target, loss = fm.fused_flow_matching(pred, fm.lazy_noise(data), data, torch.rand(shape[0]))
    assert x_t.shape == target.shape == torch.autograd.grad(loss, pred)[0].shape == shape
    assert loss == 0
    assert fm.regression_loss(pred, data, reduction="sample").tolist() == [0] * shape[0]
    assert fm.euler_step(data, data, 0.1).shape == shape


def test_zero_dimensional_tensors(backend):
    noise = fm.lazy_noise(torch.tensor(0.0))
    assert fm.interpolate(noise, torch.tensor(0.0), torch.tensor(0.0)) == noise.tensor()
    assert fm.flow_matching_loss(torch.tensor(1.0), torch.tensor(1.0), torch.tensor(5.0), 0.5) == 9


def test_a_lazily_negated_view_is_read_as_negative(backend):
    plain = torch.randn(5, dtype=torch.complex64)
    assert torch.equal(fm.euler_step(plain.imag, torch.zeros(5), 1.0), plain.imag)
    assert torch.equal(fm.euler_step(plain.conj().imag, torch.zeros(5), 1.0), -plain.imag)


def test_results_keep_the_layout(fast_backend):
    data = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert fm.interpolate(fm.lazy_noise(data), data, 0.5).stride() == data.stride()


def test_guidance_is_accurate_when_the_predictions_nearly_agree(backend):
    x, uncond = torch.zeros(500), torch.randn(500)
    arguments = (x, uncond + 1e-3 * torch.randn(500), uncond)
    actual, plain, exact = (
        ops.euler_step(a.to(dtype), b.to(dtype), 1.0, uncond=c.to(dtype), guidance=30.0)
        for ops, dtype in [(fm, torch.float32), (fm.reference, torch.float32), (fm.reference, torch.float64)]
        for a, b, c in [arguments]
    )
    assert_accurate(actual, plain, exact)


def test_out_may_alias_or_interleave_with_an_input(backend):
    interleaved = torch.randn(4, 2, 70)
    x, out = interleaved.unbind(1)
    expected = x + 0.5 * x
    assert torch.equal(fm.euler_step(x, x, 0.5, out=out), expected)
    assert torch.equal(fm.euler_step(x, x, 0.5, out=x), expected)


def test_a_loop_of_steps_does_not_drift_in_bf16(fast_backend):
    for steps in (50, 250):
        x = make_vector(4, dtype=torch.bfloat16)
        for _ in range(steps):
            x = fm.euler_step(x, make_vector(1, dtype=torch.bfloat16), 1 / steps)
        assert x.item() == pytest.approx(5, abs=1e-4)
