"""The attention kernel compiles for each GPU and fits its shared memory. This needs no GPU."""

import json
import os

import pytest

from tests.helpers.subprocesses import run_python

# sm_80 has more, but the same configurations serve sm_86 and sm_89.
SHARED_MEMORY_KIB = {"sm_80": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}

# A case with a high use of shared memory on each target. FMKERNELS_ALL_CONFIGS=1 compiles every case.
LARGEST_CASES = {
    "sm_80": "bfloat16,96,additive",
    "sm_90": "bfloat16,128,none",
    "sm_100": "bfloat16,128,padding",
    "gfx942": "bfloat16,128,padding",
}


@pytest.mark.parametrize("target", SHARED_MEMORY_KIB)
def test_kernel_fits_target(target):
    pytest.importorskip("triton")
    cases = [] if os.environ.get("FMKERNELS_ALL_CONFIGS") else [LARGEST_CASES[target]]
    reports = [
        json.loads(line)
        for line in run_python("-m", "tests.attention.machine_code", target, *cases).stdout.splitlines()
    ]
    assert reports
    for report in reports:
        assert 0 < report["shared_bytes"] <= 1024 * SHARED_MEMORY_KIB[target], report
        assert report["tensor_memory_columns"] <= 512, report
        if target == "sm_90" and report["case"].endswith("none"):
            assert 0 < 2 * report["wgmma_wait_count"] < report["wgmma_count"], report
            assert report["spilled_bytes"] <= 32, report
