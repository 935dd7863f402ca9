"""GraphSampler on unedited models from diffusers and transformers."""

import copy

import pytest
import torch
from torch import nn

import fmkernels as fm
from tests.sampling.graphs.models import compare_with_eager, draw_normal


class Adapter(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x, t, **kwargs):
        return self.call(self.inner, x, t, **kwargs)


def test_diffusers_flux(device):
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
    model = Adapter(flux, lambda m, x, t, **k: m(x, timestep=t, **k).sample).eval()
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


def test_diffusers_wan(device):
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
    model = Adapter(wan, lambda m, x, t, text: m(x, 1000 * t, text).sample).eval()
    compare_with_eager(
        model,
        lambda: (draw_normal(1, 4, 2, 8, 8), {"model_kwargs": {"text": draw_normal(1, 5, 16)}}),
        steps=4,
    )


def test_diffusers_unet(device):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        16,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    model = Adapter(unet, lambda m, x, t: m(x, 1000 * t).sample).eval()
    compare_with_eager(model, lambda: (draw_normal(2, 3, 16, 16), {}), 2e-3, steps=4)


def test_transformers_expert_with_a_prefix_cache(device):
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
    gemma = transformers.GemmaModel(config).eval()

    def call(model, x, t, cache, mask):
        output = model(
            inputs_embeds=x + t.view(-1, 1, 1), past_key_values=copy.deepcopy(cache), attention_mask=mask
        )
        return output.last_hidden_state

    def create_call():
        with torch.no_grad():
            cache = gemma(inputs_embeds=draw_normal(1, 20, 64), use_cache=True).past_key_values
        return draw_normal(1, 8, 64), {"model_kwargs": {"cache": cache, "mask": torch.zeros(1, 1, 8, 28)}}

    compare_with_eager(Adapter(gemma, call), create_call, steps=4)


def test_bert_tokens(device):
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertForMaskedLM(
        transformers.BertConfig(
            vocab_size=101, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
        )
    )
    model, x = Adapter(bert, lambda m, x, t: m(x, attention_mask=x != 0)).eval(), torch.full((2, 16), 100)
    sampler = fm.GraphSampler(model, steps=4, sample_function=fm.discrete.sample)
    for seed in range(3):
        torch.manual_seed(seed)
        actual = sampler(x)
        torch.manual_seed(seed)
        assert actual.equal(fm.discrete.sample(model, x, steps=4))
