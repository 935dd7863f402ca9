import itertools
import math
import types

import pytest
import torch

import fmkernels as fm
from fmkernels.discrete import sample
from tests.discrete.test_steps import assert_frequencies

MASK = 3
JOINT = [[0.30, 0.02, 0.03], [0.0, 0.25, 0.10], [0.15, 0.05, 0.10]]


def make_exact_posterior(path, source):
    """Returns the exact model for two tokens that follow JOINT, from a source over the tokens 0 to 3."""
    joint = torch.nn.functional.pad(torch.tensor(JOINT), (0, 1, 0, 1))

    def model(x, t):
        kappa = path.schedule(t[:1]).alpha.clamp(1e-6, 1 - 1e-6)
        likelihood = kappa * torch.nn.functional.one_hot(x, 4) + (1 - kappa) * source[x][..., None]
        posterior = joint * likelihood[:, 0, :, None] * likelihood[:, 1, None, :]
        return (torch.stack([posterior.sum(2), posterior.sum(1)], 1) + 1e-30 * (joint.sum(0) > 0)).log()

    return model


@pytest.mark.parametrize(
    ("path", "is_masked", "corrector"),
    [(fm.LinearPath(), True, 0), (fm.CosinePath().reversed(), False, 0), (fm.PolynomialPath(2), True, 1.0)],
    ids=repr,
)
def test_exact_posterior_reproduces_the_joint_distribution(fast_backend, path, is_masked, corrector):
    source = torch.tensor([0.0, 0, 0, 1] if is_masked else [0.25] * 4)
    noise = source.multinomial(2 * 6000, replacement=True).view(-1, 2)
    x = sample(
        make_exact_posterior(path, source), noise, steps=100, path=path, corrector=corrector, source=source
    )
    assert (x != MASK).all()
    frequencies = (3 * x[:, 0] + x[:, 1]).bincount(minlength=9) / len(x)
    # Independent tokens with the same marginals would be at a distance of 0.34.
    assert (frequencies - torch.tensor(JOINT).flatten()).abs().sum() / 2 < 0.025


def token_model(x, t, bias=0.0):
    return torch.sin(torch.arange(5) * (1 + x.roll(1, 1)[..., None] + t[:, None, None]) + bias)


GUIDANCE_OPTIONS = {
    "none": lambda: {"temperature": 0.5, "corrector": lambda t: 2 * t, "source": 4},
    "second model": lambda: {"guidance": lambda t: 1 + 4 * t, "uncond": lambda x, t, bias: token_model(x, t)},
    "overrides": lambda: {"guidance": torch.tensor([0.0, 3.0]), "uncond_kwargs": {"bias": 1.0}},
    "doubled": lambda: {"guidance": 3.0, "uncond": "first", "uncond_kwargs": {"bias": torch.zeros(2, 1, 5)}},
}


@pytest.mark.parametrize("name", GUIDANCE_OPTIONS)
def test_matches_reference_and_keeps_the_prompt(discrete_backend, name):
    x, frozen = (
        torch.tensor([[1, 4, 4], [2, 3, 4]]),
        torch.tensor([[True, False, False], [True, True, False]]),
    )
    options = {"model_kwargs": {"bias": torch.randn(2, 1, 5)}, "frozen": frozen, **GUIDANCE_OPTIONS[name]()}
    results = []
    for ops in (fm.discrete, fm.reference.discrete):
        torch.manual_seed(1)
        results.append(ops.sample(token_model, x, times=[0, 0.3, 0.8, 1], trajectory=True, **options))
    assert results[0].equal(results[1]) and results[0].shape == (4, 2, 3)
    assert (results[0][:, frozen] == x[frozen]).all()


def test_model_may_modify_its_arguments_and_reuse_its_output():
    buffer, call_times = torch.empty(2000, 1, 2), []

    def model(x, t, probability):
        call_times.append(t[0].item())
        x.fill_(99), t.mul_(1000)
        return types.SimpleNamespace(logits=buffer.copy_(torch.tensor([probability, 1 - probability]).log()))

    x = torch.arange(2000)[:, None] % 2
    options = {"model_kwargs": {"probability": 2 / 3}, "uncond_kwargs": {"probability": 0.5}}
    result = sample(model, x, steps=2, guidance=lambda t: 2.0 if t else 1.0, progress=True, **options)
    assert_frequencies(result, [0.8, 0.2])  # The last step redraws every token, at odds of 2^2 to 1.
    assert call_times == [0, 0.5, 0.5] and x.equal(torch.arange(2000)[:, None] % 2)


@pytest.mark.parametrize(
    ("steps", "path"), list(itertools.product([1, 49], [fm.CosinePath(), fm.VPPath().reversed()]))
)
def test_last_step_leaves_no_mask(steps, path):
    logits = torch.tensor([0.0, -math.inf])
    assert not sample(
        lambda x, t: logits.expand(*x.shape, 2), torch.ones(4, 50).long(), steps=steps, path=path
    ).any()


def predict_equal_pair(x, t):
    """The posterior for the data 00 or 11 where a token is the mask token 2, and uniform where it is not."""
    other = x.flip(1)
    is_known = (x == 2) & (other != 2)
    return torch.nn.functional.one_hot(other, 3).where(is_known[..., None], torch.tensor([1, 1, 0])).log()


