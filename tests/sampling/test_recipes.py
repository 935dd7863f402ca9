"""The code of docs/sampling-recipes.md, against plain loops written from the formulas."""

import itertools
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import cosine_model, sine_model
from tests.sampling.test_sde import make_flow_grpo_distribution


@pytest.fixture(scope="module")
def recipes():
    page, names = Path(__file__).parents[2] / "docs/sampling-recipes.md", {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)), names)
    return SimpleNamespace(**names)


def mixing_model(x, t, context=0.0):
    """Each element depends on the sample's others, so that a wrong masked element changes the result."""
    return sine_model(x + x.mean(tuple(range(1, x.ndim)), keepdim=True), t) + context


def make_time(x, t):
    return torch.full((len(x),), t)


def shift_levels(steps, shift):
    return [shift * level / (1 + (shift - 1) * level) for level in torch.linspace(1, 0, steps + 1).tolist()]


def draw_step_noise(x, step_count):
    """The noise that a solve draws after `torch.manual_seed(1)`, which this calls again."""
    torch.manual_seed(1)
    noise = [fm.lazy_noise(x).tensor() for _ in range(step_count)]
    torch.manual_seed(1)
    return noise


@pytest.mark.parametrize(("strength", "first_index"), [(1.0, 0), (0.6, 3)])
def test_flux_inpainting(recipes, strength, first_index):
    (image, noise), repaint = torch.randn(2, 2, 256, 4), torch.rand(2, 256) < 0.5
    sigmas = shift_levels(8, math.exp(0.5))[first_index:]
    x = sigmas[0] * noise + (1 - sigmas[0]) * image
    for sigma, sigma_next in itertools.pairwise(sigmas):
        x = x + (sigma_next - sigma) * mixing_model(x, make_time(x, sigma), 0.3)
        x = torch.where(repaint[..., None], x, sigma_next * noise + (1 - sigma_next) * image)
    assert_close(recipes.inpaint_flux(mixing_model, image, noise, repaint, 8, strength, context=0.3), x)


def test_flow_grpo(recipes):
    x, times, advantage = torch.randn(4, 3, 5), shift_levels(5, 3.0), torch.randn(4)
    gain = torch.tensor(1.0, requires_grad=True)

    def model(x, t):
        return gain * sine_model(x, t)

    step_noise = draw_step_noise(x, 5)
    states, log_densities = rollout = recipes.sample_rollout(model, x, times)
    for index, (t, t_next) in enumerate(itertools.pairwise(times)):
        step, frozen_step = (
            make_flow_grpo_distribution(x, each(x, make_time(x, t)), t, t_next, 0.7)
            for each in (model, cosine_model)
        )
        x = (step.mean + step.stddev * step_noise[index]).detach().float()
        log_density = step.log_prob(x).mean((1, 2))
        assert_close((states[index + 1], log_densities[index]), (x, log_density.float()))

        ratio = (log_density - log_density.detach()).exp()
        expected = (-advantage * ratio).mean() + 0.04 * torch.distributions.kl_divergence(
            step, frozen_step
        ).mean()
        actual = recipes.compute_grpo_loss(model, cosine_model, rollout, times, index, advantage)
        assert_close(actual, expected.float())
        assert_close(*(torch.autograd.grad(loss, gain) for loss in (actual, expected)))


