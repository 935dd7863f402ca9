"""diffusers' real pipeline classes, built tiny with random weights, on each scheduler."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

diffusers = pytest.importorskip("diffusers")
dropin = pytest.importorskip("fmkernels.dropin.diffusers")
pytest.importorskip("transformers")


def omit_text_encoders(*suffixes):
    return {part + suffix: None for part in ("text_encoder", "tokenizer") for suffix in suffixes}


def build_image_vae():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, shift_factor=0.1)


def build_sd3(scheduler):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_projection_dim=16,
        joint_attention_dim=8,
        pooled_projection_dim=8,
    )
    pipe = diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, build_image_vae(), **omit_text_encoders("", "_2", "_3")
    )
    shapes = {"prompt_embeds": (1, 3, 8), "pooled_prompt_embeds": (1, 8)}
    return pipe, shapes | {f"negative_{name}": shape for name, shape in shapes.items()}, (1, 4, 8, 8), {}


def build_flux(scheduler):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    pipe = diffusers.FluxPipeline(
        scheduler, build_image_vae(), transformer=transformer, **omit_text_encoders("", "_2")
    )
    return (
        pipe,
        {"prompt_embeds": (1, 3, 8), "pooled_prompt_embeds": (1, 8)},
        (1, 16, 16),
        {"height": 8, "width": 8},
    )


def build_wan(scheduler):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, freq_dim=16, ffn_dim=16, num_layers=1
    )
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipe = diffusers.WanPipeline(
        vae=vae, scheduler=scheduler, transformer=transformer, **omit_text_encoders("")
    )
    shapes = {"prompt_embeds": (1, 3, 8), "negative_prompt_embeds": (1, 3, 8)}
    return pipe, shapes, (1, 16, 2, 4, 4), {"height": 32, "width": 32, "num_frames": 5}


def build_bria(scheduler):
    """This pipeline calls `scale_model_input` unless the scheduler's type is diffusers' Euler class."""
    transformer = diffusers.BriaTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(0, 8, 8),
    )
    pipe = diffusers.BriaPipeline(transformer, scheduler, build_image_vae(), **omit_text_encoders(""))
    options = {"height": 8, "width": 8, "guidance_scale": 1.0}
    return pipe, {"prompt_embeds": (1, 3, 8)}, (1, 16, 16), options


def build_chrono_edit(scheduler):
    """This pipeline slices UniPC's history when it drops the inner frames."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 16, "ffn_dim": 16}
    transformer = diffusers.ChronoEditTransformer3DModel(in_channels=36, num_layers=1, image_dim=4, **sizes)
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    omitted = {"image_encoder": None, "image_processor": None, **omit_text_encoders("")}
    pipe = diffusers.ChronoEditPipeline(vae=vae, scheduler=scheduler, transformer=transformer, **omitted)
    pipe.encode_image = lambda image, device: torch.ones(1, 2, 4)
    options = {"image": torch.rand(1, 3, 16, 16), "height": 16, "width": 16, "num_frames": 9}
    options |= {"guidance_scale": 1.0, "enable_temporal_reasoning": True, "num_temporal_reasoning_steps": 3}
    return pipe, {"prompt_embeds": (1, 3, 8)}, (1, 16, 3, 2, 2), options


def generate(build, name, module, dtype=torch.float32, steps=8):
    torch.manual_seed(0)
    config = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
    config = config if name.startswith("UniPC") else {"use_dynamic_shifting": build is not build_wan}
    pipe, embeddings, shape, options = build(getattr(diffusers, name)(**config))
    pipe.scheduler = getattr(module, name).from_config(pipe.scheduler.config)
    pipe.transformer.to(dtype)
    pipe.set_progress_bar_config(disable=True)
    tensors = {
        key: torch.randn(size).bfloat16().to(dtype) for key, size in (embeddings | {"latents": shape}).items()
    }
    return pipe(**tensors, **options, num_inference_steps=steps, output_type="latent")[0]


@pytest.mark.parametrize("build", [build_sd3, build_flux, build_wan])
@pytest.mark.parametrize("name", ["FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"])
def test_outputs_match_diffusers(build, name):
    expected = generate(build, name, diffusers)
    assert_close(generate(build, name, dropin), expected, rtol=1e-4, atol=1e-4)
    actual_bf16, baseline_bf16 = (
        generate(build, name, module, torch.bfloat16) for module in (dropin, diffusers)
    )
    assert actual_bf16.dtype == baseline_bf16.dtype
    assert (actual_bf16 - expected).norm() < 1.2 * (baseline_bf16 - expected).norm()


@pytest.mark.parametrize(
    ("build", "name"),
    [(build_bria, "FlowMatchEulerDiscreteScheduler"), (build_chrono_edit, "UniPCMultistepScheduler")],
)
def test_pipelines_that_use_more_of_the_scheduler_match_diffusers(build, name):
    assert_close(*(generate(build, name, module) for module in (dropin, diffusers)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"])
def test_saved_pipeline_loads_without_fmkernels(tmp_path, monkeypatch, name):
    pipe = build_sd3(diffusers.FlowMatchEulerDiscreteScheduler())[0]
    config = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "shift_terminal": 0.1}
    pipe.scheduler = getattr(dropin, name).from_config(config)
    pipe.save_pretrained(tmp_path)

    def load_scheduler():
        return type(pipe).from_pretrained(tmp_path, **omit_text_encoders("", "_2", "_3")).scheduler

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, dropin.__name__)  # As in a new process.
        scheduler = load_scheduler()
    assert type(scheduler) is getattr(diffusers, name) and scheduler.config.shift_terminal == 0.1

    # Format version 1 recorded the drop-in's module.
    index_path = tmp_path / "model_index.json"
    index_path.write_text(
        json.dumps({**json.loads(index_path.read_text()), "scheduler": [dropin.__name__, name]})
    )
    assert type(load_scheduler()) is getattr(dropin, name)
