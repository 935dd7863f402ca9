"""`FlowMatching` gives exactly the results of the ops that it calls."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.paths import AFFINE_PATHS, ALL_PATHS, PREDICTIONS

REVERSED = fm.LinearPath().reversed()


def model(x, t, scale=1.0):
    return scale * torch.tanh(x.float() + t.view(*t.shape, *[1] * (x.ndim - t.ndim)))


@given(
    name=st.sampled_from(list(ALL_PATHS)),
    prediction=st.sampled_from(PREDICTIONS[:3]),
    time_options=st.sampled_from([{}, {"distribution": "logit_normal", "mean": 1.0, "shift": 3.0}]),
    loss_options=st.sampled_from(
        [
            {},
            {"penalty": "huber", "delta": 0.1, "reduction": "sample"},
            {"weighting": "adaptive", "power": 0.5},
        ]
    ),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_compute_loss_equals_the_separate_ops(
    fast_backend, name, prediction, time_options, loss_options, dtype
):
    path, data, scale = (
        ALL_PATHS[name].reversed(),
        torch.randn(4, 3, dtype=dtype),
        torch.ones((), requires_grad=True),
    )
    batch_options = {"mask": torch.rand(4, 3) < 0.7, "weight": torch.rand(4)}
    flow = fm.FlowMatching(path=path, prediction=prediction, **time_options, **loss_options)
    generator = torch.Generator(data.device).manual_seed(1)
    actual = flow.compute_loss(
        model, data, model_kwargs={"scale": scale}, generator=generator, **batch_options
    )

    generator.manual_seed(1)
    t = fm.sample_time(4, path=path, generator=generator, **time_options)
    noise = fm.lazy_noise(data, generator=generator)
    z = fm.lazy_noise(data, generator=generator) if path.needs_z else None
    pred = model(fm.interpolate(noise, data, t, path=path, z=z), t, scale)
    expected = fm.flow_matching_loss(
        pred, noise, data, t, path=path, z=z, prediction=prediction, **loss_options, **batch_options
    )
    assert_close(
        *[(loss, torch.autograd.grad(loss.sum(), scale)) for loss in (actual, expected)], rtol=0, atol=0
    )


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_exact_model_has_zero_loss_and_samples_the_data(prediction):
    path, data = AFFINE_PATHS["cosine"].reversed(), torch.full((8, 2), 5.0, dtype=torch.float64)
    flow = fm.FlowMatching(path=path, prediction=prediction)

    def exact_model(x, t):
        assert (t.shape, t.dtype) == ((8,), torch.float64)
        return fm.convert(data, x, t, source="data", to=prediction, path=path)

    assert flow.compute_loss(exact_model, data) < 1e-20
    assert_close(
        flow.sample(exact_model, torch.randn_like(data), steps=20, method="dpmpp_2m"), data, rtol=0, atol=0.02
    )


@pytest.mark.parametrize(
    "wrap", [lambda x: (x,), lambda x: SimpleNamespace(sample=x)], ids=["tuple", "sample"]
)
@pytest.mark.parametrize("time_shape", [None, (), (2,), (2, 3)], ids=str)
def test_given_times_wrapped_output_and_a_model_that_scales_t(wrap, time_shape):
    def scaling_model(x, t):
        assert t.shape == (time_shape or (2,))
        t *= 1000
        return wrap(x)

    t = 0.25 if time_shape is None else torch.full(time_shape, 0.25)
    noise, data = torch.ones(2, 3), torch.full((2, 3), 5.0)
    assert (
        fm.FlowMatching(path=REVERSED).compute_loss(scaling_model, data, noise=noise, t=t, denominator=3)
        == 128
    )


def test_callable_distribution_is_shifted():
    flow = fm.FlowMatching(
        path=REVERSED, distribution=lambda n, device, generator: torch.full((n,), 0.5), shift=3
    )
    assert flow.sample_time(2).tolist() == [0.75, 0.75]


def test_several_modalities_share_their_times_and_sum_their_losses():
    noise, data = ({"video": torch.randn(4, 2, 3), "audio": torch.randn(4, 5)} for _ in range(2))
    t, masks = torch.rand(4), {"audio": torch.rand(4, 5) < 0.5}

    def joint_model(x, t):
        return {key: model(value, t) for key, value in x.items()}

    flow = fm.FlowMatching(path=REVERSED)
    expected = sum(
        flow.compute_loss(model, data[key], noise=noise[key], t=t, mask=masks.get(key)) for key in data
    )
    assert_close(flow.compute_loss(joint_model, data, noise=noise, t=t, mask=masks), expected)
    terms = fm.FlowMatching(reduction="none").compute_loss(joint_model, data)
    assert {key: x.shape for key, x in terms.items()} == {key: x.shape for key, x in data.items()}


def test_compute_loss_compiles_and_the_object_pickles():
    flow, (noise, data), t = (
        fm.FlowMatching(path=REVERSED, weighting="cosmap"),
        torch.randn(2, 4, 3),
        torch.rand(4),
    )
    torch.compiler.reset()
    compiled = torch.compile(flow.compute_loss, fullgraph=True, backend="aot_eager")
    assert_close(
        compiled(model, data, noise=noise, t=t),
        pickle.loads(pickle.dumps(flow)).compute_loss(model, data, noise=noise, t=t),
    )
    assert compiled(model, data) != compiled(model, data)


def test_construction_consumes_no_random_numbers():
    state = torch.get_rng_state()
    for distribution in ("uniform", "stratified", "logit_normal", "mode", "beta"):
        fm.FlowMatching(distribution=distribution)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fm.FlowMatching(path="linear"), "path must be"),
        (lambda x: fm.FlowMatching(prediction="x0"), "prediction must be one of"),
        (lambda x: fm.FlowMatching(mean=1.0), "mean is not an option"),
        (lambda x: fm.FlowMatching(distribution=torch.rand, std=1.0), "std is not an option"),
        (lambda x: fm.FlowMatching(shift=-1), "shift must be"),
        (lambda x: fm.FlowMatching(delta=1.0), "delta requires"),
        (lambda x: fm.FlowMatching(reduction="average"), "reduction must be"),
        (lambda x: fm.FlowMatching().compute_loss(None, x), "model must be callable"),
        (lambda x: fm.FlowMatching().compute_loss(model, x.long()), "data must be"),
        (lambda x: fm.FlowMatching().compute_loss(model, x[0, 0]), "data needs a batch dimension"),
        (lambda x: fm.FlowMatching().compute_loss(model, (x, x[:1])), r"data\[1\] needs a batch dimension"),
        (lambda x: fm.FlowMatching().compute_loss(model, x, t=500), "t must be"),
        (lambda x: fm.FlowMatching().compute_loss(model, x, model_kwargs=[1]), "model_kwargs must be a dict"),
        (lambda x: fm.FlowMatching().compute_loss(lambda x, t: x[:1], x), "model_output has shape"),
        (
            lambda x: fm.FlowMatching().compute_loss(lambda x, t: {}, {"a": x}),
            r"model_output\['a'\] is missing",
        ),
        (lambda x: fm.FlowMatching().sample(model, x, steps=1, path=REVERSED), "path"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(2, 3))


def test_errors_name_the_leaf_of_the_data():
    flow, data = fm.FlowMatching(), {"video": torch.ones(2, 3), "audio": torch.ones(2, 4)}
    with pytest.raises(ValueError, match=r"model_output\['audio'\] has shape \[2, 3\]"):
        flow.compute_loss(lambda x, t: dict.fromkeys(x, x["video"]), data)
    with pytest.raises(ValueError, match=r"as data is.*noise\['audio'\] is missing"):
        flow.compute_loss(lambda x, t: x, data, noise={"video": data["video"]})


@pytest.mark.parametrize("padding", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["linear", "learned", "bridge"])
def test_masked_padding_acts_as_zeros_and_masked_context_is_kept(backend, name, padding):
    network, exponent = torch.nn.Linear(3, 3), torch.tensor(2.0, requires_grad=True)
    learned = fm.AffinePath(lambda t: t**exponent, lambda t: 1 - t)
    path = {"linear": REVERSED, "learned": learned, "bridge": fm.BridgePath(0.5)}[name]
    fields, t = torch.randn(3, 2, 4, 3), torch.rand(2)
    mask = torch.tensor([[False, True, True, False]] * 2)  # Frame 0 is context, and frame 3 is padding.

    def compute_gradients(compute_loss, padding):
        noise, data, z = fields.index_fill(2, torch.tensor(3), padding)
        loss = compute_loss(noise, data, z if path.needs_z else None)
        return loss, torch.autograd.grad(loss, [network.weight, exponent], materialize_grads=True)

    def mix_frames(x, t):
        return network(x + x.mean(1, keepdim=True))

    def compute_actual(noise, data, z):
        return fm.FlowMatching(path=path).compute_loss(mix_frames, data, noise=noise, t=t, z=z, mask=mask)

    def compute_expected(noise, data, z):
        pred = mix_frames(fm.interpolate(noise, data, t, path=path, z=z), t)
        return fm.flow_matching_loss(pred, noise, data, t, path=path, z=z, mask=mask)

    assert_close(compute_gradients(compute_actual, padding), compute_gradients(compute_expected, 0.0))


def test_masked_padding_on_se3_gives_finite_gradients():
    rotations = fm.manifolds.SO3()
    flow = fm.FlowMatching(path=fm.GeodesicPath((rotations, fm.manifolds.Euclidean())))
    data, network = (rotations.sample_uniform((2, 5, 3, 3)), torch.randn(2, 5, 3)), torch.nn.Linear(12, 6)
    for leaf in data:
        leaf[:, 4] = torch.nan

    def se3_model(x, t):
        return network(torch.cat([x[0].flatten(2), x[1]], -1)).chunk(2, -1)

    flow.compute_loss(se3_model, data, mask=(torch.arange(5) < 4).expand(2, 5)).backward()
    assert network.weight.grad.isfinite().all()
    assert network.weight.grad.any()
