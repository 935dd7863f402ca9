"""Compiles the attention kernel for a mock GPU, through the real launch code.

Run `python -m tests.attention.machine_code TARGET [CASE ...]` in a process without Triton's interpreter.
A case is "dtype,head size,mask", such as "bfloat16,64,none". The default is the largest inputs of each
launch configuration. It prints a line of JSON for each case.
"""

import json
import sys

import torch

from fmkernels.backends.triton.attention import AttentionTangentKernel
from tests.helpers.machine_code import disassemble_kernel, inspect_kernel
from tests.helpers.mock_gpu import install_mock_gpu_driver

ALL_CASES = [
    f"{dtype},{head_size},{mask}"
    for dtype, head_sizes in [("bfloat16", [96, 128, 256]), ("float32", [64, 128])]
    for head_size in head_sizes
    for mask in ("padding", "additive")
]


def launch_case(case):
    dtype, head_size, mask_kind = case.split(",")
    *tensors, output = torch.empty(7, 2, 2, 256, int(head_size), dtype=getattr(torch, dtype))
    mask = d_mask = None
    if mask_kind == "padding":
        mask = torch.empty(2, 1, 1, 256, dtype=torch.bool)
    elif mask_kind == "additive":  # The most shared memory: fp32 tiles of a mask and of its tangent.
        mask = d_mask = torch.empty(2, 2, 256, 256)
    operands, is_causal = (*tensors[:3], mask, *tensors[3:], d_mask, output), mask_kind == "causal"
    AttentionTangentKernel(operands, is_causal).launch(operands, 0.1)


def main(target, *cases):
    launched = []
    install_mock_gpu_driver(target, lambda kernel, grid, arguments: launched.append(kernel))
    for case in cases or ALL_CASES:
        launch_case(case)
        kernel = launched.pop()
        report = {"case": case, "shared_bytes": kernel.metadata.shared}
        report["tensor_memory_columns"] = getattr(kernel.metadata, "tmem_size", None) or 0
        if target == "sm_90":
            report |= {
                name: inspect_kernel(kernel)[name]
                for name in ("registers", "spilled_bytes", "narrow_accesses")
            }
            sass = disassemble_kernel(kernel, "-sass")
            report |= {"wgmma_count": sass.count("HGMMA"), "wgmma_wait_count": sass.count("WARPGROUP.DEPBAR")}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
