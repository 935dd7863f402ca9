"""GraphSampler on real CUDA graphs: models from other libraries, threads, memory, and failed captures."""

import copy
import gc
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.subprocesses import run_in_new_process

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")

MIB = 2**20


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x, t, shift=0.0):
        return torch.tanh(self.layer(x) + shift) * (1 + t.view(-1, 1, 1))


def draw_normal(*shape):
    return torch.randn(*(shape or (4, 8, 64)), device="cuda")


def compare_with_eager(model, create_call, tolerance=1e-4, **options):
    sampler = fm.GraphSampler(model, **options)
    for seed in range(3):
        x, arguments = create_call()
        torch.manual_seed(seed)
        actual = sampler(x, **arguments)
        torch.manual_seed(seed)
        assert_near(actual, fm.sample(model, x, **options, **arguments), tolerance)
    assert sampler.graph_count == 1, sampler.graph_count


def test_methods_guidance_and_noise():
    model = Model().cuda()
    for options in [{}, {"method": "heun"}, {"method": "unipc"}, {"eta": 0.5}]:
        compare_with_eager(
            model,
            lambda: (
                draw_normal(),
                {"model_kwargs": {"shift": draw_normal(64)}, "uncond_kwargs": {"shift": draw_normal(64)}},
            ),
            steps=5,
            guidance=fm.Guidance(3.0, apg=fm.APG(momentum=-0.5)),
            **options,
        )


def test_autocast_sees_an_optimizer_step():
    model, x = Model().cuda(), draw_normal()
    sampler = fm.GraphSampler(model, steps=4)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            assert_near(sampler(x), fm.sample(model, x, steps=4))
        with torch.no_grad():
            model.layer.weight.mul_(1.5)


@run_in_new_process
def test_failed_capture_leaves_cuda_usable():
    class Synchronizing(Model):
        def forward(self, x, t):
            torch.cuda.current_stream().synchronize()
            return super().forward(x, t)

    with pytest.raises(RuntimeError, match="synchronizes"):
        fm.GraphSampler(Synchronizing().cuda(), steps=3)(draw_normal())
    assert draw_normal().isfinite().all()
    compare_with_eager(Model().cuda(), lambda: (draw_normal(), {}), steps=3, eta=0.5)
    torch.cuda.empty_cache()


@run_in_new_process
def test_eviction_threads_and_inference_mode():
    model = Model().cuda()
    sampler, errors = fm.GraphSampler(model, steps=3, max_graphs=2), []
    for batch_size in (1, 2, 3, 1, 2):
        x = draw_normal(batch_size, 8, 64)
        with torch.inference_mode(batch_size % 2 == 0):
            assert_near(sampler(x), fm.sample(model, x, steps=3))

    def serve():
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(50):
                    x = draw_normal(2, 8, 64)
                    assert_near(sampler(x), fm.sample(model, x, steps=3))
        except Exception as error:
            errors.append(error)

    sampler(draw_normal(2, 8, 64))
    threads = [threading.Thread(target=serve) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not errors, errors[0]


class Adapter(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x, t, **kwargs):
        return self.call(self.inner, x, t, **kwargs)


def test_diffusers_flux():
    diffusers = pytest.importorskip("diffusers")
    options = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    flux = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
        **options,
    )
    model = Adapter(flux, lambda m, x, t, **k: m(x, timestep=t, **k).sample).cuda().eval()
    names = {
        "encoder_hidden_states": (2, 8, 32),
        "pooled_projections": (2, 32),
        "img_ids": (16, 3),
        "txt_ids": (8, 3),
    }
    compare_with_eager(
        model,
        lambda: (draw_normal(2, 16, 4), {"model_kwargs": {k: draw_normal(*v) for k, v in names.items()}}),
        steps=4,
    )


def test_diffusers_wan():
    diffusers = pytest.importorskip("diffusers")
    wan = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        ffn_dim=32,
        num_layers=1,
    )
    model = Adapter(wan, lambda m, x, t, text: m(x, 1000 * t, text).sample).cuda().eval()
    compare_with_eager(
        model,
        lambda: (draw_normal(1, 4, 2, 8, 8), {"model_kwargs": {"text": draw_normal(1, 5, 16)}}),
        steps=4,
    )