@pytest.mark.parametrize(
    "options", [{}, {"mask_token": 2}, {"source": 2}, {"source": [0.0, 0.0, 1.0]}], ids=str
)
def test_revealed_tokens_are_final(fast_backend, options):
    options = {
        key: torch.tensor(value) if isinstance(value, list) else value for key, value in options.items()
    }
    x = sample(predict_equal_pair, torch.full((6000, 2), 2), steps=64, **options)
    assert (x != 2).all() and (x[:, 0] != x[:, 1]).float().mean() < 0.011  # The exact rate is 1 / 128.


def test_mask_token_is_inferred_from_the_free_tokens_only(fast_backend):
    x = torch.full((3000, 2), 2)
    x[:100] = 1
    result = sample(predict_equal_pair, x, steps=64, frozen=x == 1)
    assert (result[:100] == 1).all() and (result[:, 0] != result[:, 1]).float().mean() < 0.015


@pytest.mark.parametrize("x", [[0] * 31, [0] * 40 + [1]], ids=["too few", "not equal"])
def test_other_sources_redraw_changed_tokens(x):
    def model(x, t):
        return torch.eye(3)[1 + int(t[0] > 0)].log().expand(*x.shape, 3)

    assert (sample(model, torch.tensor([x]), steps=2) == 2).all()


def test_constant_source_may_be_a_data_token(fast_backend):
    logits = torch.tensor([0.7, 0.3]).log()
    assert_frequencies(
        sample(lambda x, t: logits.expand(*x.shape, 2), torch.zeros(4, 500).long(), steps=1), [0.7, 0.3]
    )


def test_schedule_below_1_leaves_no_mask():
    path, logits = fm.AffinePath(lambda t: 0.999 * t, lambda t: 1 - 0.999 * t), torch.tensor([0.0, -math.inf])
    assert not sample(
        lambda x, t: logits.expand(*x.shape, 2), torch.ones(20, 1024).long(), steps=4, path=path
    ).any()


@pytest.mark.parametrize("mask_token", [1, 2], ids=["most probable column", "no column"])
@pytest.mark.parametrize("corrector", [0.0, 2.0])
def test_mask_token_never_remains_and_the_prompt_stays(discrete_backend, mask_token, corrector):
    x, logits = torch.tensor([[0, mask_token, mask_token]] * 2), torch.tensor([0.0, 9.0])
    options = {"times": [0, 0.3, 0.4], "mask_token": mask_token, "corrector": corrector, "trajectory": True}
    states = sample(lambda x, t: logits.expand(*x.shape, 2), x, **options)
    assert (states[-1] != mask_token).all() and not states[..., 0].any()


def test_guidance_interval_skips_the_unconditional_calls():
    call_times, x = [], torch.tensor([[1, 4, 4], [2, 3, 4]])

    def uncond(x, t):
        call_times.append(t[0].item())
        return token_model(x, t, 1.0)

    results = []
    for guidance in (fm.Guidance(3.0, interval=(0.2, 0.6)), lambda t: 3.0 if 0.2 < t < 0.6 else 1.0):
        torch.manual_seed(0)
        results.append(sample(token_model, x, steps=4, guidance=guidance, uncond=uncond, trajectory=True))
    assert results[0].equal(results[1]) and call_times == [0.25, 0.5] * 2


def test_reads_no_tensor_on_the_host():
    x = torch.zeros(2, 3, dtype=torch.long, device="meta")
    options = {"corrector": 1.0, "source": torch.ones(5, device="meta"), "frozen": x > 0}
    assert sample(lambda x, t: torch.empty(2, 3, 5, device="meta"), x, steps=2, **options).is_meta


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "exactly one of steps and times", {"times": [0, 1]}),
        (ValueError, r"from noise to data.*reversed", {"steps": None, "times": [1, 0]}),
        (ValueError, "guidance requires uncond", {"guidance": 2.0}),
        (ValueError, "corrector requires source", {"corrector": lambda t: t}),
        (ValueError, "order='margin' requires mask_token", {"order": "margin"}),
        (ValueError, "block_size requires mask_token", {"block_size": 2}),
        (ValueError, "order must be one of", {"order": "low_confidence", "mask_token": 0}),
        (ValueError, "block_size must be at least 1", {"block_size": 0, "mask_token": 0}),
        (ValueError, "steps must be at least.*2 steps for 3 blocks", {"block_size": 1, "mask_token": 0}),
        (ValueError, "combined with corrector", {"order": "entropy", "mask_token": 0, "corrector": 1.0}),
        (ValueError, "top_p must lie in", {"top_p": 0.0}),
        (ValueError, "no rescale", {"guidance": fm.Guidance(2.0, rescale=0.5), "uncond": "first"}),
        (TypeError, "head must be callable", {"head": 3}),
        (ValueError, "temperature must be at least 0", {"temperature": -1.0}),
        (ValueError, "model_output must have x's shape", {"model": lambda x, t: x.float()}),
    ],
)
def test_bad_input(error, message, options):
    def fail(x, t):
        raise AssertionError("the model must not be called")

    with pytest.raises(error, match=message):
        sample(**{"model": fail, "x": torch.zeros(2, 3, dtype=torch.long), "steps": 2, **options})
