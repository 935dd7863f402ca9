"""GraphSampler on a mock graph, and on CUDA graphs if there is a GPU."""

import copy
import dataclasses
import functools
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.graphs.conftest import requires_gpu


@dataclasses.dataclass(slots=True)
class Condition:
    tensors: list
    scale: float = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.config = nn.Linear(4, 4), types.SimpleNamespace(gain=1.0)
        self.layer.scaling, self.layer.merged_adapters = {"default": 0.5}, []
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x, t, bias=0.0, condition=None):
        if isinstance(x, dict):
            return {name: self(leaf, t, bias) for name, leaf in x.items()}
        adapter = 0 if self.layer.merged_adapters else self.layer.scaling["default"] * x
        bias = bias if condition is None else condition.scale * sum(condition.tensors)
        hidden = self.layer(x.to(self.offset.dtype)) + adapter + bias + self.offset + t[:, None]
        return self.config.gain * hidden.sin() + self.training


def assert_matches_sample(sampler, model, x, fixed_options, **options):
    """Compares the results for one seed, and the generator states after them."""
    results = []
    for solve in (sampler, lambda x, **options: fm.sample(model, x, **fixed_options, **options)):
        torch.manual_seed(results[0][2] if results else (seed := torch.randint(1000, ()).item()))
        results.append((solve(x, **options), torch.rand(2), seed))
    assert_close(*results)
    return results[0][0]


