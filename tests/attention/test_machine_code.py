"""The attention kernel compiles for each GPU and fits its shared memory. This needs no GPU."""

import os

import pytest
import torch

from fmkernels.backends.triton.attention import AttentionTangentKernel
from tests.helpers.compilation import compile_kernels
from tests.helpers.mock_gpu import TARGETS

# A case with a high use of shared memory on each target. FMKERNELS_ALL_CONFIGS=1 compiles ALL_CASES.
LARGEST_CASES = [
    ("sm_75", "float16", 64, "padding"),
    ("sm_86", "bfloat16", 96, "additive"),
    ("sm_90", "bfloat16", 128, "none"),
    ("sm_100", "bfloat16", 128, "padding"),
    ("sm_120", "bfloat16", 128, "padding"),
    ("gfx942", "bfloat16", 128, "padding"),
]
ALL_CASES = [
    (target, dtype, head_size, mask_kind)
    for target in TARGETS
    for dtype, head_sizes in [("bfloat16", [96, 128, 256]), ("float32", [64, 128])]
    for head_size in head_sizes
    for mask_kind in ("padding", "additive")
]


def launch_tangent(dtype, head_size, mask_kind):
    *tensors, output = torch.empty(7, 2, 2, 256, head_size, dtype=getattr(torch, dtype))
    mask = d_mask = None
    if mask_kind == "padding":
        mask = torch.empty(2, 1, 1, 256, dtype=torch.bool)
    elif mask_kind == "additive":  # The fp32 tiles of a mask and of its tangent take the most shared memory.
        mask = d_mask = torch.empty(2, 2, 256, 256)
    operands = (*tensors[:3], mask, *tensors[3:], d_mask, output)
    AttentionTangentKernel(operands, False).launch(operands, 0.1)


@pytest.mark.parametrize(
    ("target", "dtype", "head_size", "mask_kind"),
    ALL_CASES if os.environ.get("FMKERNELS_ALL_CONFIGS") else LARGEST_CASES,
)
def test_kernel_fits_target(target, dtype, head_size, mask_kind):
    (kernel,) = compile_kernels(target, launch_tangent, dtype, head_size, mask_kind)
    assert 0 < kernel.shared_bytes <= 1024 * TARGETS[target].shared_memory_kib
    if target == "sm_90" and mask_kind == "none":
        assert 0 < 2 * kernel.count_instructions("WARPGROUP.DEPBAR") < kernel.count_instructions("HGMMA")
        assert kernel.spilled_bytes <= 32
