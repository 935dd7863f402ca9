"""The discrete flow's loss and solver, against flow_matching's, and its small ops against plain torch."""

import functools

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.harness import COPY, OURS, Case, Target, Workload

ORIGINAL, COMPILED, CROSS_ENTROPY = "flow_matching", "flow_matching, compiled", "torch cross entropy"
LIGER, TORCH = "Liger cross entropy", "torch ops"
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


def build_interpolation(shape, device):
    data, t = torch.randint(100, shape, device=device), torch.rand(shape[0], device=device)

    def check_result(_, x_t):
        assert ((x_t == data) | (x_t == 100)).all() and abs((x_t == data).float().mean() - t.mean()) < 0.05

    implementations = {
        OURS: lambda: fm.discrete.interpolate(100, data, t),
        TORCH: lambda: torch.where(torch.rand(shape, device=device) < t[:, None], data, 100),
    }
    return Workload(implementations, check_result)


def build_small_loss(shape, device, is_masked=False):
    logits, mask_token = torch.randn(shape, device=device).mul_(3).requires_grad_(), shape[-1] - 1
    noise, data = torch.randint(mask_token, (2, *shape[:-1]), device=device)
    t = 0.9 * torch.rand(shape[0], device=device)
    x_t = fm.discrete.interpolate(mask_token if is_masked else noise, data, t)

    def compute_with_torch():
        log_p = logits.log_softmax(-1)
        log_p_data = log_p.gather(-1, data[..., None])[..., 0]
        if is_masked:
            return (log_p_data * (x_t == mask_token) / (t[:, None] - 1)).mean()
        p_x_t = log_p.gather(-1, x_t[..., None])[..., 0].exp()
        return ((torch.where(data == x_t, 1, -log_p_data) - p_x_t) / (1 - t[:, None])).mean()

    def compute_with_ours():
        if is_masked:
            return fm.discrete.masked_cross_entropy(logits, data, x_t, t, mask_token=mask_token)
        return fm.discrete.generalized_kl_loss(logits, data, x_t, t)

    (expected,) = torch.autograd.grad(compute_with_torch(), logits)

    def check_result(_, gradient):
        assert (gradient - expected).norm() < 1e-5 * expected.norm()

    losses = {OURS: compute_with_ours, TORCH: compute_with_torch}
    return Workload(
        {name: lambda f=f: torch.autograd.grad(f(), logits)[0] for name, f in losses.items()}, check_result
    )


def build_small_step(shape, device):
    """A quarter of the tokens jump."""
    logits, x = torch.randn(shape, device=device), torch.zeros(shape[:-1], dtype=torch.long, device=device)
    logits[..., 0] = -torch.inf

    def take_torch_step():
        is_jump = torch.rand(x.shape, device=device) < 0.25
        return x.masked_scatter(is_jump, logits[is_jump].softmax(-1).multinomial(1))

    def check_result(_, tokens):
        assert abs((tokens > 0).float().mean() - 0.25) < 2.5 / x.numel() ** 0.5

    return Workload(
        {OURS: lambda: fm.discrete.euler_step(x, logits, 0.2, 0.4), TORCH: take_torch_step}, check_result
    )


def format_size(dtype_name, shape):
    return f"{dtype_name} [{','.join(map(str, shape))}]"


CASES, TARGETS = [], []
for device_type, operation, dtype_name, shape, baselines in [
    ("cpu", LOSS, "fp32", (4, 256, 50257), [ORIGINAL, CROSS_ENTROPY]),
    ("cpu", LOSS, "bf16", (4, 256, 50257), [ORIGINAL, CROSS_ENTROPY]),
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

TOKEN_SHAPES = [(16, 256), (64, 512), (256, 1024), (1024, 1024)]
LOGITS_SHAPES = [(16, 64, 4), (8, 32, 33), (64, 256, 5), (8, 64, 257), (256, 64, 18), (32, 128, 256)]
for operation, build, dtype_name, shapes, speedup in [
    ("interpolate", build_interpolation, "int64", TOKEN_SHAPES, 1),
    (f"{LOSS}, small vocabulary", build_small_loss, "fp32", LOGITS_SHAPES, 1.2),
    (
        "masked cross entropy and gradient",
        functools.partial(build_small_loss, is_masked=True),
        "fp32",
        LOGITS_SHAPES,
        1,
    ),
    ("euler_step", build_small_step, "fp32", LOGITS_SHAPES, 1),
]:
    sizes = [format_size(dtype_name, shape) for shape in shapes]
    CASES += [
        Case(operation, size, [TORCH], functools.partial(build, shape), ["cpu"])
        for size, shape in zip(sizes, shapes)
    ]
    TARGETS.append(Target(operation, sizes, [TORCH], speedup))
