import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import fmkernels as fm
from bench.measure import measure_peak_bytes
from fmkernels.ops import dispatch
from tests.sampling.models import (
    FIXED_STEP_METHODS,
    METHODS,
    RecordingModel,
    cosine_model,
    sine_model,
)

DTYPES = [torch.float32, torch.bfloat16]


def test_guided_multistep_solve_matches_reference(backend):
    x, frozen = torch.randn(2, 5).half(), torch.tensor([[True, False, False, True, False]])
    options = {"steps": 3, "method": "unipc", "uncond": cosine_model, "frozen": frozen}
    options["guidance"] = fm.Guidance(2.0, zero_star=True)
    actual = fm.sample(sine_model, x, **options)
    assert_close(actual, fm.reference.sample(sine_model, x.double(), **options).half(), atol=5e-3, rtol=0)


@given(st.sampled_from(METHODS), st.permutations(range(3)), st.sampled_from(["velocity", "data"]))
def test_any_layout_matches_float64(method, order, prediction):
    x = torch.randn(3, 4, 10)[..., ::2].permute(order)
    options = {"times": [0.1, 0.3, 0.4, 0.7], "method": method, "prediction": prediction}
    actual = fm.sample(lambda x, t: sine_model(x, t).contiguous(), x, **options)
    assert_close(actual, fm.sample(sine_model, x.double(), **options).float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_bf16_rounds_only_model_input(method, prediction):
    x, options = torch.randn(3, 8).bfloat16(), {"steps": 5, "method": method, "prediction": prediction}
    options |= {"rtol": 1e-2, "atol": 1e-2} if method == "dopri5" else {}
    fp32_states = fm.sample(lambda x, t: sine_model(x.bfloat16(), t), x.float(), trajectory=True, **options)
    assert torch.equal(fm.sample(sine_model, x, trajectory=True, **options), fp32_states.bfloat16())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_exposed_tensors_are_never_overwritten(method, dtype):
    model, recorded = RecordingModel(sine_model), []
    x = torch.randn(2, 3).to(dtype)
    states = fm.sample(
        model, x, steps=5, method=method, trajectory=True, callback=lambda *args: recorded.append(args)
    )
    assert all(map(torch.equal, model.inputs, model.copies)) and torch.equal(x, model.copies[0])
    assert {(x.dtype, t.dtype, t.shape) for x, t in zip(model.inputs[::2], model.inputs[1::2])} == {
        (dtype, torch.float32, (2,))
    }
    assert [args[:2] for args in recorded] == [(i, (i + 1) / 5) for i in range(5)]
    assert torch.equal(states, torch.stack([x, *(args[2] for args in recorded)]))
    assert torch.equal(states[-1], fm.sample(sine_model, x, steps=5, method=method))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_model_may_return_its_input_or_reuse_buffer(method, dtype):
    x, options = torch.randn(2, 3).to(dtype), {"steps": 5, "method": method}
    buffer = torch.empty_like(x)
    expected = fm.sample(lambda x, t: x.clone(), x, **options)
    assert torch.equal(fm.sample(lambda x, t: x, x, **options), expected)
    assert torch.equal(fm.sample(lambda x, t: buffer.copy_(x), x, **options), expected)


@pytest.mark.parametrize("options", [*({"method": method} for method in METHODS), {"eta": 0.5}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_frozen_tokens_ignore_model_output(options, dtype):
    x, frozen = torch.randn(2, 4, 3).to(dtype), torch.tensor([[True, False, False, True], [False] * 4])
    model = RecordingModel(lambda x, t: sine_model(x, t).masked_fill(frozen[..., None], math.nan))
    torch.manual_seed(1)
    actual = fm.sample(model, x, steps=4, frozen=frozen, **options)
    torch.manual_seed(1)
    unfrozen = fm.sample(sine_model, x, steps=4, **options)
    assert all(torch.equal(recorded[frozen], x[frozen]) for recorded in [*model.inputs[::2], actual])
    assert_close(actual[~frozen], unfrozen[~frozen], atol=0.02 if dtype == torch.bfloat16 else 1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_gradient_matches_finite_differences(method):
    x, weight = torch.randn(2, 3, requires_grad=True), torch.tensor(0.7, requires_grad=True)
    options = {
        "steps": 3,
        "method": method,
        "guidance": fm.Guidance(2.0, rescale=0.5),
        "uncond": cosine_model,
    }

    def compute_sum(x, weight, **extra_options):
        return fm.sample(lambda x, t: weight * sine_model(x, t), x, **options, **extra_options).sum()

    options |= {"rtol": 1e-9, "atol": 1e-9} if method == "dopri5" else {}
    assert not compute_sum(x, weight).requires_grad
    actual = torch.autograd.grad(compute_sum(x, weight, differentiable=True), (x, weight))
    direction, step = torch.randn(2, 3), 1e-6
    upper, lower = (
        compute_sum(x.double() + h * direction.double(), weight.double() + h) for h in (step, -step)
    )
    expected = ((upper - lower) / (2 * step)).item()
    assert ((actual[0] * direction).sum() + actual[1]).item() == pytest.approx(expected, rel=2e-3, abs=1e-3)


def test_later_steps_preserve_saved_tensors():
    weight, gradients = torch.tensor(0.7, requires_grad=True), []
    for finish in (False, True):
        stepper = fm.Stepper(torch.ones(1, 2), steps=6, method="unipc")
        for step in range(6 if finish else 3):
            with torch.set_grad_enabled(step == 2):
                stepper.step(weight * stepper.x.sin())
            recorded_state = stepper.x if step <= 2 else recorded_state  # noqa: F821
        gradients += torch.autograd.grad(recorded_state.sum(), weight)
    assert gradients[0] == gradients[1] != 0


def test_torch_func_and_inference_mode():
    x, options = (
        torch.randn(3, 2, 4),
        {"steps": 3, "method": "unipc", "guidance": 2.0, "uncond": cosine_model},
    )
    expected = torch.stack([fm.sample(sine_model, row, **options) for row in x])
    assert_close(torch.vmap(lambda row: fm.sample(sine_model, row, **options))(x), expected)
    with torch.inference_mode():
        assert torch.equal(fm.sample(sine_model, x[0].clone(), **options), expected[0])
    growth = torch.func.jvp(lambda x: fm.sample(lambda x, t: x, x, steps=2), (x,), (torch.ones_like(x),))[1]
    assert_close(growth, torch.full_like(x, 2.25))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_input(method, shape):
    assert fm.sample(lambda x, t: x, torch.ones(shape), steps=2, method=method).shape == shape


def test_initial_state_accepts_lazy_noise():
    noise = fm.lazy_noise(torch.empty(2, 3))
    assert torch.equal(fm.sample(sine_model, noise, steps=2), fm.sample(sine_model, noise.tensor(), steps=2))


@pytest.mark.parametrize("method", FIXED_STEP_METHODS)
def test_peak_memory_is_independent_of_step_count(method):
    x = torch.randn(4, 3000).bfloat16()
    short_peak, long_peak = (
        measure_peak_bytes(lambda n=n: fm.sample(lambda x, t: x, x, steps=n, method=method), x.device)
        for n in (5, 20)
    )
    assert short_peak == long_peak <= 12 * x.nbytes


@pytest.mark.parametrize("method", FIXED_STEP_METHODS)
def test_stage_allocates_only_model_input(method):
    x = torch.randn(4, 1000).bfloat16()
    stepper = fm.Stepper(x, steps=20, method=method)
    for _ in range(8):
        stepper.step(x)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(8):
            stepper.step(x)
    events = profiler.profiler.kineto_results.events()
    assert [e.nbytes() for e in events if e.name() == "[memory]" and e.nbytes() > 0] == [x.nbytes] * 8


@pytest.mark.parametrize("method", FIXED_STEP_METHODS)
def test_fixed_steps_never_synchronize(method):
    """A meta tensor has no values, so any host synchronization would raise."""
    guidance = fm.Guidance(2.0, rescale=0.5, zero_star=True, apg=fm.APG(max_norm=1.0, momentum=-0.5))
    options = {"steps": 2, "method": method, "eta": float(method == "euler"), "prediction": "data"}
    x = torch.empty(2, 3, device="meta")
    assert fm.sample(lambda x, t: x, x, guidance=guidance, uncond="first", **options).is_meta


def test_progress_counts_steps(capsys):
    fm.sample(sine_model, torch.ones(1, 1), steps=3, method="heun", progress=True)
    assert "3/3" in capsys.readouterr().err


def test_euler_steps_reuse_their_plan_until_the_output_changes_dtype(fast_backend, monkeypatch):
    calls, dtypes, look_up = (
        [],
        iter(4 * [torch.float32] + 4 * [torch.bfloat16]),
        dispatch._run_with_other_plan,
    )
    monkeypatch.setattr(
        dispatch, "_run_with_other_plan", lambda *arguments: calls.append(None) or look_up(*arguments)
    )
    result = fm.sample(lambda x, t: torch.ones_like(x, dtype=next(dtypes)), torch.zeros(2, 3), steps=8)
    assert_close(result, torch.ones(2, 3))
    assert len(calls) == 2


@pytest.mark.parametrize(
    "sampler", [fm.sample, fm.mean_flow_sample, fm.discrete.sample], ids=["ode", "mean", "tokens"]
)
def test_every_sampler_has_intervals_wrapped_outputs_trajectories_and_progress(sampler, capsys):
    is_discrete, uncond_times = sampler is fm.discrete.sample, []

    def model(x, *times, is_uncond):
        uncond_times.extend([times[-1].item()] * is_uncond)
        return (torch.zeros(*x.shape, 3) if is_discrete else torch.full_like(x, 1.0 - is_uncond),)

    states = sampler(
        model,
        torch.zeros(1, 2, dtype=torch.int64 if is_discrete else torch.float32),
        steps=4,
        model_kwargs={"is_uncond": False},
        uncond_kwargs={"is_uncond": True},
        guidance=fm.Guidance(3.0, interval=(0.2, 0.5)),
        trajectory=True,
        progress=True,
    )
    assert states.shape == (5, 1, 2) and uncond_times == [0.25, 0.5] and "4/4" in capsys.readouterr().err
    assert is_discrete or states[:, 0, 0].tolist() == [0, 0.25, 1, 1.75, 2]
