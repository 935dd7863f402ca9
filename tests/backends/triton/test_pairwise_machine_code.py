"""The pairwise kernels compile for each supported GPU, and fit its shared memory, registers and grid."""

import functools
import os

import pytest
import torch

import fmkernels as fm
from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.ops.pairwise import reduce_pairwise
from tests.helpers.compilation import compile_kernels
from tests.helpers.mock_gpu import TARGETS


def launch_reduction(mode, dimension, dtype=torch.float32, has_groups=False, key_count=4096):
    queries, keys = torch.empty(256, dimension), torch.empty(key_count, dimension, dtype=dtype)
    groups = [torch.empty(len(x), dtype=torch.int64) for x in (queries, keys) if has_groups]
    reduce_pairwise(
        PairwiseScores(queries, keys, torch.empty(key_count), torch.empty(dimension), None, *groups), mode
    )


def launch_field(dimension, dtype=torch.float32, size=4096):
    fm.marginal_velocity(*torch.zeros(2, size, dimension, dtype=dtype), 0.5)


CASES = {
    "argmax 32": functools.partial(launch_reduction, "argmax", 32),
    "argmax 3072": functools.partial(launch_reduction, "argmax", 3072, torch.bfloat16),
    "logsumexp 64": functools.partial(launch_reduction, "logsumexp", 64),
    "logsumexp 128": functools.partial(launch_reduction, "logsumexp", 128),
    "draw 3": functools.partial(launch_reduction, "draw", 3, torch.float16, has_groups=True),
    "draw 64": functools.partial(launch_reduction, "draw", 64),
    "draw 1, one key": functools.partial(launch_reduction, "draw", 1, key_count=1),
    "field 2": functools.partial(launch_field, 2),
    "field 1, one float64 point": functools.partial(launch_field, 1, torch.float64, size=1),
    "field 10, bf16": functools.partial(launch_field, 10, torch.bfloat16),
    "field 64": functools.partial(launch_field, 64),
    "field 128": functools.partial(launch_field, 128),
    "field 128, float64": functools.partial(launch_field, 128, torch.float64),
    "field 300": functools.partial(launch_field, 300, size=64),
}

# Each target compiles the largest tiles that it selects. FMKERNELS_ALL_CONFIGS=1 compiles every case.
LARGEST_CASES = {
    "sm_75": ["logsumexp 128", "field 128"],
    "sm_80": ["field 128"],
    "sm_86": ["draw 3", "field 128, float64"],
    "sm_90": ["draw 3", "field 128"],
    "sm_100": ["draw 3", "field 128"],
    "sm_120": ["logsumexp 128"],
    "gfx942": ["draw 3", "field 128"],
}
SELECTED_CASES = dict.fromkeys(TARGETS, CASES) if os.environ.get("FMKERNELS_ALL_CONFIGS") else LARGEST_CASES


@pytest.mark.parametrize(("target", "case"), [(x, case) for x in TARGETS for case in SELECTED_CASES[x]])
def test_kernels_compile_within_hardware_limits(target, case):
    kernels = compile_kernels(target, CASES[case])
    assert kernels
    if target == "sm_90" and case in LARGEST_CASES[target]:
        assert len(kernels) == {"draw 3": 2, "field 128": 4}[case]
        for kernel in kernels:
            if kernel.name == "pairwise_reduce_kernel":
                assert kernel.count_instructions("HGMMA", "HMMA") and kernel.spilled_bytes == 0


def test_field_of_megapixel_images_fits_the_grid():
    assert compile_kernels("sm_90", launch_field, 3 * 2**20, size=1)
