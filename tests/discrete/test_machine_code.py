"""The compiled categorical kernels, checked without a GPU."""

import pytest
import torch

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.backends.triton import categorical_draw, categorical_loss
from tests.helpers.compilation import compile_kernels
from tests.helpers.mock_gpu import TARGETS

VOCABULARY_SIZE = 50_257


def launch_loss(
    size=VOCABULARY_SIZE, dtype=torch.bfloat16, is_sliced=False, has_mask=False, is_cross_entropy=False
):
    logits = torch.empty(2, 5, size, dtype=dtype)[
        (..., slice(1, None), slice(3, 50_001)) if is_sliced else ...
    ]
    tokens = torch.zeros(logits.shape[:-1], dtype=torch.long)
    mask = torch.ones_like(tokens, dtype=torch.bool) if has_mask else None
    losses, statistics = categorical_loss.compute_losses(logits, tokens, tokens, mask, is_cross_entropy)
    categorical_loss.compute_logits_gradient(
        logits, tokens, tokens, mask, is_cross_entropy, statistics, losses, "padded"
    )


def launch_draw(size, dtype=torch.bfloat16, is_guided=False, **options):
    logits, tokens = torch.empty(2, 5, size, dtype=dtype), torch.zeros(2, 5, dtype=torch.long)
    uncond, guidance = (torch.empty_like(logits), torch.ones(2, 5)) if is_guided else (None, 1.0)
    categorical_draw.draw_tokens(tokens, tokens.double(), logits, uncond, guidance, DrawOptions(**options))


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_within_hardware_limits(target):
    assert len(compile_kernels(target, launch_loss)) == 2
    assert compile_kernels(target, launch_draw, 500, top_k=5, top_p=0.9, score="margin")


def test_losses_use_wide_accesses():
    kernels = compile_kernels("sm_90", launch_loss)
    # In each iteration a thread loads 16 bf16 logits, and in the backward pass also stores 16 gradients.
    assert [kernel.wide_accesses for kernel in kernels] == [2, 4]
    assert compile_kernels("sm_90", launch_loss, is_sliced=True) == kernels
    kernels = compile_kernels("sm_90", launch_loss, has_mask=True, is_cross_entropy=True)
    assert [kernel.wide_accesses for kernel in kernels] == [2, 4]


@pytest.mark.parametrize(
    ("launch", "options"),
    [
        (launch_loss, {}),
        (launch_loss, {"has_mask": True, "is_cross_entropy": True}),
        (launch_loss, {"size": 18, "dtype": torch.float32, "has_mask": True}),
        (launch_draw, {"size": 500, "top_k": 5, "top_p": 0.9, "score": "margin"}),
        (launch_draw, {"size": 9, "dtype": torch.float32, "is_guided": True, "score": "entropy"}),
        (launch_draw, {"size": 9, "dtype": torch.float32, "is_probability": True}),
        (launch_draw, {"size": VOCABULARY_SIZE, "is_guided": True, "top_p": 0.9, "score": "confidence"}),
    ],
)
def test_no_kernel_spills_registers(launch, options):
    kernels = compile_kernels("sm_90", launch, **options)
    assert kernels and not any(kernel.spilled_bytes for kernel in kernels)
