"""The JVP of attention and a whole MeanFlow step, beside torch's math backend and jvp_flash_attention."""

import functools

import torch
from torch import nn

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from bench.networks import create_transformer_blocks

MATH, JVP_FLASH, SEPARATE_JVP = "math backend", "jvp_flash_attention", "ours, separate_jvp"
BF16, FP32 = torch.bfloat16, torch.float32
REVERSED = fm.LinearPath().reversed()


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


class MeanFlowTransformer(nn.Module):
    """Maps [B, tokens, 16] latents and the times (r, t) to an average velocity."""

    def __init__(self, width, depth, head_count):
        super().__init__()
        self.input_layer, self.output_layer = nn.Linear(16, width), nn.Linear(width, 16)
        self.time_embedding = nn.Linear(2, width)
        self.blocks = create_transformer_blocks(width, depth, head_count)

    def forward(self, x, r, t):
        times = torch.stack([t, t - r], dim=1).to(x.dtype)
        return self.output_layer(self.blocks(self.input_layer(x) + self.time_embedding(times)[:, None]))


def build_mean_flow_step(device, batch_size, token_count, width, depth, dtype):
    """The loss and the gradients of all parameters."""
    model = MeanFlowTransformer(width, depth, width // 64).to(device, dtype)
    noise, data = torch.randn(2, batch_size, token_count, 16, dtype=dtype, device=device)
    r, t = fm.sample_time_pair(batch_size, equal_probability=0, path=REVERSED, device=device)

    def run_step(compute_loss, **options):
        loss = compute_loss(model, noise, data, r, t, path=REVERSED, power=0.5, **options)
        return loss, torch.autograd.grad(loss, list(model.parameters()))[0]

    expected = run_step(fm.reference.mean_flow_loss)

    def check_result(_, actual):
        for actual_value, expected_value in zip(actual, expected):
            assert_relative_error(actual_value, expected_value, 5e-2 if dtype == BF16 else 1e-4)

    implementations = {
        OURS: functools.partial(run_step, fm.mean_flow_loss),
        SEPARATE_JVP: functools.partial(run_step, fm.mean_flow_loss, separate_jvp=True),
        MATH: functools.partial(run_step, fm.reference.mean_flow_loss),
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


def add_step_case(device_type, batch_size, token_count, width, depth, dtype, speedup):
    size = f"{depth} blocks of width {width}, {batch_size} x {token_count} tokens"
    build = functools.partial(
        build_mean_flow_step,
        batch_size=batch_size,
        token_count=token_count,
        width=width,
        depth=depth,
        dtype=dtype,
    )
    CASES.append(Case("MeanFlow step", size, [MATH, SEPARATE_JVP], build, [device_type]))
    TARGETS.append(Target("MeanFlow step", [size], [MATH], speedup, device_type))


# The memory targets are a fifth of the math backend's peak on a CPU, and half of it for a step on a GPU.
add_attention_case("cpu", (1, 8, 2048, 64), FP32, {MATH: 1})
add_attention_case("cpu", (16, 6, 257, 72), FP32, {MATH: None})
add_step_case("cpu", 1, 2048, 256, 2, FP32, speedup=1)
add_attention_case("cuda", (8, 12, 1024, 64), BF16, {MATH: 8, JVP_FLASH: 1})
add_attention_case("cuda", (1, 24, 4096, 128), BF16, {MATH: 8, JVP_FLASH: 1})
add_attention_case("cuda", (4, 16, 2048, 64), BF16, {MATH: None, JVP_FLASH: None}, is_causal=True)
add_attention_case("cuda", (64, 16, 256, 72), BF16, {MATH: None})
add_attention_case("cuda", (8, 12, 1025, 64), FP32, {MATH: None})
add_step_case("cuda", 64, 256, 768, 12, BF16, speedup=1.5)
add_step_case("cuda", 8, 1024, 768, 12, BF16, speedup=2)
add_step_case("cuda", 1, 4096, 768, 12, BF16, speedup=4)
