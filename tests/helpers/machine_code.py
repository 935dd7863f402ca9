"""Compiles the generated kernels for a mock GPU, through the real launch code.

Run `python -m tests.helpers.machine_code TARGET` in a process without Triton's interpreter. It prints a JSON
report on the machine code of each case.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

import fmkernels as fm
from fmkernels.backends.triton import indexing
from tests.helpers.mock_gpu import install_mock_gpu_driver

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


ALL_TARGET_CASES = {
    "lazy bf16 latents": functools.partial(run_training_ops, LATENTS, BF16),
    "guided step": functools.partial(run_guided_step, LATENTS, BF16),
    "every op": run_every_op,
}
SM_90_CASES = {
    "lazy bf16 images": functools.partial(run_training_ops, IMAGES, BF16),
    "lazy fp32 latents": functools.partial(run_training_ops, LATENTS, FP32),
    "lazy bf16 odd rows": functools.partial(run_training_ops, (3, 100_003), BF16),
    "lazy bf16 points": functools.partial(run_training_ops, (2**16, 3), BF16),
    "lazy bf16 sliced": functools.partial(run_training_ops, (64, 50, 32), BF16, width=14),
    "given fp32 images": functools.partial(run_training_ops, IMAGES, FP32, lazy=False, reduction="sample"),
    "given bf16 rows of 1000": functools.partial(run_training_ops, (64, 1000), BF16, lazy=False),
    "given fp16 per-token": functools.partial(run_training_ops, TOKENS, FP16, lazy=False, time_rank=2),
    "lazy int64 indices": run_with_int64_indices,
    "200 lengths": lambda: [fm.interpolate(*torch.empty(2, 4, n), torch.rand(4)) for n in range(300, 500)],
    "50 step sizes": lambda: [run_guided_step((4, 1024), FP32, 1 / n) for n in range(1, 51)],
}


def disassemble_kernel(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def inspect_kernel(kernel):
    sass, usage = disassemble_kernel(kernel, "-sass"), disassemble_kernel(kernel, "-res-usage")
    # After the last EXIT come only padding and the slow path of division.
    opcodes = re.findall(r"^\s+/\*\w{4}\*/\s+(?:@\S+ )?([\w.]+)", sass[: sass.rindex("EXIT") + 4], re.M)
    accesses = [opcode for opcode in opcodes if opcode.startswith(("LDG", "STG"))]
    elements_per_thread = indexing.BLOCK_SIZE / (32 * kernel.metadata.num_warps)
    return {
        "instructions_per_element": len(opcodes) / elements_per_thread,
        "logarithms_per_element": opcodes.count("MUFU.LG2") / elements_per_thread,
        "wide_accesses": sum(".128" in opcode for opcode in accesses),
        "narrow_accesses": sum(".128" not in opcode for opcode in accesses),
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1]),
    }


def main(target):
    launched, report = [], {}
    install_mock_gpu_driver(target, lambda kernel, grid, arguments: launched.append(kernel))
    for name, run_case in (ALL_TARGET_CASES | SM_90_CASES if target == "sm_90" else ALL_TARGET_CASES).items():
        launched.clear()
        with fm.use_backend("triton"):
            run_case()
        report[name] = [
            {
                "name": kernel.name,
                "bytes": len(kernel.kernel),
                **(inspect_kernel(kernel) if target == "sm_90" else {}),
            }
            for kernel in dict.fromkeys(launched)
        ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
