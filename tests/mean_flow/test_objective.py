"""`MeanFlow`: its variants against their formulas, the samples that get a JVP, and their conditions."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmkernels as fm
from tests.mean_flow.models import NULL_LABEL, Conditional, compute_gradients

REVERSED = fm.LinearPath().reversed()


class CallRecorder(nn.Module):
    """Records the arguments of each call, whether x had a tangent, and whether gradients were enabled."""

    def __init__(self, model=lambda x, r, t, **kwargs: 0.5 * x):
        super().__init__()
        self.model, self.calls = model, []

    def forward(self, x, r, t, **kwargs):
        x_primal, tangent = forward_ad.unpack_dual(x)
        times = {"r": r.clone(), "t": forward_ad.unpack_dual(t).primal.clone()}
        flags = {"is_jvp": tangent is not None, "has_grad": torch.is_grad_enabled()}
        self.calls.append(SimpleNamespace(x=x_primal.clone(), kwargs=kwargs, **times, **flags))
        return self.model(x, r, t, **kwargs)


def compute_loss_by_formula(model, noise, data, r, t, labels, options):
    """Evaluates the published formulas on the reversed linear path. `labels` has the dropped conditions."""
    guidance, mixing = options.get("guidance", 1.0), options.get("mixing", 0.0)
    scale, (low, high) = getattr(guidance, "scale", guidance), getattr(guidance, "interval", (0, 1))
    x_t, velocity = torch.lerp(data, noise, t[:, None, None]), noise - data
    with torch.no_grad():
        cond, uncond = (model(x_t, t, t, y) for y in (labels, torch.full_like(labels, NULL_LABEL)))
    is_guided = (labels != NULL_LABEL) & (t >= low) & (t <= high)
    guided = scale * velocity + mixing * cond + (1 - scale - mixing) * uncond
    velocity = guided.where(is_guided[:, None, None], velocity)
    direction = cond if options.get("improved") else velocity
    with sdpa_kernel(SDPBackend.MATH):
        pred, tangent = torch.func.jvp(
            lambda x, t: model(x, r, t, labels), (x_t, t), (direction, torch.ones_like(t))
        )
    sums = (pred - (velocity - (t - r)[:, None, None] * tangent).detach()).square().sum((1, 2))
    return (sums / (sums.detach() + 0.01) ** 0.5).mean(), velocity


VARIANTS = {
    "unguided": {"drop_probability": 0.0},
    "dropped conditions": {},
    "scale": {"guidance": 3.0},
    "paper": {"guidance": 1.0, "mixing": 0.5},
    "no unconditional term": {"guidance": 0.25, "mixing": 0.75},
    "interval": {"guidance": fm.Guidance(1.5, interval=(0.5, 0.8)), "mixing": 0.25},
    "improved": {"improved": True},
    "improved and guided": {"improved": True, "guidance": 1.0, "mixing": 0.5},
    "no equal times": {"guidance": 1.0, "mixing": 0.5, "equal_probability": 0.0},
    "only equal times": {"guidance": 1.0, "mixing": 0.5, "improved": True, "equal_probability": 1.0},
}


def assert_matches_formula(model, options, dtype, tolerance):
    options = {"drop_probability": 0.3} | options
    recorder, (noise, data) = CallRecorder(model), torch.randn(2, 14, 5, 8, dtype=dtype)
    expected_model, labels = copy.deepcopy(model).double(), torch.randint(NULL_LABEL, (14,))
    result = fm.MeanFlow(path=REVERSED, power=0.5, **options).compute_loss(
        recorder,
        data,
        noise=noise,
        model_kwargs={"labels": labels},
        uncond_kwargs={"labels": NULL_LABEL},
        return_details=True,
    )
    used_labels = recorder.calls[-1].kwargs["labels"]
    assert ((used_labels == labels) | (used_labels == NULL_LABEL)).all()
    batch = [x.double() for x in (noise, data, result.r, result.t)]
    loss, velocity = compute_loss_by_formula(expected_model, *batch, used_labels, options)
    torch.testing.assert_close(
        (result.loss, result.velocity, compute_gradients(result.loss, model)),
        (loss, velocity, compute_gradients(loss, expected_model)),
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_its_formula_in_float64(name):
    assert_matches_formula(Conditional().double(), VARIANTS[name], torch.float64, 1e-11)


@pytest.mark.parametrize("name", ["unguided", "interval", "improved and guided"])
def test_variant_matches_its_formula_on_the_kernels(fast_backend, name):
    assert_matches_formula(Conditional(), VARIANTS[name], torch.float32, 1e-4)


def test_batch_norm_gets_the_jvp_of_the_whole_batch():
    model = Conditional(nn.BatchNorm1d(5, track_running_stats=False)).double()
    assert_matches_formula(model, VARIANTS["improved and guided"], torch.float64, 1e-11)


def test_only_samples_with_unequal_times_get_a_jvp():
    model = CallRecorder()
    result = fm.MeanFlow().compute_loss(model, torch.randn(16, 2), return_details=True)
    jvp_call, gradient_call = model.calls
    assert (jvp_call.is_jvp, jvp_call.has_grad) == (True, False)
    assert (gradient_call.is_jvp, gradient_call.has_grad, len(gradient_call.x)) == (False, True, 16)
    assert sorted(jvp_call.t.tolist()) == sorted(result.t[result.r != result.t].tolist())
    assert len(jvp_call.t) == 4


def test_mixing_reuses_the_prediction_for_equal_times():
    model, conditions = CallRecorder(), {"model_kwargs": {"y": torch.ones(16)}, "uncond_kwargs": {"y": 0.0}}
    fm.MeanFlow(guidance=1.0, mixing=0.5).compute_loss(model, torch.randn(16, 2), **conditions)
    assert [len(call.x) for call in model.calls] == [16, 4, 4, 16]


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 6])
def test_each_position_gets_unequal_times_equally_often(monkeypatch, batch_size, is_distributed):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: is_distributed)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    masks, counts = [], set()
    for _ in range(3000):
        partition, is_unequal = fm.mean_flow.times.sample_partition(
            batch_size, 0.75, torch.device("cpu"), None
        )
        assert not is_unequal[partition.remaining].any()
        masks.append(is_unequal)
        counts.add(len(partition.selected))
    assert (torch.stack(masks).float().mean(0) - 0.25).abs().max() < 0.03
    assert counts == ({batch_size // 4 + 1} if is_distributed else {batch_size // 4, batch_size // 4 + 1})


def test_times_and_dropped_conditions_have_their_distributions():
    model, labels = CallRecorder(), torch.zeros(20_000, dtype=torch.int64)
    conditions = {"model_kwargs": {"labels": labels}, "uncond_kwargs": {"labels": 1}}
    *_, r, t = fm.MeanFlow().compute_loss(model, torch.zeros(20_000, 1), **conditions, return_details=True)
    # The smaller and the larger of two uniform times have the means 1/3 and 2/3.
    statistics = torch.stack([t.mean(), r[r != t].mean(), model.calls[-1].kwargs["labels"].float().mean()])
    torch.testing.assert_close(statistics, torch.tensor([1 / 3, 2 / 3, 0.1]), rtol=0, atol=0.01)
    assert not labels.any()


def test_generator_is_the_only_source_of_randomness():
    flow, data, state = fm.MeanFlow(guidance=2.0), torch.randn(7, 2), torch.get_rng_state()
    conditions = {"model_kwargs": {"y": torch.ones(7, 1)}, "uncond_kwargs": {"y": 0.0}}
    first, second = (
        copy.compute_loss(
            lambda x, r, t, y: x * y, data, **conditions, generator=torch.Generator().manual_seed(1)
        )
        for copy in (flow, pickle.loads(pickle.dumps(flow)))
    )
    assert first == second and torch.equal(state, torch.get_rng_state())


def test_conditions_are_sliced_with_their_samples():
    model, indices = CallRecorder(), torch.arange(8.0)
    kwargs = {
        "nested": {"a": [indices, indices[:, None]]},
        "table": indices,
        "ids": torch.ones(3),
        "size": (8, 8),
    }
    data = indices[:, None]
    fm.MeanFlow().compute_loss(model, data, noise=data, model_kwargs=kwargs, shared_kwargs=["table"])
    call = model.calls[0]
    torch.testing.assert_close(call.kwargs["nested"]["a"], [call.x[:, 0], call.x])
    assert call.kwargs["table"] is indices and call.kwargs["ids"] is kwargs["ids"]
    assert call.kwargs["size"] == (8, 8)


def test_error_for_a_condition_in_a_closure_names_model_kwargs():
    labels = torch.arange(8.0)
    with pytest.raises(RuntimeError, match=r"failed on 2 of 8 samples\. Only the tensors in model_kwargs"):
        fm.MeanFlow().compute_loss(lambda x, r, t: x * labels, torch.randn(8))


def test_null_embedding_is_broadcast_and_trained():
    null_embedding = torch.ones(1, 2, requires_grad=True)
    loss = fm.MeanFlow(guidance=2.0, drop_probability=1.0).compute_loss(
        lambda x, r, t, extra: x * extra["text"],
        torch.randn(8, 2),
        model_kwargs={"extra": {"text": torch.zeros(8, 2)}},
        uncond_kwargs={"extra": {"text": null_embedding}},
    )
    assert torch.autograd.grad(loss, null_embedding)[0].abs().min() > 0


def test_masked_padding_matches_the_reference():
    model, (noise, data), mask = Conditional(), torch.randn(2, 8, 5, 8), torch.rand(8, 5) < 0.6
    options = {"model_kwargs": {"labels": torch.arange(8) % 3}, "mask": mask, "weight": torch.rand(8)}
    padded, cleared = (data.where(mask[..., None], value) for value in (torch.nan, 0.0))
    loss, *_, r, t = fm.MeanFlow().compute_loss(model, padded, noise=noise, **options, return_details=True)
    expected = fm.reference.mean_flow_loss(model, noise, cleared, r, t, **options)
    torch.testing.assert_close(*[(x, compute_gradients(x, model)) for x in (loss, expected)])


def test_optimal_transport_pairs_within_groups():
    model, groups = CallRecorder(), torch.tensor([0, 0, 1, 1])
    noise, data = torch.tensor([[[10.0], [0.0], [30.0], [20.0]], [[21.0], [31.0], [1.0], [11.0]]])
    flow, options = fm.MeanFlow(coupling="ot"), {"noise": noise, "model_kwargs": {"labels": groups}}
    result = flow.compute_loss(model, data, **options, groups=groups, return_details=True)
    assert result.velocity.flatten().tolist() == [21, 21, -19, -19]
    with pytest.raises(ValueError, match=r"model_kwargs\['labels'\] has a row for each sample"):
        flow.compute_loss(model, data, **options)


def test_empty_batch_has_zero_loss():
    assert fm.MeanFlow().compute_loss(CallRecorder(), torch.zeros(0, 2)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixing": 0.5}, "mixing requires guidance"),
        ({"guidance": 1.0, "mixing": 1.0}, "mixing must be less than 1"),
        ({"guidance": fm.Guidance(2.0, rescale=0.5)}, "no rescale"),
        ({"equal_probability": 75}, "equal_probability must be at most 1"),
        ({"drop_probability": -0.1}, "drop_probability must be at least 0"),
        ({"weighting": None, "power": 1.0}, "power requires"),
        ({"mean": 0.0}, "mean is not an option"),
        ({"coupling": "exact"}, "coupling must be one of"),
        ({"path": fm.GeodesicPath(fm.manifolds.Sphere())}, "path must be in Euclidean space"),
    ],
    ids=str,
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        fm.MeanFlow(**options)


INVALID_CONDITIONS = {
    "guidance requires uncond_kwargs": lambda y: {"model_kwargs": {"y": y}, "uncond_kwargs": None},
    r"uncond_kwargs\['y'\] has shape \[3\]": lambda y: {
        "model_kwargs": {"y": y},
        "uncond_kwargs": {"y": y[:3]},
    },
    r"model_kwargs\['y'\] must be a tensor of shape \[8, ...\]": lambda y: {"model_kwargs": {"y": y[:3]}},
    r"\['z'\] is a sparse": lambda y: {"model_kwargs": {"y": y, "z": y.to_sparse()}},
    r"\['z'\] is a list of 8": lambda y: {"model_kwargs": {"y": y, "z": y.tolist()}},
    r"\['z'\] is a SimpleNamespace": lambda y: {"model_kwargs": {"y": y, "z": SimpleNamespace(y=y)}},
    r"\['z'\] is a ndarray": lambda y: {"model_kwargs": {"y": y, "z": y.numpy()}},
    r"\['z'\] of shape \[3, 8\]": lambda y: {"model_kwargs": {"y": y, "z": y.expand(3, 8)}},
    "shared_kwargs has 'z'": lambda y: {"model_kwargs": {"y": y}, "shared_kwargs": ["z"]},
}


@pytest.mark.parametrize("message", INVALID_CONDITIONS)
def test_invalid_conditions_are_named(message):
    arguments = {"uncond_kwargs": {"y": 0.0}} | INVALID_CONDITIONS[message](torch.ones(8))
    with pytest.raises(ValueError, match=message):
        fm.MeanFlow(guidance=2.0).compute_loss(lambda x, r, t, y, z: x * z[0], torch.randn(8), **arguments)
