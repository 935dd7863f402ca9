"""The MeanFlow loss and its pairs of times."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from tests.mean_flow.models import Linear, Transformer

FORWARD, REVERSED = fm.LinearPath(), fm.LinearPath().reversed()


def make_batch(path=FORWARD):
    """noise, data, r and t."""
    return *torch.randn(2, 3, 5, 8), *fm.sample_time_pair(3, equal_probability=0, path=path)


def compute_loss_and_gradients(compute_loss, model, *batch, **options):
    loss = compute_loss(model, *batch, **options)
    return loss, torch.autograd.grad(loss.sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weighting": None}, 0.5625),
        ({}, 1.125 / 1.135),
        ({"power": 0.5}, 1.125 / 1.135**0.5),
        ({"weighting": "adaptive_mean"}, 0.5625 / 0.5635),
    ],
    ids=str,
)
@pytest.mark.parametrize("ops", [fm, fm.reference], ids=["fused", "reference"])
def test_worked_value(backend, ops, options, expected):
    """u = x (r - t) at x = 0.5 and v = 1 is 0.25. du/dt = v (r - t) - x = 0, so the target is 1."""
    loss = ops.mean_flow_loss(
        lambda x, r, t: x * (r - t)[:, None], torch.zeros(1, 2), torch.ones(1, 2), 1.0, 0.5, **options
    )
    assert loss.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("path", [FORWARD, REVERSED, fm.CosinePath(), fm.CosinePath().reversed()], ids=str)
def test_exact_average_velocity_has_zero_loss_and_samples_exactly(path):
    """With a single data point the flow is known in closed form."""
    point = torch.randn(4, dtype=torch.float64)

    def compute_average_velocity(x, r, t):
        start, end = path.schedule(t[:, None]), path.schedule(r[:, None])
        x_r = end.alpha * point + end.beta * (x - start.alpha * point) / start.beta
        return (x_r - x) / (r - t)[:, None]

    noise = torch.randn(16, 4, dtype=torch.float64)
    r, t = fm.sample_time_pair(16, equal_probability=0, path=path)
    batch = noise, point.expand(16, 4), r, t
    assert fm.mean_flow_loss(compute_average_velocity, *batch, path=path, weighting=None) < 1e-20
    for steps in (1, 3):
        for ops in (fm, fm.reference):
            samples = ops.mean_flow_sample(compute_average_velocity, noise, steps=steps, path=path)
            torch.testing.assert_close(samples, point.expand(16, 4))


@settings(max_examples=12)
@given(
    path=st.sampled_from([FORWARD, REVERSED, fm.CosinePath(), fm.LinearPath(0.1).reversed()]),
    weighting=st.sampled_from([None, "adaptive", "adaptive_mean"]),
    reduction=st.sampled_from(["mean", "sample"]),
    separate_jvp=st.booleans(),
    is_noise_lazy=st.booleans(),
)
def test_matches_float64_reference(fast_backend, path, weighting, reduction, separate_jvp, is_noise_lazy):
    torch.manual_seed(0)
    model, (noise, data, r, t) = Transformer(), make_batch(path)
    noise = fm.lazy_noise(data) if is_noise_lazy else noise
    options = {"path": path, "weighting": weighting, "reduction": reduction, "model_kwargs": {"shift": 0.3}}
    options["power"] = weighting and 0.75
    actual = compute_loss_and_gradients(
        fm.mean_flow_loss, model, noise, data, r, t, separate_jvp=separate_jvp, **options
    )
    batch = [x.double() for x in (noise.tensor() if is_noise_lazy else noise, data, r, t)]
    with fm.use_backend("reference"):
        expected = compute_loss_and_gradients(
            fm.reference.mean_flow_loss, copy.deepcopy(model).double(), *batch, **options
        )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5, check_dtype=False)


@settings(max_examples=30)
@given(data=st.data())
def test_random_options_match_float64_reference(fast_backend, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(0)
    layer, batch = Linear(8, 8), make_batch()
    mask = choose(
        None, False, torch.tensor([True, False, True]), torch.rand(3, 5) < 0.6, torch.rand(1, 1, 8) < 0.6
    )
    options = {
        "velocity": choose(None, torch.randn(3, 5, 8)),
        "jvp_direction": choose(None, torch.randn(3, 5, 8)),
        "weighting": choose(None, "adaptive", "adaptive_mean"),
        "weight": choose(None, 2.0, torch.rand(3), torch.rand(3, 5)),
        "mask": mask,
        "separate_jvp": choose(None, False),
        **choose({}, {"reduction": "sample"}, {"denominator": 7}, {"denominator": torch.tensor(7.0)}),
    }

    def compute_results(ops, layer, batch):
        result = ops.mean_flow_loss(
            lambda *x: (layer(*x), 2 * layer(*x)), *batch, **options, return_details=True
        )
        return result, torch.autograd.grad(result.loss.sum() + result.extras[0].mean(), layer.weight)

    actual = compute_results(fm, layer, batch)
    with fm.use_backend("reference"):
        expected = compute_results(fm.reference, copy.deepcopy(layer).double(), [x.double() for x in batch])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"velocity": 3.0}, (0.25 - 3 - 0.5 * 1) ** 2),
        ({"jvp_direction": 3.0}, (0.25 - 1 - 0.5 * 1) ** 2),
        ({"velocity": 3.0, "jvp_direction": 1.0}, (0.25 - 3) ** 2),
    ],
    ids=str,
)
def test_worked_value_with_other_velocities(options, expected):
    """For u = x (r - t) at x = 0.5, du/dt along the direction d is 0.5 d - 0.5."""
    options = {name: torch.full((1, 1), value) for name, value in options.items()}
    batch = torch.zeros(1, 1), torch.ones(1, 1), 1.0, 0.5
    assert fm.mean_flow_loss(lambda x, r, t: x * (r - t), *batch, weighting=None, **options) == expected


def test_masked_nan_reaches_no_gradient(fast_backend):
    model, (noise, data, r, t), mask = Transformer(), make_batch(), torch.rand(3, 5) < 0.6
    results = []
    for padding in (torch.nan, 0.0):
        padded = data.where(mask[..., None], padding)
        options = {"mask": mask, "velocity": padded, "jvp_direction": padded}
        results.append(compute_loss_and_gradients(fm.mean_flow_loss, model, noise, padded, r, t, **options))
    torch.testing.assert_close(*results)


def test_overflowing_tangent_is_ignored_for_equal_times(backend):
    def model(x, r, t):
        return x.half() + ((t.half() - 0.5) * 1000 * 1000)[:, None]

    assert fm.mean_flow_loss(model, torch.zeros(1, 2), torch.ones(1, 2), 0.5, 0.5, weighting=None) == 0.25


@pytest.mark.parametrize("use_autocast", [False, True])
def test_bf16_model(fast_backend, use_autocast):
    model, batch = Transformer(), make_batch()
    expected = fm.reference.mean_flow_loss(model, *batch, weighting=None)
    with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=use_autocast):
        dtype = torch.float32 if use_autocast else torch.bfloat16
        loss = fm.mean_flow_loss(model.to(dtype), *batch, weighting=None, dtype=dtype)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_equal_times_give_flow_matching_loss():
    model, (noise, data, _, t) = Transformer(), make_batch()
    pred = model(fm.interpolate(noise, data, t), t, t)
    for options in ({}, {"mask": torch.rand(3, 5) < 0.6, "weight": torch.rand(3)}, {"denominator": 7}):
        expected = fm.flow_matching_loss(pred, noise, data, t, **options)
        torch.testing.assert_close(
            fm.mean_flow_loss(model, noise, data, t, t, weighting=None, **options), expected
        )


def test_separate_jvp_repeats_dropout_masks(fast_backend):
    model, batch, losses = Transformer(dropout=0.3), make_batch(), []
    model.layer.self_attn.dropout = 0.0
    for separate_jvp in (False, True):
        torch.manual_seed(1)
        losses.append(fm.mean_flow_loss(model, *batch, weighting=None, separate_jvp=separate_jvp))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_model(use_reentrant):
    model, batch = Transformer(), make_batch()
    loss = fm.mean_flow_loss(
        lambda x, r, t: checkpoint(model, x.requires_grad_(), r, t, use_reentrant=use_reentrant), *batch
    )
    loss.backward()
    actual = loss, [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(actual, compute_loss_and_gradients(fm.mean_flow_loss, model, *batch))


@pytest.mark.parametrize("separate_jvp", [False, True])
def test_distributed_data_parallel(separate_jvp):
    model, batch = Transformer(), make_batch()
    expected = compute_loss_and_gradients(fm.reference.mean_flow_loss, model, *batch)[1]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            model.zero_grad()
            fm.mean_flow_loss(wrapped, *batch, separate_jvp=separate_jvp).backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_compiled_submodule_runs_eagerly_in_jvp():
    graphs, model, batch = [], Linear(8, 8), make_batch()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(
        fm.mean_flow_loss(compiled, *batch, separate_jvp=False), fm.reference.mean_flow_loss(model, *batch)
    )
    assert not graphs
    fm.mean_flow_loss(compiled, *batch)
    assert len(graphs) == 1


def test_compiles_without_graph_breaks():
    model, batch = Linear(8, 8), make_batch()
    compiled = torch.compile(fm.mean_flow_loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        compute_loss_and_gradients(compiled, model, *batch),
        compute_loss_and_gradients(fm.reference.mean_flow_loss, model, *batch),
    )


def test_functional_gradient():
    model, batch = Transformer(), make_batch()

    def compute_loss(parameters):
        return fm.mean_flow_loss(
            lambda *inputs: torch.func.functional_call(model, parameters, inputs), *batch
        )

    actual = torch.func.grad(compute_loss)(dict(model.named_parameters()))
    torch.testing.assert_close(
        list(actual.values()), compute_loss_and_gradients(fm.mean_flow_loss, model, *batch)[1]
    )


@pytest.mark.parametrize("path", [FORWARD, REVERSED], ids=str)
def test_misordered_times_are_rejected_before_the_model_runs(path):
    noise, data, r, t = make_batch(path)
    for times in ((t, r), (t[0].item(), r[0].item())):
        with pytest.raises(ValueError, match="r must be at least as close to the data as t"):
            fm.mean_flow_loss(lambda *_: pytest.fail("the model ran"), noise, data, *times, path=path)


@pytest.mark.parametrize("path", [FORWARD, REVERSED], ids=str)
def test_misordered_times_give_nan_where_they_cannot_be_read(backend, monkeypatch, path):
    monkeypatch.setattr("fmkernels.mean_flow.times.can_read_values", lambda *_: False)
    noise, data, r, t = make_batch(path)
    r[1], t[1] = t[1].item(), r[1].item()
    losses = fm.mean_flow_loss(Linear(8, 8), noise, data, r, t, path=path, reduction="sample")
    assert losses.isnan().tolist() == [False, True, False]


INVALID_ARGUMENTS = [
    (lambda: {"r": torch.ones(3, 5)}, ValueError, "r must have shape"),
    (lambda: {"r": torch.full((3,), 2.0)}, ValueError, r"r must .* \[0, 1\]"),
    (lambda: {"t": 0}, TypeError, "t must be a float"),
    (lambda: {"noise": torch.ones(3, 5)}, ValueError, "noise has shape"),
    (lambda: {"weighting": "cosmap"}, ValueError, "weighting must be one of"),
    (lambda: {"weighting": None, "power": 1.0}, ValueError, "power requires"),
    (lambda: {"power": -1.0}, ValueError, "power must be at least 0"),
    (lambda: {"reduction": "none"}, ValueError, "reduction must be one of"),
    (lambda: {"model_kwargs": [1]}, TypeError, "model_kwargs must be a dict"),
    (lambda: {"model": None}, TypeError, "model must be callable"),
    (lambda: {"model": lambda x, r, t: (x, x)}, TypeError, "model_output must be .* return_details"),
    (lambda: {"velocity": torch.ones(3, 5)}, ValueError, "velocity has shape"),
    (lambda: {"jvp_direction": 1.0}, TypeError, "jvp_direction must be"),
    (lambda: {"mask": torch.ones(3)}, TypeError, "mask must be boolean"),
    (lambda: {"weight": torch.ones(5)}, ValueError, "weight has shape"),
    (lambda: {"denominator": -1}, ValueError, "denominator must not be negative"),
    (lambda: {"model": lambda x, r, t: x[:, 0]}, ValueError, "model_output has shape"),
    (lambda: {"model": lambda x, r, t: x.detach()}, ValueError, "has no tangent"),
]


@pytest.mark.parametrize(("make_changes", "error_type", "message"), INVALID_ARGUMENTS)
def test_invalid_loss_arguments(make_changes, error_type, message):
    arguments = dict(zip(["model", "noise", "data", "r", "t"], [Linear(8, 8), *make_batch()]))
    with pytest.raises(error_type, match=message):
        fm.mean_flow_loss(**arguments | make_changes())


def test_empty_batch_has_zero_loss():
    assert fm.mean_flow_loss(Linear(8, 8), *(x[:0] for x in make_batch())) == 0


@pytest.mark.parametrize("path", [FORWARD, REVERSED], ids=str)
def test_time_pair_distribution(fast_backend, path):
    r, t = fm.sample_time_pair(40_000, path=path)
    progress_r, progress_t = (1 - r, 1 - t) if path.is_reversed else (r, t)
    assert (progress_r >= progress_t).all()
    # The smaller and the larger of two uniform times have the means 1/3 and 2/3.
    statistics = torch.stack([(r == t).float().mean(), progress_t.mean(), progress_r[r != t].mean()])
    torch.testing.assert_close(statistics, torch.tensor([0.75, 1 / 3, 2 / 3]), rtol=0, atol=0.01)


def test_time_pair_options():
    options = {"distribution": "logit_normal", "mean": -2.0, "std": 0.01}
    first, second = (
        fm.sample_time_pair(9, generator=torch.Generator().manual_seed(3), **options) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (torch.stack(first).logit() + 2).abs().max() < 0.1
    with pytest.raises(ValueError, match="equal_probability must be at most 1"):
        fm.sample_time_pair(9, equal_probability=75)
