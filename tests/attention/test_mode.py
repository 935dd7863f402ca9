"""`enable_attention_jvp` on models that call torch's attention."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmkernels as fm
from fmkernels.attention import functional


@pytest.fixture
def tangent_calls(monkeypatch):
    """Records each call of the fused tangent op."""
    calls, attention_tangent = [], functional.compute_tangent

    def record_call(*arguments):
        calls.append(arguments)
        return attention_tangent(*arguments)

    monkeypatch.setattr(functional, "compute_tangent", record_call)
    return calls


def assert_matches_math_backend(model, call_model, x):
    """Compares the output, the tangent, and the parameters' gradients of a loss with a detached tangent."""
    direction, results = torch.randn_like(x), []
    for context in (fm.enable_attention_jvp(), sdpa_kernel(SDPBackend.MATH)):
        with context:
            output, tangent = torch.func.jvp(call_model, (x,), (direction,))
        loss = F.mse_loss(output, tangent.detach())
        results.append(
            (output, tangent, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))
        )
    assert results[1][1].abs().max() > 0.01
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_training", [True, False])
def test_transformer(attention_backend, tangent_calls, is_training):
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True).train(is_training)
    masks = {"src_key_padding_mask": torch.arange(7)[None] > 4, "tgt_mask": torch.ones(5, 5).triu(1).bool()}
    assert_matches_math_backend(model, lambda x: model(x, x[:, :5], **masks), torch.randn(1, 7, 16))
    assert len(tangent_calls) == 3


def test_multihead_attention_under_an_outer_mode(tangent_calls):
    model = nn.MultiheadAttention(16, 2)
    with torch.device("cpu"):
        assert_matches_math_backend(
            model, lambda x: model(x, x, x, need_weights=False)[0], torch.randn(7, 2, 16)
        )
    assert len(tangent_calls) == 1


def test_multihead_attention_that_returns_weights():
    model = nn.MultiheadAttention(16, 2)
    assert_matches_math_backend(model, lambda x: model(x, x, x)[1], torch.randn(7, 2, 16))


def test_timm_vision_transformer(attention_backend, tangent_calls):
    models = pytest.importorskip("timm.models")
    model = models.VisionTransformer(8, 4, num_classes=0, embed_dim=16, depth=2, num_heads=2)
    assert_matches_math_backend(model, model, torch.randn(1, 3, 8, 8))
    assert len(tangent_calls) == 2


def test_diffusers_flux_transformer(tangent_calls):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=6, pooled_projection_dim=6, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    conditions = torch.randn(1, 3, 6), torch.randn(1, 6), torch.rand(1), torch.rand(5, 3), torch.zeros(3, 3)
    assert_matches_math_backend(model, lambda x: model(x, *conditions).sample, torch.randn(1, 5, 4))
    assert len(tangent_calls) == 2


def is_attention_redirected(tangent_calls):
    x, call_count = torch.randn(1, 1, 3, 4), len(tangent_calls)
    with sdpa_kernel([SDPBackend.MATH]):
        torch.func.jvp(lambda x: F.scaled_dot_product_attention(x, x, x), (x,), (x,))
    return len(tangent_calls) > call_count


def test_affects_only_its_own_thread(tangent_calls):
    with fm.enable_attention_jvp(), ThreadPoolExecutor(1) as pool:
        assert is_attention_redirected(tangent_calls)
        assert not pool.submit(is_attention_redirected, tangent_calls).result()


def test_is_undone_by_an_exception(tangent_calls):
    with fm.enable_attention_jvp():
        with pytest.raises(KeyboardInterrupt), fm.enable_attention_jvp():
            raise KeyboardInterrupt
        assert is_attention_redirected(tangent_calls)
    assert not is_attention_redirected(tangent_calls)
