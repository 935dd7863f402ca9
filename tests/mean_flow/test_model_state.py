"""The JVP and the prediction come from the same function, and the extra model calls leave no trace."""

import copy
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from tests.mean_flow.models import NULL_LABEL, Conditional, compute_gradients


def compute_with_object(model, noise, data, **options):
    return fm.MeanFlow(weighting=None).compute_loss(model, data, noise=noise, return_details=True, **options)


def compute_with_function(model, noise, data, **options):
    r, t = fm.sample_time_pair(len(data), equal_probability=0)
    return fm.mean_flow_loss(model, noise, data, r, t, weighting=None, return_details=True, **options)


with_each_loss = pytest.mark.parametrize("compute_result", [compute_with_object, compute_with_function])


def compile_with_other_random_numbers(function):
    """Draws other masks than eager code does, as Inductor does, without its compile time."""
    return torch.compile(function, backend=lambda graph, _: lambda *xs: (torch.rand(7), graph(*xs))[1])


def drop_elements(x):
    return F.dropout(x, 0.5)


def drop_attention_weights(x):
    """Each output is linear in x, with coefficients that depend on the mask."""
    values = x.view(-1, 1, 16, 16)
    zeros = torch.zeros_like(values)
    return F.scaled_dot_product_attention(zeros, zeros, values, dropout_p=0.5).flatten(1)


def checkpoint_layer(layer, use_reentrant):
    return lambda x: checkpoint(layer, x, use_reentrant=use_reentrant)


RANDOM_LAYERS = {
    "dropout": lambda: drop_elements,
    "attention dropout": lambda: drop_attention_weights,
    "compiled": lambda: compile_with_other_random_numbers(drop_elements),
    "checkpointed": lambda: checkpoint_layer(compile_with_other_random_numbers(drop_elements), False),
    "reentrant": lambda: checkpoint_layer(compile_with_other_random_numbers(drop_elements), True),
}


@with_each_loss
@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_tangent_has_the_dropout_mask_of_the_prediction(fast_backend, compute_result, name):
    """With noise 0, x_t = t v. For u = w M x_t the tangent is w M v = u / t, whatever the mask M is."""
    layer, weight, data = RANDOM_LAYERS[name](), torch.ones((), requires_grad=True), torch.randn(8, 256)
    predictions = {}

    def model(x, r, t):
        output = layer(weight * x)
        if torch.is_grad_enabled():
            predictions.update(zip(t.tolist(), output.detach()))
        return output

    loss, *_, r, t = compute_result(model, torch.zeros_like(data), data)
    loss.backward()
    pred = torch.stack([predictions[time] for time in t.tolist()])
    residual = pred - (data + ((r - t) / t)[:, None] * pred)
    expected = residual.square().mean(), 2 * (residual * pred).mean()
    torch.testing.assert_close((loss, weight.grad), expected, rtol=1e-4, atol=0)


def test_samples_with_equal_times_run_compiled_despite_dropout():
    batch_sizes = []

    def record_batch_size(graph, _):
        return lambda *inputs: (batch_sizes.append(len(inputs[-1])), graph(*inputs))[1]

    model = torch.compile(lambda x, r, t: drop_elements(x), backend=record_batch_size, dynamic=False)
    fm.MeanFlow().compute_loss(model, torch.randn(8, 4))
    assert batch_sizes == [6]


def test_call_with_gradients_runs_compiled_without_warnings():
    graphs, labels = [], torch.arange(8) % 3
    model = torch.compile(Conditional(), backend=lambda graph, _: graphs.append(graph) or graph)
    conditions = {"model_kwargs": {"labels": labels}, "uncond_kwargs": {"labels": NULL_LABEL}}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*global hooks")
        for _ in range(2):
            fm.MeanFlow(guidance=1.0, mixing=0.5).compute_loss(model, torch.randn(8, 5, 8), **conditions)
    assert len(graphs) == 1


