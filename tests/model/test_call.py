"""`ModelCall`: times, writes, wrapped outputs and the guided call."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from fmkernels.model import ModelCall

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def writing_model(x, r, t):
    return x.mul_(2) + r.mul_(10) + t.mul_(100)


@pytest.mark.parametrize("mode", MODES)
def test_model_writes_only_copies(mode):
    with mode():
        x, r = torch.ones(2), torch.full((2,), 0.5)
        assert ModelCall(writing_model, x)(x, r, 0.25).tolist() == [32, 32]
    assert x.tolist() == [1, 1] and r.tolist() == [0.5, 0.5]


def test_model_writes_only_copies_of_tangents():
    x, direction = torch.ones(2), torch.ones(2)
    with forward_ad.dual_level():
        output = ModelCall(writing_model, x)(forward_ad.make_dual(x, direction), 0.5, 0.25)
        assert forward_ad.unpack_dual(output).tangent.tolist() == [2, 2]
    assert x.tolist() == direction.tolist() == [1, 1]


def test_detected_write_names_the_leaf():
    x = {"a": torch.ones(2), "b": torch.ones(2)}
    call = ModelCall(lambda x, t: {"a": x["a"], "b": x["b"].mul_(2)}, x, on_write="raise")
    with pytest.raises(ValueError, match=r"x\['b'\] was modified in place by the model"):
        call(x, 0.5)


@torch.inference_mode()
def test_inference_tensor_is_copied_since_it_has_no_version_counter():
    x = torch.ones(2)
    assert ModelCall(writing_model, x, on_write="raise")(x, 0.5, 0.25).tolist() == [32, 32]
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: (x,), lambda x: SimpleNamespace(sample=x), lambda x: SimpleNamespace(sample=None, logits=x)],
)
def test_output_is_unwrapped(wrap):
    x = torch.ones(2)
    call = ModelCall(lambda x, t: wrap(x + t), x)
    assert call(x, 0.5).tolist() == call.call_with_extras(x, 0.5)[0].tolist() == [1.5, 1.5]


def test_extra_outputs_are_returned_only_on_request():
    x = torch.ones(2)
    call = ModelCall(lambda x, t: (x + t, "extra"), x)
    prediction, output = call.call_with_extras(x, 0.5)
    assert prediction.tolist() == [1.5, 1.5] and output[1] == "extra"
    with pytest.raises(TypeError, match=r"model_output must be .* tensor; got tuple"):
        call(x, 0.5)


@pytest.mark.parametrize("uncond", [None, "first", "second"])
@pytest.mark.parametrize("t", [0.5, torch.full((2,), 0.5)])
@torch.no_grad()
def test_guided_call_survives_a_reused_output_buffer(uncond, t):
    x, buffer = torch.ones(2), torch.empty(2 if uncond is None else 4)
    call = ModelCall(
        lambda x, t, label: torch.add(x * t, label, out=buffer),
        x,
        {"label": torch.tensor([1.0, 2.0])},
        guided=True,
        uncond=uncond,
        uncond_kwargs={"label": torch.zeros(2)},
    )
    for _ in range(2):
        assert [leaves[0].tolist() for leaves in call.evaluate([x], [t], True)] == [[1.5, 2.5], [0.5, 0.5]]


@given(*[st.lists(st.sampled_from([0.0, 0.25, 0.5, 1.0]), max_size=80)] * 2, st.booleans())
def test_times_are_right_whatever_was_planned(planned_times, times, scalar_time):
    with torch.no_grad():
        x = torch.zeros(3)
        call = ModelCall(lambda x, t: x + t.mul_(4), x, scalar_time=scalar_time)
        call.plan_times([(t,) for t in planned_times])
        assert [call(x, t).tolist() for t in times] == [[4 * t] * 3 for t in times]