OPTIONS = {
    "euler": lambda: {},
    "unipc trajectory": lambda: {"method": "unipc", "trajectory": True},
    "rk4 guidance": lambda: {"method": "rk4", "guidance": lambda t: 1 + t, "uncond_kwargs": {"bias": 1.0}},
    "doubled": lambda: {"guidance": 2.0, "uncond": "first", "uncond_kwargs": {"bias": torch.randn(2, 4)}},
    "sde": lambda: {"eta": 0.7, "return_log_density": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_replay_matches_sample_for_new_values(device, name):
    model, options = Model(), {"steps": 3, **OPTIONS[name]()}
    sampler, results, copies = fm.GraphSampler(model, **options), [], []
    for index in range(3):
        with torch.inference_mode(index == 0):
            kwargs = {"bias": torch.randn(2, 4)}
            result = assert_matches_sample(sampler, model, torch.randn(2, 4), options, model_kwargs=kwargs)
        results.append(result[0])
        copies.append(result[0].clone())
    assert sampler.graph_count == 1
    assert_close(results, copies, rtol=0, atol=0)


def test_tensors_in_containers_and_options_are_copied_in(device):
    model = Model()
    sampler = fm.GraphSampler(model, steps=2)
    for _ in range(3):
        options = {
            "model_kwargs": {"condition": Condition([torch.randn(4), torch.randn(2, 1)])},
            "inpaint": fm.Inpaint(torch.randn(2, 4), torch.rand(2, 4) < 0.5),
            "guidance": fm.Guidance(3 * torch.rand(2), rescale=0.5),
            "uncond_kwargs": {"condition": None},
            "path": fm.CosinePath(),
        }
        assert_matches_sample(sampler, model, fm.lazy_noise(torch.empty(2, 4)), {"steps": 2}, **options)
        state = {"video": torch.randn(2, 4), "audio": torch.randn(2, 4).bfloat16()}
        assert_matches_sample(sampler, model, state, {"steps": 2}, eta=0.5)
    assert sampler.graph_count == 2


def test_generator_is_consumed_as_in_sample(device):
    model, x = Model(), torch.randn(2, 4)
    sampler = fm.GraphSampler(model, steps=3, eta=0.7)
    for seed, generator_device in enumerate([device, device, "cpu"]):
        first, second = (torch.Generator(generator_device).manual_seed(seed) for _ in range(2))
        assert_close(sampler(x, generator=first), fm.sample(model, x, steps=3, eta=0.7, generator=second))
        assert first.get_state().equal(second.get_state())
    assert sampler.graph_count == len({device.type, "cpu"})


def replace_state(model):
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=True)


CHANGES = {
    "eval": lambda model: model.eval(),
    "assign": replace_state,
    "data": lambda model: setattr(model.layer.weight, "data", 2 * model.layer.weight.data),
    "transposed": lambda model: setattr(model.layer.weight, "data", model.layer.weight.data.T),
    "to": lambda model: model.to(torch.bfloat16),
    "buffer": lambda model: setattr(model, "offset", model.offset + 1),
    "list": lambda model: model.layer.merged_adapters.append("default"),
    "dict": lambda model: model.layer.scaling.update(default=2.0),
    "config": lambda model: setattr(model.config, "gain", 2.0),
    "hook": lambda model: model.layer.register_forward_hook(lambda module, inputs, output: -output),
    "submodule": lambda model: setattr(model.layer, "forward", torch.tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_to_the_model_captures_again(device, name):
    model, x = Model(), torch.randn(2, 4)
    sampler = fm.GraphSampler(model.forward, steps=2)
    before = sampler(x)
    CHANGES[name](model)
    for _ in range(2):
        assert not assert_matches_sample(sampler, model, x, {"steps": 2}).equal(before)
    assert sampler.graph_count == 2


def test_in_place_weight_update_needs_no_capture(device):
    model, x = Model(), torch.randn(2, 4)
    sampler = fm.GraphSampler(model, steps=2)
    for _ in range(3):
        for is_autocast in (False, True):
            with torch.autocast(device.type, torch.bfloat16, enabled=is_autocast):
                assert_matches_sample(sampler, model, x, {"steps": 2})
        model.layer.weight.data.mul_(2)
        model.config.gain = float("1")  # An equal value in a new object.
    assert sampler.graph_count == 2


def test_python_arguments_and_closures_are_in_the_key(device):
    model, x, scale = Model(), torch.randn(2, 4), 2.0
    options = {"steps": 2, "guidance": lambda t: scale, "uncond_kwargs": {"bias": -1.0}}
    sampler = fm.GraphSampler(model, **options)
    for bias, scale in [(1.0, 2.0), (2.0, 2.0), (2.0, 3.0), (1.0, 2.0)]:  # noqa: B007
        assert_matches_sample(sampler, model, x, options, model_kwargs={"bias": bias})
    assert sampler.graph_count == 3


def test_aliased_arguments_are_not_assumed_to_stay_aliased(device):
    model, x = Model(), torch.randn(2, 4)
    sampler = fm.GraphSampler(model, steps=2)
    for bias in (x, x + 1):
        assert_matches_sample(sampler, model, x, {"steps": 2}, model_kwargs={"bias": bias})


def test_model_may_write_and_cache_in_its_arguments(device):
    def model(x, t, call_count, cache):
        call_count += 1
        return cache.setdefault("first", x.sin()) * call_count

    sampler, call_count = fm.GraphSampler(model, steps=2), torch.zeros(())
    for index in range(3):
        x = torch.randn(2, 4)
        actual = sampler(x, model_kwargs={"call_count": call_count, "cache": {}})
        assert_close(actual, x + x.sin() * (4 * index + 3) / 2)
    assert call_count == 6 and sampler.graph_count == 1


def test_state_that_each_solve_changes_raises(device):
    model, x = Model(), torch.randn(2, 4)
    model.layer.call_count = 0
    model.layer.register_forward_pre_hook(lambda layer, _: setattr(layer, "call_count", layer.call_count + 1))
    with pytest.raises(RuntimeError, match=r"changes model\.layer\.call_count,"):
        fm.GraphSampler(model, steps=2)(x)
    sampler, model.layer.call_count = fm.GraphSampler(model, steps=2, ignore_attributes=["call_count"]), 0
    assert_close(sampler(x), sampler(x))
    assert model.layer.call_count == 6  # The warm-up, the inspection and the capture.


def test_replaced_buffer_can_be_ignored(device):
    model, x = Model(), torch.randn(2, 4)
    model.last_input = nn.Buffer(torch.zeros(2, 4))
    model.register_forward_pre_hook(lambda model, inputs: setattr(model, "last_input", inputs[0] + 0))
    sampler = fm.GraphSampler(model, steps=2, ignore_attributes=["last_input"])
    for _ in range(2):
        assert_matches_sample(sampler, model, x, {"steps": 2})
    assert sampler.graph_count == 1


def test_cache_is_bounded_and_keeps_the_model_alive(device):
    model = Model()
    sampler, model_reference = fm.GraphSampler(model, steps=2, max_graphs=2), weakref.ref(model)
    del model
    gc.collect()
    for batch_size in (1, 2, 1, 3, 1, 2, 3, 2):
        assert_matches_sample(sampler, model_reference(), torch.randn(batch_size, 4), {"steps": 2})
    assert sampler.graph_count == 2
    sampler.clear()
    assert_matches_sample(sampler, model_reference(), torch.randn(2, 4), {"steps": 2})
    assert sampler.graph_count == 1


def test_model_may_hold_its_sampler_and_be_copied(device):
    model, x = Model(), torch.randn(2, 4)
    model.sampler = fm.GraphSampler(model, steps=2)
    for _ in range(2):
        for _ in range(3):
            assert_matches_sample(model.sampler, model, x, {"steps": 2})
        assert model.sampler.graph_count == 1
        model = copy.deepcopy(model)
        model.offset.add_(1)


def test_threads_share_a_sampler(device):
    model, inputs = Model(), [torch.randn(1 + index % 2, 4) for index in range(24)]
    sampler = fm.GraphSampler(model, steps=3)
    expected = [fm.sample(model, x, steps=3).cpu() for x in inputs]

    def solve(x):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return sampler(x).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(solve, inputs)), expected)
    assert sampler.graph_count == 2


def test_synchronizing_model_raises_and_leaves_the_device_usable(device):
    def model(x, t, should_synchronize):
        return x * (t[0].item() if should_synchronize else t[0])

    sampler, x = fm.GraphSampler(model, steps=2), torch.ones(2, 4)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="synchronizes with the host"):
            sampler(x, model_kwargs={"should_synchronize": True})
        assert torch.randn(4).isfinite().all()
        for _ in range(2):
            assert_close(sampler(x, model_kwargs={"should_synchronize": False}), 1.25 * x)


