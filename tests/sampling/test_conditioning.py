"""Keyword arguments, wrapped outputs, `transform` and inpainting."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import LINEAR, METHODS, REVERSED, RecordingModel, cosine_model, sine_model


def conditional_model(x, t, label, gain):
    return gain * sine_model(x, t) + label


@pytest.mark.parametrize("uncond", [None, conditional_model, "first", "second"])
def test_uncond_kwargs_override_model_kwargs(uncond):
    x, label, null = torch.randn(3, 2, 4)
    options = {"steps": 3, "guidance": 2.5}
    actual = fm.sample(
        conditional_model,
        x,
        model_kwargs={"label": label, "gain": 2.0},
        uncond=uncond,
        uncond_kwargs={"label": null},
        **options,
    )
    expected = fm.sample(
        lambda x, t: conditional_model(x, t, label, 2.0),
        x,
        uncond=lambda x, t: conditional_model(x, t, null, 2.0),
        **options,
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: SimpleNamespace(sample=x)])
@pytest.mark.parametrize(
    "options", [{}, {"guidance": 2.0, "uncond": cosine_model}, {"guidance": 2.0, "uncond": "first"}]
)
def test_output_may_be_wrapped(wrap, options):
    x = torch.randn(2, 3)
    expected = fm.sample(sine_model, x, steps=3, **options)
    if callable(options.get("uncond")):
        options = {**options, "uncond": lambda x, t: wrap(cosine_model(x, t))}
    assert torch.equal(fm.sample(lambda x, t: wrap(sine_model(x, t)), x, steps=3, **options), expected)


@pytest.mark.parametrize("method", ["euler", "rk4", "dopri5"])
@pytest.mark.parametrize("transform", [lambda t, x: x * 0.5 + t, lambda t, x: x.mul_(0.5).add_(t)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_transform_matches_one_solve_for_each_step(method, transform, mode):
    expected, times = [torch.randn(2, 3)], [0, 0.25, 0.5, 1]
    for start, end in [(0, 0.25), (0.25, 0.5), (0.5, 1)]:
        expected.append(
            transform(end, fm.sample(sine_model, expected[-1], times=[start, end], method=method))
        )
    with mode():
        actual = fm.sample(
            sine_model, expected[0], times=times, method=method, transform=transform, trajectory=True
        )
    assert_close(actual, torch.stack(expected), atol=2e-4 if method == "dopri5" else 1e-6, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_transform_gets_fp32_state_that_is_never_overwritten(method):
    x, inputs = torch.full((1, 2), 4, dtype=torch.bfloat16), []

    def transform(t, x):
        inputs.append((x, x.clone()))
        return x + 0.004

    actual = fm.sample(lambda x, t: torch.zeros_like(x), x, steps=50, method=method, transform=transform)
    assert_close(actual, x + 0.2)
    assert all(x.dtype == torch.float32 and torch.equal(x, copy) for x, copy in inputs)


def test_transform_is_differentiable_and_applies_in_stepper():
    x = torch.ones(1, 1, requires_grad=True)
    stepper = fm.Stepper(x, steps=2, transform=lambda t, x: 2 * x)
    while not stepper.done:
        stepper.step(stepper.x)
    assert stepper.x.item() == torch.autograd.grad(stepper.x, x)[0].item() == 9


@pytest.mark.parametrize("options", [*({"method": method} for method in METHODS), {"eta": 0.5}], ids=str)
@pytest.mark.parametrize("path", [LINEAR, fm.CosinePath().reversed()], ids=repr)
def test_inpainting_keeps_every_model_input_on_path(options, path):
    (noise, data), mask = torch.randn(2, 2, 4, 3), torch.tensor([[True, False, False, True], [False] * 4])
    model, inpaint = (
        RecordingModel(sine_model),
        fm.Inpaint(data.masked_fill(~mask[..., None], torch.nan), mask),
    )
    options = {"steps": 4, "path": path, "noise_sampler": torch.cos, **options}
    actual = fm.sample(model, noise, inpaint=inpaint, **options)
    for x, t in zip(model.inputs[::2], model.times):
        assert_close(x[mask], fm.interpolate(noise, data, t, path=path)[mask])
    assert torch.equal(actual[mask], data[mask])
    assert_close(actual[~mask], fm.sample(sine_model, noise, **options)[~mask], atol=1e-3, rtol=0)


def test_inpainting_from_partially_noised_image(backend):
    (noise, data), mask = torch.randn(2, 2, 4), torch.tensor([True, False])
    x = fm.interpolate(noise, data, 0.6, path=REVERSED)
    actual = fm.sample(sine_model, x, times=[0.6, 0.4, 0.2], path=REVERSED, inpaint=fm.Inpaint(data, mask))
    assert_close(actual[0], 0.8 * data[0] + 0.2 * noise[0])


@pytest.mark.parametrize(
    ("error", "message", "make_options"),
    [
        (TypeError, "model_kwargs must be a dict", lambda x: {"model_kwargs": [1]}),
        (ValueError, "requires guidance", lambda x: {"uncond_kwargs": {"label": x}}),
        (ValueError, "must override at least one", lambda x: {"guidance": 2.0, "uncond_kwargs": {}}),
        (
            ValueError,
            r"uncond_kwargs\['label'\]",
            lambda x: {"guidance": 2.0, "uncond": "first", "uncond_kwargs": {"label": x}},
        ),
        (TypeError, "transform must be callable", lambda x: {"transform": 1}),
        (TypeError, "inpaint must be an Inpaint", lambda x: {"inpaint": (x, x > 0)}),
        (TypeError, "inpaint.mask must be a boolean", lambda x: {"inpaint": fm.Inpaint(x, x)}),
        (ValueError, "inpaint.data has shape", lambda x: {"inpaint": fm.Inpaint(x[0], x > 0)}),
        (ValueError, "inpaint.mask has shape", lambda x: {"inpaint": fm.Inpaint(x, x[0] > 0)}),
        (
            ValueError,
            "contains noise",
            lambda x: {"inpaint": fm.Inpaint(x, x > 0), "steps": None, "times": [1, 0]},
        ),
        (ValueError, "mutually exclusive", lambda x: {"eta": 1.0, "diffusion": 1.0}),
        (ValueError, "diffusion requires method", lambda x: {"method": "heun", "diffusion": 1.0}),
        (ValueError, r"eta\(t\) must be at least 0", lambda x: {"eta": lambda t: 0.4 - t}),
        (ValueError, "return_log_density requires", lambda x: {"return_log_density": True}),
        (ValueError, "last_step must be one of", lambda x: {"eta": 1.0, "last_step": "Mean"}),
        (ValueError, "last_step requires", lambda x: {"last_step": "mean"}),
        (
            ValueError,
            "generator or noise_sampler",
            lambda x: {"generator": torch.Generator(), "noise_sampler": torch.cos},
        ),
    ],
)
def test_invalid_options_raise_before_model_call(error, message, make_options):
    x, model = torch.ones(2, 3), RecordingModel(sine_model)
    with pytest.raises(error, match=message):
        fm.sample(model, x, **{"steps": 2, **make_options(x)})
    assert not model.times


@pytest.mark.parametrize("is_reversed", [False, True])
def test_inpainting_accounts_for_the_scale_of_the_initial_noise(is_reversed):
    path = fm.AffinePath(lambda t: t, lambda t: 5 * (1 - t))
    options = {"path": path.reversed() if is_reversed else path, "steps": 4, "trajectory": True}
    inpaint = fm.Inpaint(torch.ones(1, 1), torch.tensor([True]))
    states = fm.sample(sine_model, torch.full((1, 1), 5.0), inpaint=inpaint, **options)
    assert_close(states.flatten(), torch.tensor([5.0, 4.0, 3.0, 2.0, 1.0]))
