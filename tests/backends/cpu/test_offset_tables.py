"""Sliced rows and per-row coefficients, accessed through offset tables, give the bits of dense operands."""

import pytest
import torch

import fmkernels as fm

# Rows that are and are not a multiple of the line size; tiles that are clipped, span several planes, or are
# smaller than a chunk.
SHAPES = [
    (2, 1031, 16),
    (2, 700, 17),
    (3, 301, 31),
    (2, 173, 96),
    (2, 83, 100),
    (3, 17, 511),
    (41, 7, 40),
    (1, 2, 19),
]
pytestmark = [
    pytest.mark.parametrize("shape", SHAPES, ids=str),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
]


def make_sliced_copy(values):
    """A copy of `values` with NaN padding between its rows and between its planes."""
    plane_count, row_count, column_count = values.shape
    padded = torch.full((plane_count, row_count + 1, column_count + 5), torch.nan, dtype=values.dtype)
    return padded[:, :row_count, 2 : column_count + 2].copy_(values)


def make_dense_copy(coefficient, shape):
    return coefficient.view(*coefficient.shape, 1).expand(shape).contiguous()


@pytest.mark.parametrize("copy_tensor", [make_sliced_copy, torch.clone])
@pytest.mark.parametrize("use_lazy_noise", [False, True])
def test_training_ops_match_dense_operands(shape, dtype, copy_tensor, use_lazy_noise):
    pred, data, stored_noise = (torch.randn(shape).to(dtype) for _ in range(3))
    noise = fm.lazy_noise(data) if use_lazy_noise else stored_noise
    t, mask, weight = torch.rand(shape[:2]), torch.rand(shape[:2]) < 0.7, torch.rand(1, 1, shape[2])

    def compute_outputs(pred, data, t, mask, weight):
        pred = pred.detach().requires_grad_()
        outputs = fm.fused_flow_matching(pred, noise, data, t, mask=mask, weight=weight, reduction="sum")
        return *outputs, torch.autograd.grad(outputs[2], pred)[0]

    x_t, target, loss, gradient = compute_outputs(copy_tensor(pred), copy_tensor(data), t, mask, weight)
    expected_x_t, expected_target, expected_loss, expected_gradient = compute_outputs(
        pred, data, make_dense_copy(t, shape), make_dense_copy(mask, shape), weight.expand(shape).contiguous()
    )
    assert torch.equal(x_t, expected_x_t)
    assert torch.equal(target, expected_target)
    assert torch.equal(gradient, expected_gradient)
    torch.testing.assert_close(loss, expected_loss, rtol=3e-7, atol=0)


def test_in_place_step_updates_each_element_once(shape, dtype):
    x, velocity, dt = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype), torch.rand(shape[:2])
    expected = fm.euler_step(x, velocity, make_dense_copy(dt, shape), dtype=dtype)
    state = make_sliced_copy(x)
    fm.euler_step(state, make_sliced_copy(velocity), dt, out=state)
    assert torch.equal(state, expected)
    assert (~state._base.isnan()).sum() == x.numel()
