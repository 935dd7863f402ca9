"""Gradients through each of torch's autograd interfaces."""

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fmkernels as fm


def make_leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def compose_all_ops(ops, pred, noise, data, t, weight):
    """Calls each op, so that each input gets a gradient."""
    x_t = ops.interpolate(noise, data, t, path=fm.LinearPath(0.1).reversed())
    pred = ops.euler_step(pred, x_t, t, uncond=data, guidance=weight)
    x_t, target, loss = ops.fused_flow_matching(pred, noise, data, t, weight=weight, denominator=weight.sum())
    return loss + ops.regression_loss(x_t, target, reduction="sample", mask=data > -1).square().sum()


def make_inputs(dtype=torch.float32):
    tensors = [*(torch.randn(3, 4, 5) for _ in range(3)), torch.rand(3) * 0.8 + 0.1, torch.rand(3, 4)]
    return tuple(x.to(dtype).requires_grad_() for x in tensors)


def assert_close_in_fp32(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_no_input_is_overwritten(backend):
    w = make_leaf(0.5)
    pred = w.tanh()
    fm.regression_loss(pred, torch.zeros(1)).backward()
    assert w.grad.item() == pytest.approx(0.72686, abs=1e-5)
    assert pred == w.tanh()


@pytest.mark.parametrize("grad_outputs", [(2, 5), (1, 1), (2, 2), (1, 3)])
def test_backward_twice(backend, grad_outputs):
    pred = make_leaf(1, 3)
    for _ in range(2):  # The second forward pass assumes the first's grad_output.
        loss = fm.regression_loss(pred, torch.zeros(2))
        first, second = (grad(loss, pred, torch.tensor(float(k)), retain_graph=True)[0] for k in grad_outputs)
        assert [first.tolist(), second.tolist()] == [[k, 3 * k] for k in grad_outputs]
        assert first.data_ptr() != second.data_ptr()


def test_grad_output_may_be_a_vector(backend):
    pred = make_leaf([1], [2])
    loss = fm.regression_loss(pred, torch.zeros(2, 1), reduction="sample")
    assert grad(loss, pred, torch.tensor([0.0, 3.0]), retain_graph=True)[0].tolist() == [[0], [12]]
    assert grad(loss.sum(), pred)[0].tolist() == [[2], [4]]


def test_loss_scale_is_applied_before_rounding(fast_backend):
    pred = torch.full((2**20,), 0.01, dtype=torch.float16, requires_grad=True)
    for _ in range(2):
        (gradient,) = grad(65536 * fm.regression_loss(pred, torch.zeros_like(pred)), pred)
        assert_close(gradient, torch.full_like(pred, 0.00125), rtol=2e-3, atol=0)


def test_gradcheck_in_float64():
    def function(*args):
        return compose_all_ops(fm, *args)

    assert torch.autograd.gradcheck(
        function, make_inputs(torch.float64), check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, make_inputs(torch.float64), fast_mode=True)


@pytest.mark.filterwarnings("ignore:Input #")
def test_gradcheck_on_the_kernels(fast_backend):
    """The loss is quadratic in each input, so central differences are exact even with a large step."""

    def function(pred, noise, data, t, weight):
        return fm.fused_flow_matching(pred, noise, data, t, weight=weight)

    assert torch.autograd.gradcheck(
        function, make_inputs(), eps=0.05, atol=1e-4, rtol=1e-3, check_batched_grad=True
    )


def test_double_backward(backend):
    args = make_inputs()

    def compute_second_order(ops):
        first = grad(compose_all_ops(ops, *args), args, create_graph=True)
        return first, grad(sum(x.sin().sum() for x in first), args)

    assert_close(compute_second_order(fm), compute_second_order(fm.reference), rtol=1e-3, atol=1e-2)


def test_double_backward_of_a_loss_with_a_precomputed_gradient(backend):
    pred = make_leaf(1, 3)
    (first,) = grad(fm.regression_loss(pred, torch.zeros(2)), pred, create_graph=True)
    assert grad(first.square().sum(), pred)[0].tolist() == [2, 6]


def test_forward_mode(backend):
    noise, data, t, one = (torch.tensor([value]) for value in (1.0, 5.0, 0.3, 1.0))
    fm.interpolate(noise, data, t)  # A plan cached without the transform must not be reused under it.
    assert torch.func.jvp(lambda t: fm.interpolate(noise, data, t), (t,), (one,))[1] == 4
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fm.interpolate(noise, data, forward_ad.make_dual(t, one))).tangent == 4


