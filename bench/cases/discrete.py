"""The discrete flow's loss and solver, against flow_matching's."""

import functools

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.harness import COPY, OURS, Case, Target, Workload

ORIGINAL, COMPILED, CROSS_ENTROPY = "flow_matching", "flow_matching, compiled", "torch cross entropy"
LIGER = "Liger cross entropy"
LOSS, SLICED_LOSS = "loss and gradient", "loss and gradient, padded vocabulary"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@functools.cache
def create_original_path():
    from flow_matching.path import MixtureDiscreteProbPath
    from flow_matching.path.scheduler import CondOTScheduler

    return MixtureDiscreteProbPath(CondOTScheduler())


def build_loss(shape, dtype, padding, device):
    """flow_matching gets the logits in their own dtype, which is its fastest and least precise use."""
    logits = torch.randn(*shape[:-1], shape[-1] + padding, device=device, dtype=dtype).mul_(3)
    logits = logits[..., : shape[-1]].requires_grad_()
    noise, data = torch.randint(shape[-1], (2, *shape[:-1]), device=device)
    t = 0.9 * torch.rand(shape[0], device=device)
    x_t = fm.discrete.interpolate(noise, data, t)

    @functools.cache
    def get_original_loss(is_compiled):
        from flow_matching.loss import MixturePathGeneralizedKL

        loss = MixturePathGeneralizedKL(create_original_path())
        return torch.compile(loss, dynamic=False) if is_compiled else loss

    def compute_liger_gradient():
        from liger_kernel.transformers import LigerCrossEntropyLoss

        loss = LigerCrossEntropyLoss()(liger_logits.flatten(0, 1), data.flatten())
        return torch.autograd.grad(loss, liger_logits)[0]

    losses = {
        OURS: lambda: fm.discrete.generalized_kl_loss(logits, data, x_t, t),
        ORIGINAL: lambda: get_original_loss(False)(logits, data, x_t, t),
        COMPILED: lambda: get_original_loss(True)(logits, data, x_t, t),
        CROSS_ENTROPY: lambda: F.cross_entropy(logits.flatten(0, 1), data.flatten()),
    }

    def check_result(name, gradient):
        rows = logits[-1:, -16:].detach().double().requires_grad_()
        if name in (CROSS_ENTROPY, LIGER):
            loss = F.cross_entropy(rows[0], data[-1, -16:], reduction="sum")
        else:
            tokens = data[-1:, -16:], x_t[-1:, -16:]
            loss = fm.reference.discrete.generalized_kl_loss(rows, *tokens, t[-1:], reduction="sum")
        (expected,) = torch.autograd.grad(loss / data.numel(), rows)
        error = (gradient[-1:, -16:] - expected).norm() / expected.norm()
        assert error < 4 * torch.finfo(dtype).eps + 1e-5, error

    implementations = {name: lambda f=f: torch.autograd.grad(f(), logits)[0] for name, f in losses.items()}
    if device.type == "cuda":  # Liger overwrites its logits with their gradient, so it gets a copy.
        liger_logits = logits.detach().clone().requires_grad_()
        implementations[LIGER] = compute_liger_gradient
    return Workload(implementations, check_result, bytes_moved=3 * logits.nbytes)


def build_solve(shape, dtype, steps, device):
    """The model costs nothing: it returns stored logits, or to flow_matching stored probabilities."""
    logits = torch.randn(shape, device=device, dtype=dtype).mul_(3)
    logits[..., -1] = -torch.inf
    probabilities, x = (
        logits.softmax(-1, dtype=torch.float32),
        torch.full(shape[:-1], shape[-1] - 1, device=device),
    )
    expected_log_probability = -torch.special.entr(probabilities[0, :64]).sum(-1).mean()

    def solve_original():
        from flow_matching.solver import MixtureDiscreteEulerSolver

        solver = MixtureDiscreteEulerSolver(lambda x, t: probabilities, create_original_path(), shape[-1])
        return solver.sample(x, step_size=1 / steps)

    def check_result(_, tokens):
        assert abs(probabilities.gather(-1, tokens[..., None]).log().mean() - expected_log_probability) < 0.7

    implementations = {
        OURS: lambda: fm.discrete.sample(lambda x, t: logits, x, steps=steps),
        ORIGINAL: solve_original,
    }
    return Workload(implementations, check_result)


def format_size(dtype_name, shape):
    return f"{dtype_name} [{','.join(map(str, shape))}]"


CASES, TARGETS = [], []
for device_type, operation, dtype_name, shape, baselines in [
    ("cpu", LOSS, "fp32", (4, 256, 50257), [ORIGINAL, CROSS_ENTROPY]),
    ("cpu", LOSS, "bf16", (4, 256, 50257), [ORIGINAL, CROSS_ENTROPY]),
    ("cpu", LOSS, "fp32", (256, 64, 18), [ORIGINAL]),
    ("cuda", LOSS, "bf16", (8, 1024, 50257), [ORIGINAL, COMPILED, CROSS_ENTROPY, LIGER]),
    ("cuda", SLICED_LOSS, "bf16", (8, 1024, 50257), [ORIGINAL]),
    ("cuda", LOSS, "fp32", (4, 512, 151936), [ORIGINAL, LIGER]),
    ("cuda", LOSS, "bf16", (128, 3072, 257), [ORIGINAL, LIGER]),
    ("cuda", LOSS, "fp32", (256, 64, 18), [ORIGINAL]),
]:
    build = functools.partial(build_loss, shape, DTYPES[dtype_name], 47 if operation == SLICED_LOSS else 0)
    CASES.append(Case(operation, format_size(dtype_name, shape), baselines, build, [device_type]))
TARGETS += [Target(LOSS, [format_size(name, (4, 256, 50257))], [ORIGINAL], 2) for name in DTYPES]
for baseline, speedup in [(COPY, 0.85), (ORIGINAL, 5), (COMPILED, 1.3), (LIGER, 1)]:
    TARGETS += [
        Target(LOSS, ["bf16 [8,1024,50257]"], [baseline], speedup, "cuda", x) for x in ("wall", "gpu")
    ]

# On a CPU, flow_matching takes seconds for each step at [4,256,50257], so the suite uses 32 tokens.
for device_type, shape, speedup in [("cpu", (1, 32, 50257), 20), ("cuda", (8, 1024, 50257), 50)]:
    size, build = format_size("bf16", shape), functools.partial(build_solve, shape, torch.bfloat16, 32)
    CASES.append(Case("32 steps", size, [ORIGINAL], build, [device_type]))
    TARGETS.append(Target("32 steps", [size], [ORIGINAL], speedup, device_type))
