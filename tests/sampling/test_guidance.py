import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import METHODS, RecordingModel, cosine_model, sine_model


def dot(a, b):
    return (a * b).sum((1, 2), keepdim=True)


def make_guided_model(guidance):
    """The guided model, in plain PyTorch."""
    previous_difference = 0

    def model(x, t):
        nonlocal previous_difference
        c, u, w = sine_model(x, t), cosine_model(x, t), guidance.scale
        if guidance.zero_star:
            u = u * dot(c, u) / (dot(u, u) + 1e-8)
        v = u + w * (c - u)
        if apg := guidance.apg:
            d = previous_difference = c - u + apg.momentum * previous_difference
            if apg.max_norm:
                d = d * (apg.max_norm / dot(d, d).sqrt()).clamp(max=1)
            parallel = dot(d, c) / dot(c, c) * c
            v = c + (w - 1) * (d - parallel + apg.eta * parallel)
        ratio = c.std((1, 2), keepdim=True) / v.std((1, 2), keepdim=True)
        return v * (guidance.rescale * ratio + 1 - guidance.rescale)

    return model


APG_OPTIONS = [None, fm.APG(), fm.APG(eta=0.3, max_norm=4.0, momentum=-0.5)]


@pytest.mark.parametrize(
    ("rescale", "zero_star", "apg"), list(itertools.product([0, 0.7], [False, True], APG_OPTIONS))
)
@pytest.mark.parametrize(("method", "prediction"), [("heun", "velocity"), ("unipc", "data")])
def test_guidance_options_match_their_formulas(rescale, zero_star, apg, method, prediction):
    x, options = torch.randn(3, 4, 5), {"steps": 4, "method": method, "prediction": prediction}
    guidance = fm.Guidance(2.5, rescale=rescale, zero_star=zero_star, apg=apg)
    expected = fm.sample(make_guided_model(guidance), x.double(), **options).float()
    assert_close(
        fm.sample(sine_model, x, guidance=guidance, uncond=cosine_model, **options),
        expected,
        atol=1e-4,
        rtol=0,
    )


@given(st.sampled_from([(), (3,), (1, 4), (3, 4), (3, 1, 5)]), st.sampled_from(METHODS), st.booleans())
def test_scale_accepts_tensor_or_function(shape, method, is_function):
    x, scale = torch.randn(3, 4, 5), 1 + torch.rand(shape)
    aligned = scale.view(shape + (1,) * (3 - len(shape)))

    def model(x, t):
        return torch.lerp(cosine_model(x, t), sine_model(x, t), aligned * (t[0] if is_function else 1))

    guidance = (lambda t: scale * t) if is_function else scale
    actual = fm.sample(sine_model, x, steps=3, method=method, guidance=guidance, uncond=cosine_model)
    assert_close(actual, fm.sample(model, x, steps=3, method=method), atol=2e-4, rtol=0)