def test_torch_func(backend):
    args = [x.detach() for x in make_inputs()]
    batched = [torch.stack([x, x / 2]) for x in args]
    actual, expected = (
        torch.vmap(torch.func.grad(lambda *a, ops=ops: compose_all_ops(ops, *a), argnums=(0, 3)))(*batched)
        for ops in (fm, fm.reference)
    )
    assert_close_in_fp32(actual, expected)


def test_lazy_noise_is_the_same_under_a_transform(backend):
    data = torch.zeros(3, 50)
    noise = fm.lazy_noise(data)
    transformed_result, _ = torch.func.jvp(lambda data: fm.interpolate(noise, data, 0.0), (data,), (data,))
    assert torch.equal(transformed_result, noise.tensor())
    rows = torch.vmap(lambda row: fm.interpolate(fm.lazy_noise(row), row, 0.0), randomness="different")(data)
    assert rows.unique().numel() == 150


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_noise(backend, reentrant):
    scale, data, t = make_leaf(0.7), torch.randn(3, 20), torch.rand(3)

    def compute_loss(scale):
        noise = fm.lazy_noise(data)
        return fm.flow_matching_loss(scale * fm.interpolate(noise, data, t), noise, data, t)

    gradients = []
    for call in (compute_loss, lambda scale: checkpoint(compute_loss, scale, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with torch.autograd.set_multithreading_enabled(False):  # A forced backend is thread-local.
            call(scale).backward()
        gradients.append(scale.grad)
        scale.grad = None
    assert gradients[0] == gradients[1]


def test_autocast_changes_nothing(backend):
    args = make_inputs()
    with torch.autocast(args[0].device.type, torch.bfloat16):
        transformed_result = compose_all_ops(fm, *args)
    assert transformed_result == compose_all_ops(fm, *args)


def test_write_through_out_increments_the_version(fast_backend):
    weight, x = make_leaf(1, 2), torch.ones(2)
    losses = [(weight * x).sum(), fm.regression_loss(weight, x)]
    fm.euler_step(x, x, 0.5, out=x)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_gradients_pass_through_out(backend):
    velocity, dt = make_leaf(1, 2), make_leaf(0.5, 3)
    state = velocity * 2
    fm.euler_step(state, state, dt, out=state)
    assert [x.tolist() for x in grad(state.sum(), [velocity, dt])] == [[3, 8], [2, 4]]


def test_zero_tensor_grad_output(backend):
    data = make_leaf(1, 2)
    assert not grad(fm.interpolate(torch.zeros(2), data, 0.5).sgn().sum(), data)[0].any()


def test_only_the_inputs_are_saved_for_backward(fast_backend):
    pred, data, t = torch.randn(8, 1000, requires_grad=True), torch.randn(8, 1000), torch.rand(8)
    saved_addresses = []
    noise = fm.lazy_noise(data)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved_addresses.append(x.data_ptr()) or x, lambda x: x
    ):
        fm.flow_matching_loss(pred, noise, data, t)
    assert sorted(saved_addresses) == sorted(x.data_ptr() for x in (pred, data, t, noise.seed))


def test_tangent_of_grad_output_survives_the_precomputed_gradient(backend):
    pred = make_leaf(1, 3)
    loss = fm.regression_loss(pred, torch.zeros(2))
    with forward_ad.dual_level():
        (gradient,) = grad(loss, pred, forward_ad.make_dual(torch.tensor(1.0), torch.tensor(2.0)))
        assert forward_ad.unpack_dual(gradient).tangent.tolist() == [2, 6]


def test_input_whose_data_was_reassigned_is_read_with_its_new_strides(backend):
    pred, target = torch.zeros(2, 2, requires_grad=True), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    loss = fm.regression_loss(pred, target)
    target.data = target.T.contiguous().T
    assert grad(2 * loss, pred)[0].tolist() == [[-1, -2], [-3, -4]]
