"""Requirements on the generated kernels' machine code, checked without a GPU."""

import functools
import json

import pytest

from tests.helpers.subprocesses import run_python

ALIGNED_CASES = [
    "lazy bf16 latents",
    "lazy bf16 images",
    "lazy fp32 latents",
    "lazy int64 indices",
    "given fp32 images",
    "given bf16 rows of 1000",
    "given fp16 per-token",
    "guided step",
]
UNALIGNED_CASES = ["lazy bf16 odd rows", "lazy bf16 points", "lazy bf16 sliced"]


@functools.cache
def load_report(target):
    return json.loads(run_python("-m", "tests.helpers.machine_code", target).stdout)


def get_generated_kernels(case):
    kernels = [x for x in load_report("sm_90")[case] if x["name"] != "reduce_partials_kernel"]
    assert kernels
    return kernels


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_each_kernel_compiles_under_its_op_name(target):
    report = load_report(target)
    assert [kernel["name"] for kernel in report["lazy bf16 latents"]] == [
        "interpolate_kernel",
        "flow_matching_loss_forward_kernel",
        "reduce_partials_kernel",
        "flow_matching_loss_backward_kernel",
    ]
    assert all(kernel["bytes"] > 1000 for case in report.values() for kernel in case)


@pytest.mark.parametrize("case", ALIGNED_CASES)
def test_aligned_rows_use_128_bit_accesses_and_few_instructions(case):
    for kernel in get_generated_kernels(case):
        # Only seeds, times, grad_output and partial sums take narrower accesses.
        assert kernel["wide_accesses"] >= 6 and kernel["narrow_accesses"] <= 6, kernel
        assert kernel["instructions_per_element"] <= 30, kernel


@pytest.mark.parametrize("case", UNALIGNED_CASES)
def test_unaligned_rows_share_philox_calls_and_bypass_shared_memory(case):
    for kernel in get_generated_kernels(case):
        assert kernel["logarithms_per_element"] == 0.5, kernel  # One for each pair of normals.
        assert kernel["shared_bytes"] <= 16, kernel  # The sum's one float for each warp.
        dense_tensor_count = 1 if "sliced" in case else 2 if "interpolate" in kernel["name"] else 3
        assert kernel["wide_accesses"] == 2 * dense_tensor_count, kernel


def test_no_kernel_spills_registers():
    assert not any(kernel["spilled_bytes"] for case in load_report("sm_90").values() for kernel in case)


def test_new_lengths_and_step_sizes_reuse_kernels():
    assert len(get_generated_kernels("200 lengths")) <= 3
    assert len(get_generated_kernels("50 step sizes")) == 1


def test_emulated_machine_code_is_correct_and_stays_in_bounds():
    files = ["ops/test_values", "ops/test_noise", "backends/test_large", "backends/test_properties"]
    files += ["backends/triton/test_launcher"]
    arguments = ["-q", "--emulate", "sm_90", "-k", "triton", *(f"tests/{name}.py" for name in files)]
    output = run_python("-m", "pytest", *arguments).stdout
    assert " passed" in output and "skipped" not in output