def test_unconditional_call_is_skipped_outside_interval():
    x, uncond = torch.randn(2, 3), RecordingModel(cosine_model)
    guidance = fm.Guidance(3.0, interval=(0.3, 0.6))
    actual = fm.sample(sine_model, x, times=fm.time_grid(10), method="ab2", guidance=guidance, uncond=uncond)
    assert uncond.times == pytest.approx([0.3, 0.4, 0.5, 0.6])
    expected = fm.sample(
        sine_model,
        x,
        steps=10,
        method="ab2",
        guidance=lambda t: 3.0 if 0.29 < t < 0.61 else 1.0,
        uncond=cosine_model,
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("half", ["first", "second"])
def test_doubled_batch_matches_two_calls(half):
    def doubled_model(x, t):
        models = (cosine_model, sine_model) if half == "first" else (sine_model, cosine_model)
        return torch.cat([model(*args) for model, *args in zip(models, x.chunk(2), t.chunk(2))])

    x = torch.randn(3, 4)
    options = {"steps": 5, "method": "rk4", "guidance": fm.Guidance(torch.rand(3), interval=(0.2, 0.7))}
    assert_close(
        fm.sample(doubled_model, x, uncond=half, **options),
        fm.sample(sine_model, x, uncond=cosine_model, **options),
    )


@pytest.mark.parametrize("warmup_calls", [0, 4])
def test_two_calls_may_share_output_buffer(warmup_calls):
    x, calls = torch.randn(2, 3), itertools.count()
    buffer = torch.empty_like(x)

    def make_buffered_model(model):
        return lambda x, t: model(x, t) if next(calls) < warmup_calls else buffer.copy_(model(x, t))

    actual = fm.sample(
        make_buffered_model(sine_model), x, steps=5, guidance=3.0, uncond=make_buffered_model(cosine_model)
    )
    assert torch.equal(actual, fm.sample(sine_model, x, steps=5, guidance=3.0, uncond=cosine_model))
    assert next(calls) == 10


def test_rescale_is_accurate_with_large_mean():
    c, u = 1000 + torch.randn(2, 4096), 1000 + torch.randn(2, 4096)
    guidance = fm.Guidance(3.0, rescale=1.0)
    actual = fm.sample(lambda x, t: c, torch.zeros_like(c), steps=1, guidance=guidance, uncond=lambda x, t: u)
    assert_close(actual.std(1), c.std(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_degenerate_outputs_stay_finite(value):
    guidance = fm.Guidance(3.0, rescale=0.7, zero_star=True, apg=fm.APG(max_norm=1.0))

    def model(x, t):
        return torch.full_like(x, value)

    actual = fm.sample(model, torch.zeros(2, 4), steps=2, guidance=guidance, uncond=model)
    assert_close(actual, torch.full_like(actual, value))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "guidance scale must be a number", lambda: fm.Guidance("3")),
        (ValueError, "guidance scale must be finite", lambda: fm.Guidance(float("nan"))),
        (ValueError, "rescale must be at most 1", lambda: fm.Guidance(3, rescale=2)),
        (ValueError, r"interval\[1\] must be at least", lambda: fm.Guidance(3, interval=(0.8, 0.2))),
        (ValueError, r"interval\[0\] must be at most", lambda: fm.Guidance(3, interval=(200, 800))),
        (TypeError, "interval must be a pair", lambda: fm.Guidance(3, interval=0.5)),
        (TypeError, "apg must be an APG", lambda: fm.Guidance(3, apg=True)),
        (ValueError, "max_norm must be greater", lambda: fm.APG(max_norm=0)),
        (
            ValueError,
            "momentum",
            lambda: fm.Stepper(torch.ones(1), method="dopri5", guidance=fm.Guidance(3, apg=APG_OPTIONS[2])),
        ),
        (
            TypeError,
            "uncond_output",
            lambda: fm.Stepper(torch.ones(1), steps=1, guidance=3).step(torch.ones(1)),
        ),
        (
            ValueError,
            "uncond requires guidance",
            lambda: fm.Stepper(torch.ones(1), steps=1).step(*torch.ones(2, 1)),
        ),
    ],
)
def test_invalid_guidance_raises(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_first_output_survives_second_call_that_writes_its_memory():
    """Two CUDA graphs that share a pool use each other's outputs as scratch memory."""
    x, pool = torch.randn(2, 3), torch.empty(2, 2, 3)

    def make_graphed_model(model, index):
        return lambda x, t: pool.fill_(99)[index].copy_(model(x, t))

    options = {"steps": 5, "guidance": 3.0}
    actual = fm.sample(
        make_graphed_model(sine_model, 0), x, uncond=make_graphed_model(cosine_model, 1), **options
    )
    assert torch.equal(actual, fm.sample(sine_model, x, uncond=cosine_model, **options))


@pytest.mark.parametrize(
    ("guidance", "times", "expected"),
    [
        (fm.Guidance(5.0, interval=(0.5, 0.8)), [0, 1], 3.2),
        (fm.Guidance(5.0, interval=(0.5, 0.8)), [1, 0.8, 0.3, 0], -1.2),
        (fm.Guidance(5.0, interval=(0.5, 0.8)), [0, 0.5], 1.5),
        (fm.Guidance(5.0, interval=(0.0, 0.01)), [0, 1], 2.04),
        (lambda t: 5.0 if 0.5 <= t <= 0.8 else 1.0, [0, 1], 3.2),
        (fm.Guidance(lambda t: torch.tensor(10 * t), interval=(0.5, 0.8)), [0, 1], 3.65),
    ],
)
def test_dopri5_steps_end_at_guidance_discontinuities(guidance, times, expected):
    model = RecordingModel(lambda x, t: torch.ones_like(x))
    options = {"guidance": guidance, "uncond": lambda x, t: torch.zeros_like(x)}
    assert fm.sample(model, torch.ones(1), times=times, method="dopri5", **options).item() == pytest.approx(
        expected, abs=1e-5
    )
    assert len(model.times) < 60


@pytest.mark.parametrize("method", ["euler", "dopri5"])
@pytest.mark.parametrize(
    "options", [{"rescale": 0.7}, {"zero_star": True}, {"apg": fm.APG(max_norm=1.0)}], ids=str
)
def test_frozen_padding_is_excluded_from_statistics(fast_backend, method, options):
    x, lengths = torch.randn(2, 6, 4), [2, 5]
    is_padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    options = {"steps": 3, "method": method, "guidance": fm.Guidance(3.0, **options), "uncond": cosine_model}

    def padded_model(x, t):
        return sine_model(x, t).masked_fill(is_padding[..., None], torch.nan)

    actual = fm.sample(padded_model, x, frozen=is_padding, **options)
    for index, length in enumerate(lengths):
        expected = fm.sample(sine_model, x[index, None, :length], **options)
        assert_close(actual[index, None, :length], expected, atol=1e-5 if method == "euler" else 2e-3, rtol=0)


def test_frozen_padding_does_not_change_adaptive_steps():
    x, padded_model, model = torch.randn(1, 40), RecordingModel(sine_model), RecordingModel(sine_model)
    fm.sample(padded_model, x.double(), method="dopri5", frozen=torch.arange(40)[None] >= 4)
    fm.sample(model, x[:, :4].double(), method="dopri5")
    assert padded_model.times == pytest.approx(model.times)


@pytest.mark.parametrize("value", [0.5, 0.1, 0.0])
def test_rescale_leaves_constant_output_unchanged(backend, value):
    cond = torch.randn(2, 1001)
    uncond = (3 * cond - value) / 2
    options = {"guidance": fm.Guidance(3.0, rescale=0.7), "uncond": lambda x, t: uncond}
    actual = fm.sample(lambda x, t: cond, torch.zeros_like(cond), steps=1, **options)
    assert_close(actual, torch.full_like(actual, value), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("guidance", "uncond_call_count"),
    [
        (1, 0),
        (fm.Guidance(1.0, rescale=0.5, zero_star=True, apg=APG_OPTIONS[2]), 0),
        (lambda t: 1.0 if t < 0.5 else 2.0, 2),
        (fm.Guidance(lambda t: 1.0 if t < 0.5 else 2.0, apg=APG_OPTIONS[2]), 4),
    ],
)
def test_unit_scale_skips_unconditional_call_unless_momentum_needs_it(guidance, uncond_call_count):
    x, uncond = torch.randn(2, 3), RecordingModel(cosine_model)
    actual = fm.sample(sine_model, x, steps=4, guidance=guidance, uncond=uncond)
    assert len(uncond.times) == uncond_call_count
    assert torch.equal(actual, fm.sample(sine_model, x, steps=4)) == (uncond_call_count == 0)
