"""States that are tuples, lists or dicts of tensors."""

import collections
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import METHODS, cosine_model, sine_model

Pair = collections.namedtuple("Pair", ["video", "audio"])


def map_leaves(model):
    return lambda x, t: {key: model(leaf, t) for key, leaf in reversed(x.items())}


def make_state():
    return {"video": torch.randn(2, 3, 4).bfloat16(), "audio": torch.randn(2, 5, dtype=torch.float32)}


@pytest.mark.parametrize("method", METHODS[:-1])
def test_independent_leaves_match_separate_solves(method):
    x, options = make_state(), {"steps": 5, "method": method, "prediction": "data", "trajectory": True}
    guidance = {"video": fm.Guidance(2.0, rescale=0.5, interval=(0.3, 1)), "audio": 3.0}
    frozen = {"audio": torch.tensor([True, False])}
    actual = fm.sample(
        map_leaves(sine_model),
        x,
        guidance=guidance,
        uncond=map_leaves(cosine_model),
        frozen=frozen,
        **options,
    )
    assert list(actual) == list(x)
    for key, leaf in x.items():
        expected = fm.sample(
            sine_model, leaf, guidance=guidance[key], uncond=cosine_model, frozen=frozen.get(key), **options
        )
        assert torch.equal(actual[key], expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pack", [tuple, list, Pair._make])
def test_coupled_leaves_match_concatenated_state(method, pack):
    x, options = torch.randn(2, 5), {"steps": 4, "method": method}

    def model(x, t):
        return sine_model(x.flip(1), t)

    actual = fm.sample(
        lambda x, t: model(torch.cat(x, 1), t).split([1, 4], 1), pack(x.split([1, 4], 1)), **options
    )
    assert type(actual) is type(pack([1, 2]))
    assert_close(
        torch.cat(actual, 1),
        fm.sample(model, x, **options),
        atol=3e-4 if method == "dopri5" else 1e-6,
        rtol=0,
    )


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: SimpleNamespace(sample=x)])
def test_doubled_batch_with_wrapped_output(wrap):
    x, label = make_state(), torch.tensor([1.0, 2.0])

    def model(x, t, label):
        return wrap(map_leaves(sine_model)(x, t + label))

    options = {
        "steps": 3,
        "guidance": 2.0,
        "model_kwargs": {"label": label},
        "uncond_kwargs": {"label": 0 * label},
    }
    assert_close(fm.sample(model, x, uncond="first", **options), fm.sample(model, x, **options))


def test_leaves_may_differ_in_batch_size_and_precision():
    x = (torch.ones(2), torch.ones(7, 3, dtype=torch.float64), fm.lazy_noise(torch.empty(1, 2)))
    actual = fm.sample(lambda x, t: x, x, steps=2)
    assert_close(actual, (2.25 * x[0], 2.25 * x[1], 2.25 * x[2].tensor()))
    assert_close(fm.sample(lambda x, t: x, x[:1], steps=2), actual[:1])


def test_sde_returns_log_density_of_each_leaf():
    x, options = (
        make_state(),
        {"steps": 3, "eta": 0.7, "noise_sampler": torch.cos, "return_log_density": True},
    )
    states, log_densities = fm.sample(map_leaves(sine_model), x, **options)
    for key, leaf in x.items():
        assert_close((states[key], log_densities[key]), fm.sample(sine_model, leaf, **options))
    first, second = fm.sample(lambda x, t: x, (x["audio"], x["audio"]), steps=1, eta=0.7)
    assert not torch.equal(first, second)


def test_replacing_entry_edits_state():
    def model(x, t):
        return {key: torch.zeros_like(leaf) for key, leaf in x.items()}

    x = make_state()
    expected = {**x, "video": torch.zeros_like(x["video"])}
    assert_close(fm.sample(model, x, steps=3, callback=lambda index, t, x: x.update(expected)), expected)
    assert_close(
        fm.sample(model, x, steps=3, transform=lambda t, x: {**x, "video": 0 * x["video"]}), expected
    )
    stepper = fm.Stepper(x, steps=2)
    stepper.step(model(x, 0))
    stepper.x["video"] = expected["video"]
    assert_close(stepper.step(model(x, 0)), [expected])


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, r"model_output\['audio'\] is missing", {"model": lambda x, t: {"video": x["video"]}}),
        (ValueError, r"model_output\['text'\] is unexpected", {"model": lambda x, t: {**x, "text": t}}),
        (TypeError, "model_output must be a dict .* got a tuple", {"model": lambda x, t: tuple(x.values())}),
        (
            ValueError,
            r"model_output\['audio'\] has shape \[2\], but x\['audio'\] has \[2, 5\]",
            {"model": lambda x, t: {**x, "audio": t}},
        ),
        (
            TypeError,
            r"model_output\['audio'\] must be .* NoneType",
            {"model": lambda x, t: {**x, "audio": None}},
        ),
        (
            ValueError,
            r"uncond_output\['audio'\] has shape",
            {"guidance": 2.0, "uncond": lambda x, t: {**x, "audio": t}},
        ),
        (
            ValueError,
            r"x\['audio'\] was modified in place",
            {"model": lambda x, t: {**x, "audio": x["audio"].neg_()}},
        ),
        (
            ValueError,
            r"transform\(t, x\)\['audio'\] has shape",
            {"transform": lambda t, x: {**x, "audio": x["audio"][:1]}},
        ),
        (ValueError, r"guidance\['text'\] is unexpected", {"guidance": {"text": 2.0}, "uncond": "first"}),
        (TypeError, r"x\[0\] must be .* got tuple", {"x": ((), ())}),
        (ValueError, "x must hold at least one tensor", {"x": {}}),
    ],
)
def test_error_names_leaf(error, message, options):
    with pytest.raises(error, match=message):
        fm.sample(**{"model": lambda x, t: x, "x": make_state(), "steps": 2, **options})


@pytest.mark.parametrize("data_keys", ["a", "ab"])
@pytest.mark.parametrize("mask_keys", ["a", "ab"])
def test_inpaint_exempts_a_tensor_that_lacks_data_or_a_mask(data_keys, mask_keys):
    data, mask = dict.fromkeys(data_keys, torch.full((1,), 7.0)), dict.fromkeys(mask_keys, torch.tensor(True))
    x = dict.fromkeys("ab", torch.ones(1))
    actual = fm.sample(lambda x, t: x, x, steps=1, inpaint=fm.Inpaint(data, mask))
    assert actual["a"] == 7 and actual["b"] == (7 if data_keys == mask_keys == "ab" else 2)
