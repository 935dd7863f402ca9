"""The compiled categorical kernels, checked without a GPU."""

import json

from tests.helpers.subprocesses import run_python


def test_kernels_compile_for_every_target_with_wide_accesses():
    process = run_python("-m", "tests.discrete.machine_code", "sm_80", "sm_90", "sm_100", "gfx942")
    report = json.loads(process.stdout)
    assert all(kernel["bytes"] for cases in report.values() for case in cases.values() for kernel in case)
    hopper = report["sm_90"]
    assert not any(kernel["spilled_bytes"] for case in hopper.values() for kernel in case)
    forward, backward = hopper["odd vocabulary"]
    # In each iteration a thread loads 16 bf16 logits, and in the backward pass also stores 16 gradients.
    assert (forward["wide_accesses"], backward["wide_accesses"]) == (2, 4)
    assert hopper["sliced"] == hopper["odd vocabulary"]
    assert [kernel["wide_accesses"] for kernel in hopper["cross entropy"]] == [2, 4]