@pytest.mark.parametrize("has_generator", [False, True])
def test_discrete_flow(device, has_generator):
    embedding, x = nn.Embedding(6, 6), torch.full((2, 9), 5)

    def model(x, t):
        return embedding(x.roll(1, 1)) + t[:, None, None]

    options = {"steps": 4, "corrector": 1.0, "source": 5}
    sampler = fm.GraphSampler(model, dependencies=[embedding], sample_function=fm.discrete.sample, **options)
    for seed in range(3):
        frozen, results = torch.rand(2, 9) < 0.3, []
        for solve in (sampler, lambda x, **more: fm.discrete.sample(model, x, **options, **more)):
            torch.manual_seed(seed)
            generator = torch.Generator(device).manual_seed(seed) if has_generator else None
            results.append((solve(x, frozen=frozen, generator=generator), torch.rand(2, generator=generator)))
        assert_close(*results)
    assert sampler.graph_count == 1


@pytest.mark.parametrize("options", [{}, {"order": "confidence", "block_size": 40, "top_k": 3}], ids=str)
def test_masked_decoding_follows_its_head_and_its_prompts(device, options):
    embedding, head = nn.Embedding(6, 4), nn.Linear(4, 6)
    options = {"steps": 4, "mask_token": 5, "head": head, **options}

    def model(x, t):
        return embedding(x.roll(1, 1)) + torch.arange(200, device=x.device)[:, None].sin()

    sampler = fm.GraphSampler(model, sample_function=fm.discrete.sample, **options)
    for prompt_length in (50, 120, 199):
        x, results = torch.where(torch.arange(200) < torch.tensor([[prompt_length], [60]]), 0, 5), []
        nn.init.normal_(head.weight)
        for solve in (sampler, lambda x: fm.discrete.sample(model, x, **options)):
            torch.manual_seed(prompt_length)
            results.append(solve(x))
        assert_close(*results)
    assert sampler.graph_count == 1