def test_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        16,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    model = Adapter(unet, lambda m, x, t: m(x, 1000 * t).sample).cuda().eval()
    compare_with_eager(model, lambda: (draw_normal(2, 3, 16, 16), {}), 2e-3, steps=4)


def test_transformers_expert_with_a_prefix_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GemmaConfig(
        vocab_size=8,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=16,
    )
    gemma = transformers.GemmaModel(config).cuda().eval()

    def call(model, x, t, cache, mask):
        output = model(
            inputs_embeds=x + t.view(-1, 1, 1), past_key_values=copy.deepcopy(cache), attention_mask=mask
        )
        return output.last_hidden_state

    def create_call():
        with torch.no_grad():
            cache = gemma(inputs_embeds=draw_normal(1, 20, 64), use_cache=True).past_key_values
        return draw_normal(1, 8, 64), {
            "model_kwargs": {"cache": cache, "mask": torch.zeros(1, 1, 8, 28, device="cuda")}
        }

    compare_with_eager(Adapter(gemma, call), create_call, steps=4)


def test_policy_builds_its_mask_from_a_list():
    class Policy(Model):
        def forward(self, x, t):
            return super().forward(x, t) * torch.tensor([1.0] + [0.5] * 7, device=x.device)[:, None]

    compare_with_eager(Policy().cuda(), lambda: (draw_normal(), {}), steps=4)


def test_bert_tokens():
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertForMaskedLM(
        transformers.BertConfig(
            vocab_size=101, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
        )
    )
    model, x = Adapter(bert, lambda m, x, t: m(x)).cuda().eval(), torch.full((2, 16), 100, device="cuda")
    sampler = fm.GraphSampler(model, steps=4, sample_function=fm.discrete.sample)
    for seed in range(3):
        torch.manual_seed(seed)
        actual = sampler(x)
        torch.manual_seed(seed)
        assert actual.equal(fm.discrete.sample(model, x, steps=4))


def test_compiled_model():
    compare_with_eager(torch.compile(Model().cuda()), lambda: (draw_normal(), {}), steps=4)


def test_sphere():
    path = fm.GeodesicPath(fm.manifolds.Sphere())
    compare_with_eager(
        Model().cuda(),
        lambda: (nn.functional.normalize(draw_normal(), dim=-1), {}),
        steps=4,
        path=path,
        method="midpoint",
    )


class WideModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(32768, 64), nn.Linear(64, 32768)  # Split-K uses the cuBLAS workspace.

    def forward(self, x, t, synchronize=False):
        if synchronize:
            torch.cuda.current_stream().synchronize()
        return self.up(self.down(x))


def measure_reserved_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@run_in_new_process
def test_deleted_graph_samplers_free_their_memory():
    """Before torch 2.16, each capture stream's cuBLAS workspace is allocated in the graph's pool."""
    model, x = WideModel().to("cuda"), torch.randn(64, 32768, device="cuda")
    fm.sample(model, x, steps=2)
    baseline = measure_reserved_bytes()
    for _ in range(8):
        sampler = fm.GraphSampler(model, steps=2)
        sampler(x), sampler(x)
        sampler.clear()
    del sampler
    leaked = measure_reserved_bytes() - baseline
    assert leaked < 64 * MIB, f"{leaked // MIB} MiB stay reserved after 8 samplers"


@run_in_new_process
def test_replay_after_a_failed_capture_and_an_eviction():
    """After a failure, two pools share one capture stream and its workspace: pytorch/pytorch#193402."""
    model, x = WideModel().to("cuda"), torch.randn(64, 32768, device="cuda")
    sampler = fm.GraphSampler(model, steps=2, max_graphs=1)
    sampler(x[:32])
    with pytest.raises(RuntimeError, match="synchronizes"):
        sampler(x, model_kwargs={"synchronize": True})
    expected = sampler(x)  # It is captured in a new pool, and evicts the first graph.
    measure_reserved_bytes()
    assert_close(sampler(x), expected)
    torch.cuda.synchronize()
