"""The JVP of attention, beside torch's math backend and jvp_flash_attention."""

import functools

import torch

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload

MATH, JVP_FLASH = "math backend", "jvp_flash_attention"
BF16, FP32 = torch.bfloat16, torch.float32


def assert_relative_error(actual, expected, tolerance):
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < tolerance, error


def attend_with_jvp_flash(query, key, value, is_causal):
    from jvp_flash_attention.jvp_attention import JVPAttn

    return JVPAttn.fwd_dual(query, key, value, causal=is_causal)


def compute_jvp(attend, tensors, is_causal):
    return torch.func.jvp(functools.partial(attend, is_causal=is_causal), tensors[:3], tensors[3:])


def build_attention_jvp(device, shape, dtype, is_causal):
    tensors = tuple(torch.randn(shape, dtype=dtype, device=device) for _ in range(6))
    first_head = tuple(x[:1, :1].double() for x in tensors)
    expected = compute_jvp(fm.reference.scaled_dot_product_attention, first_head, is_causal)

    def check_result(_, actual):
        for actual_value, expected_value in zip(actual, expected):
            assert_relative_error(actual_value[:1, :1], expected_value, 2e-2 if dtype == BF16 else 1e-5)

    functions = {
        OURS: fm.scaled_dot_product_attention,
        MATH: fm.reference.scaled_dot_product_attention,
        JVP_FLASH: attend_with_jvp_flash,
    }
    implementations = {
        name: functools.partial(compute_jvp, attend, tensors, is_causal) for name, attend in functions.items()
    }
    return Workload(implementations, check_result)


CASES, TARGETS = [], []


def add_attention_case(device_type, shape, dtype, speedups, is_causal=False):
    """`speedups` maps each baseline to its target, or to None if it has none."""
    size = f"{'bf16' if dtype == BF16 else 'fp32'} [{','.join(map(str, shape))}]" + ", causal" * is_causal
    build = functools.partial(build_attention_jvp, shape=shape, dtype=dtype, is_causal=is_causal)
    CASES.append(Case("attention JVP", size, list(speedups), build, [device_type]))
    TARGETS.extend(
        Target("attention JVP", [size], [name], speedup, device_type)
        for name, speedup in speedups.items()
        if speedup
    )


add_attention_case("cpu", (1, 8, 2048, 64), FP32, {MATH: 1})
add_attention_case("cpu", (16, 6, 257, 72), FP32, {MATH: None})
add_attention_case("cuda", (8, 12, 1024, 64), BF16, {MATH: 8, JVP_FLASH: 1})
add_attention_case("cuda", (1, 24, 4096, 128), BF16, {MATH: 8, JVP_FLASH: 1})
add_attention_case("cuda", (4, 16, 2048, 64), BF16, {MATH: None, JVP_FLASH: None}, is_causal=True)
add_attention_case("cuda", (64, 16, 256, 72), BF16, {MATH: None})
add_attention_case("cuda", (8, 12, 1025, 64), FP32, {MATH: None})
TARGETS.append(Target("attention JVP", ["fp32 [1,8,2048,64]"], [MATH], 5, metric="peak_bytes"))
