"""Requirements on the generated kernels' machine code, checked without a GPU."""

import functools

import pytest
import torch

import fmkernels as fm
from fmkernels.backends.triton import indexing
from tests.helpers.compilation import compile_kernels
from tests.helpers.mock_gpu import TARGETS
from tests.helpers.subprocesses import run_python

IMAGES, LATENTS, TOKENS = (128, 3, 32, 32), (8, 16, 128, 128), (8, 4096, 64)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def run_training_ops(shape, dtype, lazy=True, time_rank=1, width=None, **options):
    data, pred = torch.empty(2, shape[0] + 7 & -8, *shape[1:], dtype=dtype)[:, : shape[0], ..., :width]
    noise = fm.lazy_noise(data, seed=5) if lazy else torch.empty_like(data)
    t = torch.rand(shape[:time_rank])
    fm.interpolate(noise, data, t)
    fm.flow_matching_loss(pred.requires_grad_(), noise, data, t, **options).sum().backward()


def run_guided_step(shape, dtype, dt=0.1):
    x, velocity = torch.empty(shape), torch.empty(shape, dtype=dtype)
    fm.euler_step(x, velocity, dt, uncond=torch.empty_like(velocity), guidance=2.0, out=x)


def run_every_op():
    """With odd lengths, a transposed input, a mask, and unaligned noise whose seed is on the device."""
    data, t = torch.empty(3, 101, 37, dtype=FP16), torch.rand(3, requires_grad=True)
    pred = torch.empty(3, 37, 101).transpose(1, 2).requires_grad_()
    options = {"mask": torch.rand(3, 101) < 0.5, "weight": t, "reduction": "sample"}
    fm.fused_flow_matching(pred, fm.lazy_noise(data), data, t, **options)[2].sum().backward()
    options = {"prediction": "score", "penalty": "huber", "weighting": "cosmap"}
    fm.flow_matching_loss(pred, data, data, t.detach(), **options).backward()
    fm.regression_loss(data, data, penalty="pseudo_huber")


def run_with_int64_indices():
    data = torch.empty(2049, 2**20, dtype=BF16)  # Never touched, so it takes no memory.
    fm.interpolate(fm.lazy_noise(data), data, torch.rand(2049))


def run_200_lengths():
    for length in range(300, 500):
        fm.interpolate(*torch.empty(2, 4, length), torch.rand(4))


def run_50_step_sizes():
    for step_count in range(1, 51):
        run_guided_step((4, 1024), FP32, 1 / step_count)


ALL_TARGET_CASES = {
    "lazy bf16 latents": functools.partial(run_training_ops, LATENTS, BF16),
    "guided step": functools.partial(run_guided_step, LATENTS, BF16),
    "every op": run_every_op,
}
CASES = ALL_TARGET_CASES | {
    "lazy bf16 images": functools.partial(run_training_ops, IMAGES, BF16),
    "lazy fp32 latents": functools.partial(run_training_ops, LATENTS, FP32),
    "lazy bf16 odd rows": functools.partial(run_training_ops, (3, 100_003), BF16),
    "lazy bf16 points": functools.partial(run_training_ops, (2**16, 3), BF16),
    "lazy bf16 sliced": functools.partial(run_training_ops, (64, 50, 32), BF16, width=14),
    "given fp32 images": functools.partial(run_training_ops, IMAGES, FP32, lazy=False, reduction="sample"),
    "given bf16 rows of 1000": functools.partial(run_training_ops, (64, 1000), BF16, lazy=False),
    "given fp16 per-token": functools.partial(run_training_ops, TOKENS, FP16, lazy=False, time_rank=2),
    "lazy int64 indices": run_with_int64_indices,
    "200 lengths": run_200_lengths,
    "50 step sizes": run_50_step_sizes,
}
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
def compile_case(case, target="sm_90"):
    return compile_kernels(target, CASES[case])


def get_generated_kernels(case):
    kernels = [kernel for kernel in compile_case(case) if kernel.name != "reduce_partials_kernel"]
    assert kernels
    return kernels


def get_elements_per_thread(kernel):
    return indexing.BLOCK_SIZE / kernel.thread_count


@pytest.mark.parametrize("target", TARGETS)
def test_each_kernel_compiles_under_its_op_name(target):
    assert [kernel.name for kernel in compile_case("lazy bf16 latents", target)] == [
        "interpolate_kernel",
        "flow_matching_loss_forward_kernel",
        "reduce_partials_kernel",
        "flow_matching_loss_backward_kernel",
    ]


# Generated kernels do not depend on the size of shared memory, so the oldest GPU stands for sm_80 and sm_86.
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_100", "gfx942"])
def test_every_op_compiles(target):
    kernels = [kernel for case in ALL_TARGET_CASES for kernel in compile_case(case, target)]
    assert all(len(kernel.binary) > 1000 for kernel in kernels)
    assert max(kernel.shared_bytes for kernel in kernels) <= 64 * 1024


@pytest.mark.parametrize("case", ALIGNED_CASES)
def test_aligned_rows_use_128_bit_accesses_and_few_instructions(case):
    for kernel in get_generated_kernels(case):
        # Only seeds, times, grad_output and partial sums take narrower accesses.
        assert kernel.wide_accesses >= 6 and kernel.narrow_accesses <= 6
        assert len(kernel.opcodes) <= 30 * get_elements_per_thread(kernel)


@pytest.mark.parametrize("case", UNALIGNED_CASES)
def test_unaligned_rows_share_philox_calls_and_bypass_shared_memory(case):
    for kernel in get_generated_kernels(case):
        pair_count = get_elements_per_thread(kernel) / 2
        assert kernel.count_instructions("MUFU.LG2") == pair_count  # Each pair of normals takes a logarithm.
        assert kernel.shared_bytes <= 16  # The sum takes one float for each warp.
        dense_tensor_count = 1 if "sliced" in case else 2 if "interpolate" in kernel.name else 3
        assert kernel.wide_accesses == 2 * dense_tensor_count


def test_no_kernel_spills_registers():
    assert not [kernel for case in CASES for kernel in compile_case(case) if kernel.spilled_bytes]


def test_new_lengths_and_step_sizes_reuse_kernels():
    assert len(get_generated_kernels("200 lengths")) <= 3
    assert len(get_generated_kernels("50 step sizes")) == 1


def test_emulated_machine_code_is_correct_and_stays_in_bounds():
    files = ["ops/test_values", "ops/test_noise", "backends/test_large", "backends/test_properties"]
    files += ["backends/triton/test_launcher", "integration/test_training"]
    arguments = ["-q", "--emulate", "sm_90", "-k", "triton", *(f"tests/{name}.py" for name in files)]
    output = run_python("-m", "pytest", *arguments).stdout
    assert " passed" in output and "skipped" not in output
