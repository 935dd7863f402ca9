"""Tensors far beyond any cache: the fraction of copy bandwidth, and scaling to ten times the size."""

import functools

import torch

import fmkernels as fm
from bench.cases import core
from bench.cases.core import DTYPES, GUIDED_STEP, NOISE_DRAWN, NOISE_GIVEN, format_size
from bench.harness import COPY, OURS, Case, Target, Workload

SHAPE = (8, 16, 21, 90, 160)
BASELINES, TEN_SMALL_CALLS = ["eager", "compiled"], "ten calls on a tenth"
STEP_WITH_OUT = f"{GUIDED_STEP}, out="
BUILDERS = {
    NOISE_DRAWN: functools.partial(core.build_training_ops, draws_noise=True),
    NOISE_GIVEN: functools.partial(core.build_training_ops, draws_noise=False),
    GUIDED_STEP: core.build_guided_step,
}


def build_step_with_out(dtype, device):
    """The same step with no result to allocate, which leaves only the kernel."""
    x, velocity, uncond, out = (torch.randn(SHAPE, device=device).to(dtype) for _ in range(4))
    expected = fm.reference.euler_step(x, velocity, 0.02, uncond=uncond, guidance=3.5)
    implementations = {
        OURS: lambda: fm.euler_step(x, velocity, 0.02, uncond=uncond, guidance=3.5, out=out),
        "eager": lambda: torch.add(x, torch.lerp(uncond, velocity, 3.5, out=out), alpha=0.02, out=out),
    }
    return Workload(
        implementations, lambda _, actual: core.assert_near(actual, expected, dtype), 4 * x.nbytes
    )


def build_scaled_training_ops(scale, device):
    return core.build_training_ops((2 * scale, *SHAPE[1:]), torch.bfloat16, True, device)


def build_scaled_sampling(scale, device):
    x = torch.randn(2 * scale, *SHAPE[1:], device=device)

    def check_result(_, actual):
        core.assert_near(actual, x * 1.25**4, torch.float32)

    return Workload({OURS: lambda: fm.sample(lambda x, t: x, x, steps=4)}, check_result)


def build_scaled_pairing(scale, device):
    noise, data = torch.randn(2, 8192 * scale, 2, device=device)

    def check_result(_, index):
        assert len(index.unique()) == len(data) and (noise[index] - data).square().mean() < 0.1

    return Workload({OURS: lambda: fm.ot_permutation(noise, data, chunk=256)}, check_result)


def build_scaled_marginal_velocity(scale, device):
    x, data = torch.randn(1024, 8, device=device), torch.randn(20_000 * scale, 8, device=device) + 1
    expected = fm.reference.marginal_velocity(x[:16].double(), data.double(), 0.5)

    def check_result(_, actual):
        assert (actual[:16] - expected).norm() < 1e-4 * expected.norm()

    return Workload({OURS: lambda: fm.marginal_velocity(x, data, 0.5)}, check_result)


def build_scaling_comparison(build, device):
    large, small = build(10, device), build(1, device)

    def call_small_ten_times():
        for _ in range(9):
            small.implementations[OURS]()
        return small.implementations[OURS]()

    def check_result(name, actual):
        (large if name == OURS else small).check_result(OURS, actual)

    return Workload({OURS: large.implementations[OURS], TEN_SMALL_CALLS: call_small_ten_times}, check_result)


CASES, TARGETS = [], []
for name, dtype in DTYPES.items():
    size = format_size(SHAPE, name)
    for operation, build in BUILDERS.items():
        CASES.append(
            Case(operation, size, BASELINES, lambda device, b=build, d=dtype: b(SHAPE, d, device=device))
        )
    CASES.append(Case(STEP_WITH_OUT, size, ["eager"], functools.partial(build_step_with_out, dtype)))
    TARGETS += [
        Target(operation, [size], [COPY], 0.85) for operation in (NOISE_GIVEN, GUIDED_STEP, STEP_WITH_OUT)
    ]
    TARGETS += [Target(operation, [size], [COPY], 0.9, "cuda") for operation in (*BUILDERS, STEP_WITH_OUT)]
    TARGETS += [
        Target(NOISE_DRAWN, [size], [baseline], speedup, "cuda")
        for baseline, speedup in zip(BASELINES, (4, 2))
    ]
    TARGETS.append(Target(NOISE_DRAWN, [size], BASELINES, 8))
for operation, size, build in [
    ("training ops", "bf16 [20,16,21,90,160]", build_scaled_training_ops),
    ("4 Euler steps", "fp32 [20,16,21,90,160]", build_scaled_sampling),
    ("pairing in chunks", "81,920 x 2", build_scaled_pairing),
    ("marginal velocity", "1024 against 200,000", build_scaled_marginal_velocity),
]:
    CASES.append(
        Case(
            f"ten times the size: {operation}",
            size,
            [TEN_SMALL_CALLS],
            functools.partial(build_scaling_comparison, build),
        )
    )
    TARGETS.append(Target(CASES[-1].operation, [size], [TEN_SMALL_CALLS], 0.8))
