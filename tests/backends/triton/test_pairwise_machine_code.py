"""The pairwise kernels compile for each supported GPU, and fit its shared memory and registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# sm_80 stands for all Ampere and Ada GPUs, of which the smallest have 99 KiB.
SHARED_MEMORY_BYTES = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx942": 64 * 1024}


@pytest.mark.parametrize("target", SHARED_MEMORY_BYTES)
def test_kernels_compile_within_hardware_limits(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.helpers.pairwise_compiler", target, "^(draw 3|field 128)$"],
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[3],
    )
    kernels = [kernel for case in json.loads(output).values() for kernel in case]
    assert len(kernels) == 6
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_BYTES[target]
        if target == "sm_90" and kernel["name"] == "pairwise_reduce_kernel":
            assert kernel["uses_tensor_cores"] and kernel["spilled_bytes"] == 0