SAMPLE_FUNCTIONS = {
    "mean_flow_sample": lambda: fm.mean_flow_sample,
    "MeanFlow": lambda: fm.MeanFlow().sample,
    "FlowMatching": lambda: fm.FlowMatching(path=fm.CosinePath()).sample,
}


@pytest.mark.parametrize("name", SAMPLE_FUNCTIONS)
def test_other_sample_functions(device, name):
    layer, sample_function = nn.Linear(4, 4), SAMPLE_FUNCTIONS[name]()

    def model(x, *times, bias):
        return layer(x + bias).sin() * sum(times)[:, None]

    options = {"steps": 3, "guidance": 2.0, "uncond_kwargs": {"bias": 0.0}, "trajectory": True}
    sampler = fm.GraphSampler(model, sample_function=sample_function, **options)
    for _ in range(3):
        x, model_kwargs = torch.randn(2, 4), {"bias": torch.randn(4)}
        expected = sample_function(model, x, model_kwargs=model_kwargs, **options)
        assert_close(sampler(x, model_kwargs=model_kwargs), expected)
    assert sampler.graph_count == 1


def test_first_call_writes_buffers_and_draws_numbers_once(device):
    def create_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4))

    x, results = torch.randn(8, 4), []
    for is_captured in (True, False):
        layers = create_model()
        model = functools.partial(lambda layers, x, t: layers(x), layers)
        solve = (
            fm.GraphSampler(model, steps=2) if is_captured else functools.partial(fm.sample, model, steps=2)
        )
        results.append([solve(x), solve(x), layers.state_dict(), torch.rand(2)])
    assert_close(*results)


@requires_gpu
def test_gpu_graphs_share_a_pool_and_replay_without_synchronizing():
    model = Model().cuda()
    sampler, x = fm.GraphSampler(model, steps=3, eta=0.5), torch.randn(2**20, 4, device="cuda")
    reserved_bytes = []
    for bias in (0.0, 1.0, 2.0):
        sampler(x, model_kwargs={"bias": bias})
        torch.cuda.empty_cache()
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[2] - reserved_bytes[1] <= 3 * x.nbytes  # The input buffer and the result.
    torch.cuda.set_sync_debug_mode("error")
    try:
        sampler(x, model_kwargs={"bias": 0.0})
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_other_devices_run_sample():
    model, x = Model(), torch.randn(2, 4)
    sampler = fm.GraphSampler(model, steps=2)
    assert_matches_sample(sampler, model, x, {"steps": 2}, eta=0.5)
    assert sampler.graph_count == 0


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "dopri5", {"method": "dopri5"}),
        (ValueError, "Python callback", {"callback": print}),
        (ValueError, "progress", {"progress": True}),
        (ValueError, "differentiable", {"differentiable": True}),
        (TypeError, "stpes", {"stpes": 3}),
    ],
)
def test_unsupported_options_raise_on_every_device(error, message, options):
    with pytest.raises(error, match=message):
        fm.GraphSampler(Model(), **options)
    with pytest.raises(error, match=message):
        fm.GraphSampler(Model(), steps=2)(torch.ones(2, 4), **options)


def test_tokens_require_the_discrete_sample_function():
    with pytest.raises(TypeError, match=r"sample_function=fm\.discrete\.sample"):
        fm.GraphSampler(Model(), steps=2)(torch.zeros(2, 4, dtype=torch.long))