class Counter(nn.Module):
    """It replaces its buffer, and keeps a Python attribute in step with it."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.count, self.total = self.count + 1, self.total + 1
        return x


@with_each_loss
@pytest.mark.parametrize("name", ["batch norm", "spectral norm", "counter"])
def test_buffers_are_updated_once(compute_result, name):
    spectral_layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    model = Conditional(
        {"batch norm": nn.BatchNorm1d(5), "spectral norm": spectral_layer, "counter": Counter()}[name]
    )
    expected_model, (noise, data), labels = copy.deepcopy(model), torch.randn(2, 4, 5, 8), torch.arange(4)
    loss, *_, r, t = compute_result(
        lambda *inputs, **kwargs: model(*inputs, **kwargs), noise, data, model_kwargs={"labels": labels}
    )
    options = {"model_kwargs": {"labels": labels}, "weighting": None, "separate_jvp": False}
    torch.testing.assert_close(loss, fm.mean_flow_loss(expected_model, noise, data, r, t, **options))
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict())
    assert getattr(model.layer, "count", 1) == 1


@pytest.mark.parametrize("separate_jvp", [None, False])
def test_model_may_write_its_arguments(separate_jvp):
    def model(x, r, t):
        r *= 1000
        t *= 1000
        return x.mul_(2)

    noise, data, r, t = inputs = (
        torch.zeros(1, 1),
        torch.ones(1, 1),
        torch.tensor([0.75]),
        torch.tensor([0.25]),
    )
    assert fm.mean_flow_loss(model, noise, data, r, t, weighting=None, separate_jvp=separate_jvp) == 2.25
    assert [x.item() for x in inputs] == [0, 1, 0.75, 0.25]


def test_model_may_write_its_conditions_and_reuse_its_output_buffer():
    buffer, data = torch.zeros(8, 2), torch.randn(8, 2)

    def write_in_place(x, r, t, y):
        return buffer[: len(x)].detach().copy_(x.mul_(y.add_(1)))

    losses = [
        fm.MeanFlow(guidance=1.0, mixing=0.5, weighting=None).compute_loss(
            model,
            data,
            model_kwargs={"y": torch.ones(8, 1)},
            uncond_kwargs={"y": 3.0},
            generator=torch.Generator().manual_seed(0),
        )
        for model in (write_in_place, lambda x, r, t, y: x * (y + 1))
    ]
    torch.testing.assert_close(*losses)


@with_each_loss
@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "RMSNorm", "BatchNorm1d", "InstanceNorm1d"])
def test_norms_under_autocast(fast_backend, compute_result, name):
    arguments = {"GroupNorm": (1, 5), "BatchNorm1d": (5,), "InstanceNorm1d": (5, 1e-5, 0.1, True)}.get(
        name, (8,)
    )
    model = Conditional(nn.Sequential(nn.Linear(8, 8), getattr(nn, name)(*arguments)))
    (noise, data), options = torch.randn(2, 8, 5, 8), {"model_kwargs": {"labels": torch.arange(8) % 3}}
    with torch.autocast(data.device.type, torch.bfloat16):
        loss, *_, r, t = compute_result(model, noise, data, **options)
    expected = fm.mean_flow_loss(model, noise, data, r, t, weighting=None, separate_jvp=False, **options)
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0)
    torch.testing.assert_close(
        compute_gradients(loss, model), compute_gradients(expected, model), rtol=0.1, atol=0.01
    )


@with_each_loss
def test_nested_autocast_gives_every_gradient(compute_result):
    """Accelerate wraps a model's forward method in autocast, and a training loop may enter it again."""
    layer = nn.Linear(8, 8)
    model = torch.autocast("cpu", torch.bfloat16)(lambda x, r, t: layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        loss = compute_result(model, *torch.randn(2, 4, 8)).loss
    assert all(gradient.any() for gradient in compute_gradients(loss, layer))


def test_exception_restores_the_model_and_torch():
    counter, apply = Counter(), torch.utils.checkpoint.CheckpointFunction.apply

    def model(x, r, t):
        counter(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fm.MeanFlow().compute_loss(model, torch.randn(4, 2))
    assert counter.total == 0 and torch.is_grad_enabled()
    assert torch.utils.checkpoint.CheckpointFunction.apply == apply
    counter(None)
    assert counter.total == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_step_does_not_synchronize_and_can_be_captured_on_gpu():
    model, data = Conditional().cuda(), torch.randn(6, 5, 8, device="cuda")
    conditions = {
        "model_kwargs": {"labels": torch.arange(6).cuda() % 3},
        "uncond_kwargs": {"labels": NULL_LABEL},
    }
    flow = fm.MeanFlow(guidance=1.0, mixing=0.5, weighting=None)

    def run_step():
        result = flow.compute_loss(model, data, noise=data.flip(0), **conditions, return_details=True)
        compute_gradients(result.loss, model)
        return result._replace(loss=result.loss.detach())

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        result = run_step()
    times = []
    for _ in range(2):
        graph.replay()
        assert result.loss.isfinite() and 1 <= (result.r != result.t).sum() <= 2
        times.append(result.t.clone())
    assert not torch.equal(*times)


def test_concurrent_losses_restore_the_state_of_torch():
    """The thread that starts first also finishes first, so the calls cannot be nested."""
    original_attributes = dict(vars(torch.utils.checkpoint))

    def compute_loss(delay):
        time.sleep(delay)
        fm.mean_flow_loss(lambda x, r, t: time.sleep(0.05) or 2 * x, *torch.randn(2, 2, 3), 0.75, 0.25)

    compute_loss(0)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compute_loss, [0, 0.02]))
    assert vars(torch.utils.checkpoint) == original_attributes
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1
