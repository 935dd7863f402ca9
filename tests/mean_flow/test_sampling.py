"""The MeanFlow sampler."""

from types import SimpleNamespace

import pytest
import torch

import fmkernels as fm
from tests.mean_flow.models import Linear, Transformer

REVERSED = fm.LinearPath().reversed()


def test_model_may_write_its_arguments(fast_backend):
    def model(x, r, t):
        velocity = (r + t)[:, None] + 0 * x.mul_(7)
        r *= 1000
        t *= 1000
        return velocity

    noise = torch.ones(1, 1)
    assert fm.mean_flow_sample(model, noise, steps=2) == 2 and noise == 1


@pytest.mark.parametrize("uncond", [None, "first"])
def test_guidance_interval_and_trajectory(fast_backend, uncond):
    """The velocity is y r. The first step is guided, with 0.5 * 3 * 0.5, and the second adds 0.5."""
    states = []
    trajectory = fm.MeanFlow().sample(
        lambda x, r, t, y: SimpleNamespace(sample=(y * r)[:, None]),
        torch.zeros(1, 1),
        2,
        model_kwargs={"y": torch.ones(1)},
        guidance=fm.Guidance(3.0, interval=(0.0, 0.4)),
        uncond=uncond,
        uncond_kwargs={"y": torch.zeros(1)},
        trajectory=True,
        callback=lambda index, t, x: states.append((index, t, x.item())),
    )
    assert trajectory.flatten().tolist() == [0, 0.75, 1.25]
    assert states == [(0, 0.5, 0.75), (1, 1.0, 1.25)]


def test_progress_bar(capsys):
    fm.mean_flow_sample(lambda x, r, t: (x,), torch.zeros(1, 1), steps=3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_sampler_matches_reference(fast_backend):
    model, noise = Transformer().bfloat16(), torch.randn(3, 5, 8).bfloat16()
    options = {"times": [1.0, 0.25, 0.0], "path": REVERSED, "model_kwargs": {"shift": 0.3}}
    samples = fm.mean_flow_sample(model, noise, **options)
    torch.testing.assert_close(samples, fm.reference.mean_flow_sample(model, noise, **options))
    assert samples.dtype == torch.float32 and not samples.requires_grad
    assert fm.mean_flow_sample(model, noise, differentiable=True).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1, "times": [0.0, 1.0]}, "exactly one of steps and times"),
        ({"times": [1.0, 0.0]}, "times must run from noise to data"),
    ],
)
def test_invalid_sampler_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fm.mean_flow_sample(Linear(8, 8), torch.randn(3, 5, 8), **options)
