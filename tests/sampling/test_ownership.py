"""Who may write the state, the time tensor and a model's output."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.ops import run
from fmkernels.sampling.stage_program import build_residual_program
from tests.sampling.models import METHODS, RecordingModel, sine_model

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MODES = [torch.no_grad, torch.inference_mode]


def zero_model(x, t):
    return torch.zeros_like(x)


def finish(stepper, model=zero_model):
    while not stepper.done:
        stepper.step(model(stepper.x, torch.tensor([stepper.t])))
    return stepper.x


@pytest.mark.parametrize("steps", [4, 100])
@pytest.mark.parametrize("uncond", ["model", "first"])
@pytest.mark.parametrize("mode", MODES)
def test_model_may_write_t(steps, uncond, mode):
    def model(x, t):
        t *= 1000
        return t[:, None] / 1000

    with mode():
        actual = fm.sample(
            model, torch.zeros(3, 1), steps=steps, guidance=3.0, uncond=model if uncond == "model" else uncond
        )
    assert_close(actual, torch.full((3, 1), (steps - 1) / (2 * steps)))


@pytest.mark.parametrize("method", ["euler", "heun", "dopri5"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("first_time", [0.0, 0.4])
def test_model_that_writes_x_raises_and_leaves_input_intact(method, dtype, mode, first_time):
    def model(x, t):
        return torch.zeros_like(x.mul_(0.5) if t[0] >= first_time else x)

    with mode():
        x = torch.ones(1, 2, dtype=dtype)
        with pytest.raises(ValueError, match="x was modified in place by the model"):
            fm.sample(model, x, steps=4, method=method)
    assert x.tolist() == [[1, 1]]


def test_model_that_writes_x_gets_copy_under_transform():
    x = torch.ones(3, 1, 2)
    actual = torch.vmap(lambda x: fm.sample(lambda x, t: 0 * x.mul_(0.5), x, steps=4))(x)
    assert (actual == 1).all() and (x == 1).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_callback_edit_is_applied(method, dtype, mode):
    def callback(index, t, x):
        if index == 1:
            x.data[0].zero_()

    with mode():
        x = torch.ones(2, 2, dtype=dtype)
        states = fm.sample(zero_model, x, steps=5, method=method, callback=callback, trajectory=True)
    expected = torch.ones_like(states)
    expected[2:, 0] = 0
    assert_close(states, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("call_count", [0, 1, 2, 3])
def test_stepper_assignment_is_applied(method, dtype, call_count):
    stepper = fm.Stepper(torch.ones(1, 2, dtype=dtype), steps=6, method=method)
    for _ in range(call_count):
        stepper.step(torch.zeros_like(stepper.x))
    stepper.x = stepper.x + 10
    assert_close(stepper.state, torch.full((1, 2), 11.0))
    assert_close(finish(stepper), torch.full((1, 2), 11, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("mode", MODES)
def test_stepper_accepts_inplace_edit_only_between_steps(dtype, mode):
    with mode():
        x = torch.ones(1, 2, dtype=dtype)
        stepper = fm.Stepper(x, steps=3, method="heun")
        for _ in range(2):
            stepper.x.add_(5)
            for _ in range(2):
                stepper.step(torch.zeros_like(x))
        assert stepper.x.tolist() == [[11, 11]] and x.tolist() == [[1, 1]]
        stepper.step(x)
        stepper.x.zero_()
        with pytest.raises(ValueError, match="x was modified in place within a step"):
            stepper.step(x)


@pytest.mark.parametrize("method", ["euler", "midpoint", "unipc"])
def test_unedited_elements_keep_fp32_state(method):
    x = torch.full((1, 2), 4, dtype=torch.bfloat16)
    actual = fm.sample(
        lambda x, t: torch.ones_like(x),
        x,
        steps=250,
        method=method,
        callback=lambda index, t, x: x[:, 0].zero_(),
    )
    assert actual.tolist() == [[0, 5]]


@given(st.sampled_from(DTYPES[1:]), st.sampled_from([1e-6, 1e-3, 1.0, 1e4]), st.sampled_from([0, 1]))
def test_edit_of_one_ulp_is_detected(backend, dtype, magnitude, ulp_offset):
    x = ((magnitude * (1 + torch.rand(200))).view(torch.int32) | 1).view(
        torch.float32
    )  # A tie rounds both ways.
    model_input = (x.to(dtype).view(torch.int16) + ulp_offset).view(dtype)
    (residual,) = run(build_residual_program(dtype), {"x": x, "model_input": model_input})
    is_wrong = model_input + residual != torch.where(x.to(dtype) == model_input, x, model_input)
    # The threshold for fp16's subnormal range is approximate.
    assert is_wrong.float().mean() <= (0.02 if magnitude < torch.finfo(dtype).tiny else 0)


@pytest.mark.parametrize("method", ["euler", "heun"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_gradient_reaches_edit_that_changes_no_value(method, dtype):
    offset = torch.zeros((), requires_grad=True)
    options = {
        "steps": 3,
        "method": method,
        "callback": lambda index, t, x: x.add_(offset),
        "differentiable": True,
    }
    fm.sample(zero_model, torch.ones(1, 2, dtype=dtype), **options).sum().backward()
    assert offset.grad == 6


def test_fixed_step_solve_makes_its_times_once():
    def count_torch_ops(steps):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            fm.sample(lambda x, t: x, torch.zeros(3, 2), steps=steps)
        return sum(event.name in ("aten::fill_", "aten::copy_") for event in profiler.events())

    count_torch_ops(10)
    assert count_torch_ops(10) == count_torch_ops(50) > 0


@pytest.mark.parametrize("batch_size", [1, 7, 5000, 70_000])
def test_time_tensors_are_aligned_and_hold_stage_times(fast_backend, batch_size):
    model = RecordingModel(sine_model)
    fm.sample(model, torch.zeros(batch_size), steps=35, method="midpoint")
    times = model.inputs[1::2]
    assert all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in times)
    assert_close(torch.stack(times), (torch.arange(70) / 70)[:, None].expand(70, batch_size))


@pytest.mark.parametrize("batch_size", [3, 4])
def test_compiled_model_does_not_recompile_for_a_plain_time_tensor(batch_size):
    """A solve passes plain tensors during CUDA graph capture, where a recompilation would fail."""
    torch.compiler.reset()
    model = torch.compile(lambda x, t: x * t[:, None], backend="eager", dynamic=True)
    x = fm.sample(model, torch.ones(batch_size, 2), steps=8)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        assert_close(model(x, torch.ones(batch_size)), x)


def test_result_does_not_require_grad_after_the_model_differentiates_its_input():
    @torch.enable_grad()
    def model(x, t):
        return torch.autograd.grad(x.requires_grad_().sum(), x)[0]

    assert not fm.sample(model, torch.zeros(1, 2), method="dopri5").requires_grad