@pytest.mark.parametrize("diffusion", [None, 0.5, lambda t: 1 - t, lambda t: math.cos(math.pi / 2 * t)])
@pytest.mark.parametrize("is_cosine", [False, True])
def test_sit_sde(recipes, diffusion, is_cosine):
    x = torch.randn(2, 6)
    step_noise = [*draw_step_noise(x, 19), 0]
    actual = recipes.sample_sit(
        sine_model, x, diffusion, fm.CosinePath() if is_cosine else fm.LinearPath(), 20
    )
    for (t, t_next), noise in zip(itertools.pairwise([*torch.linspace(0, 0.96, 20).tolist(), 1]), step_noise):
        velocity, w = sine_model(x, make_time(x, t)), diffusion(t) if callable(diffusion) else diffusion
        if diffusion is None:
            w = math.cos(math.pi / 2 * t) if is_cosine else 1 - t
        if is_cosine:
            score = 2 / math.pi * math.tan(math.pi / 2 * t) * velocity - x
        else:
            score = (t * velocity - x) / (1 - t)
        x = x + (t_next - t) * (velocity + w * score) + math.sqrt(2 * w * (t_next - t)) * noise
    assert_close(actual, x, atol=2e-5, rtol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_real_time_chunking(recipes, mode, is_reversed):
    def policy(x, t, gain):
        return -gain * mixing_model(x, 1 - t) if is_reversed else gain * mixing_model(x, t)

    with mode():
        (x, previous), weights = torch.randn(2, 2, 8, 3), torch.linspace(1, 0, 8)[:, None]
        path = recipes.NOISE_AT_ONE if is_reversed else fm.LinearPath()
        actual = recipes.sample_chunk(policy, x, previous, weights, path=path, gain=torch.ones(3))
    x = x.clone()
    for t in [index / 10 for index in range(10)]:
        time = make_time(x, t)
        actions, pullback = torch.func.vjp(lambda x, t=t, time=time: x + (1 - t) * mixing_model(x, time), x)
        scale = min(5, (t * t + (1 - t) ** 2) / (t * (1 - t))) if t else 5
        x = x + 0.1 * (mixing_model(x, time) + scale * pullback(weights * (previous - actions))[0])
    assert_close(actual, x, atol=1e-4, rtol=0)


def test_f5_tts(recipes):
    (x, prompt, text), is_prompt = torch.randn(3, 2, 6, 4), torch.arange(6) < torch.tensor([[2], [3]])

    def model(x, t, cond, text, drop_conditioning):
        return mixing_model(x, t) if drop_conditioning else mixing_model(x + cond, t, text)

    actual = recipes.sample_speech(model, x, prompt, is_prompt, text, steps=8)
    masked_prompt = torch.where(is_prompt[..., None], prompt, 0)
    for t, t_next in itertools.pairwise([1 - math.cos(math.pi / 16 * index) for index in range(9)]):
        cond, uncond = (model(x, make_time(x, t), masked_prompt, text, drop) for drop in (False, True))
        x = x + (t_next - t) * (cond + 2 * (cond - uncond))
    assert_close(actual, torch.where(is_prompt[..., None], prompt, x), atol=2e-5, rtol=0)


def test_video_with_audio(recipes):
    def model(x, t, context):
        video, audio = x["video"].float(), x["audio"]
        return {
            "video": sine_model(video + audio.mean(), t) + context,
            "audio": cosine_model(audio + video.mean(), t) * context,
        }

    video, audio = torch.randn(2, 2, 3, 4, 4).bfloat16(), torch.randn(2, 10)
    actual = recipes.sample_video_with_audio(model, video, audio, 1.0, 0.8, steps=6)
    video = video.float()
    for t, t_next in itertools.pairwise(shift_levels(6, 3.0)):
        cond, uncond = (
            model({"video": video.bfloat16(), "audio": audio}, make_time(audio, t), context)
            for context in (1.0, 0.8)
        )
        video[:, :, 1:] += (t_next - t) * torch.lerp(uncond["video"], cond["video"], 3.0)[:, :, 1:]
        audio = audio + (t_next - t) * torch.lerp(uncond["audio"], cond["audio"], 7.0)
    assert_close(actual["video"], video.bfloat16())
    assert_close(actual["audio"], audio, atol=1e-4, rtol=0)


def test_sd3_grid_in_manual_matches_diffusers():
    scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(28)
    page = (Path(__file__).parents[2] / "docs/sampling.md").read_text()
    names = {"torch": torch, "fm": fm, "reversed_path": fm.LinearPath().reversed()}
    exec(re.search(r"^levels = .*\nsd3 = .*", page, re.M)[0], names)
    assert_close(names["sd3"], scheduler.sigmas)
