"""Masked diffusion language models: the loss fused with the output layer, and whole solves."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from bench.networks import create_transformer_blocks

HEAD_LOSS, RANDOM_ORDER, CONFIDENCE_ORDER = "head, loss and gradients", "random order", "confidence, 4 blocks"
EVERYWHERE, MASKED_ROWS = "logits everywhere, cross_entropy", "logits of masked rows, cross_entropy"
LINEAR, LIGER, LIGER_MASKED_ROWS = "linear_cross_entropy", "Liger", "Liger on masked rows"
WITHOUT_HEAD, USUAL_LOOP = "ours, without head", "softmax everywhere"
VOCABULARY_SIZE = 50304
MASK = VOCABULARY_SIZE - 1


def get_dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def build_head_loss(batch_size, length, width, device):
    """At t = 0.5 each masked token has the weight 2, so the peers need no per-token weights."""
    head = nn.Linear(width, VOCABULARY_SIZE, bias=False, device=device, dtype=get_dtype(device))
    hidden = torch.randn(
        batch_size, length, width, device=device, dtype=get_dtype(device), requires_grad=True
    )
    data, t = (
        torch.randint(MASK, (batch_size, length), device=device),
        torch.full((batch_size,), 0.5, device=device),
    )
    x_t, scale = fm.discrete.interpolate(MASK, data, t), 2 / data.numel()
    is_masked = x_t == MASK

    def compute_cross_entropy(logits):
        return scale * F.cross_entropy(logits.float(), data[is_masked], reduction="sum")

    def compute_linear_cross_entropy():
        options = {"reduction": "sum", "options": nn.LinearCrossEntropyOptions()}
        return scale * F.linear_cross_entropy(hidden[is_masked], head.weight, data[is_masked], **options)

    def compute_liger_loss(rows, targets):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return scale * LigerFusedLinearCrossEntropyLoss(reduction="sum")(head.weight, rows, targets)

    losses = {
        OURS: lambda: fm.discrete.masked_cross_entropy(hidden, data, x_t, t, mask_token=MASK, head=head),
        EVERYWHERE: lambda: compute_cross_entropy(head(hidden)[is_masked]),
        MASKED_ROWS: lambda: compute_cross_entropy(head(hidden[is_masked])),
        LIGER: lambda: compute_liger_loss(hidden.flatten(0, 1), data.where(is_masked, -100).flatten()),
        LIGER_MASKED_ROWS: lambda: compute_liger_loss(hidden[is_masked], data[is_masked]),
    }
    if hasattr(F, "linear_cross_entropy"):
        losses[LINEAR] = compute_linear_cross_entropy

    def check_result(_, gradients):
        rows, weight = hidden[-1, -16:].detach().float().requires_grad_(), head.weight.detach().float()
        targets = data[-1, -16:].where(is_masked[-1, -16:], -100)
        (expected,) = torch.autograd.grad(
            scale * F.cross_entropy(rows @ weight.T, targets, reduction="sum"), rows
        )
        tolerance = 4 * torch.finfo(hidden.dtype).eps + 1e-5
        assert (gradients[0][-1, -16:] - expected).norm() < tolerance * expected.norm()
        # The loss depends on hidden @ weight^T alone, so scaling a column of either has the same effect.
        by_hidden, by_weight = (
            (x.float() * y).flatten(0, -2).sum(0) for x, y in zip(gradients, (hidden, weight))
        )
        assert (by_hidden - by_weight).norm() < 10 * tolerance * by_hidden.norm()

    implementations = {
        name: lambda f=f: torch.autograd.grad(f(), [hidden, head.weight]) for name, f in losses.items()
    }
    return Workload(implementations, check_result)


def create_model(length, width, depth, device):
    """Returns a bidirectional transformer from tokens to hidden states, and its output layer."""
    with device:
        embedding, positions = nn.Embedding(VOCABULARY_SIZE, width), torch.randn(length, width)
        blocks, head = create_transformer_blocks(width, depth, width // 64), nn.Linear(width, VOCABULARY_SIZE)
    nn.ModuleList([embedding, blocks, head]).to(get_dtype(device)).eval()
    head.bias.data[MASK], positions = -1e4, positions.to(get_dtype(device))
    return lambda x, t=None: blocks(embedding(x) + positions), head


def build_random_order(batch_size, length, width, depth, steps, device):
    backbone, head = create_model(length, width, depth, device)
    x = torch.full((batch_size, length), MASK, device=device)
    sample = functools.partial(fm.discrete.sample, x=x, steps=steps, mask_token=MASK)

    def check_result(_, tokens):
        assert (tokens != MASK).all() and len(tokens.unique()) > tokens.numel() // 2

    implementations = {
        OURS: lambda: sample(backbone, head=head),
        WITHOUT_HEAD: lambda: sample(lambda x, t: head(backbone(x))),
    }
    return Workload(implementations, check_result)


def build_confidence_order(batch_size, length, width, depth, steps, device):
    backbone, head = create_model(length, width, depth, device)
    start, block_size = torch.full((batch_size, length), MASK, device=device), length // 4

    @torch.no_grad()
    def run_usual_loop():
        """The loop of LLaDA at temperature 0, which takes a float64 softmax of all positions in each step."""
        x = start.clone()
        for step in range(steps):
            logits = head(backbone(x))
            tokens = logits.argmax(-1)
            confidence = logits.double().softmax(-1).gather(-1, tokens[..., None])[..., 0]
            confidence[:, (step // (steps // 4) + 1) * block_size :] = -1
            index = confidence.where(x == MASK, -1).topk(length // steps).indices
            x.scatter_(1, index, tokens.gather(1, index))
        return x

    results = []

    def check_result(_, tokens):
        """In bf16 the logits depend on the number of rows in the product, so ties may resolve differently."""
        results.append(tokens)
        assert (tokens != MASK).all()
        assert (tokens == results[0]).float().mean() > (0.5 if device.type == "cuda" else 0.99)

    options = {"mask_token": MASK, "order": "confidence", "block_size": block_size, "temperature": 0}
    implementations = {
        OURS: lambda: fm.discrete.sample(backbone, start, steps=steps, head=head, **options),
        USUAL_LOOP: run_usual_loop,
    }
    return Workload(implementations, check_result)


CASES, TARGETS = [], []
for device_type, shape, peers in [
    ("cuda", (32, 1024, 768), [LIGER, LIGER_MASKED_ROWS]),
    ("cpu", (8, 256, 512), [LINEAR]),
]:
    size, build = "{} x {} tokens, width {}".format(*shape), functools.partial(build_head_loss, *shape)
    CASES.append(Case(HEAD_LOSS, size, [EVERYWHERE, MASKED_ROWS, *peers], build, [device_type]))
    TARGETS.append(Target(HEAD_LOSS, [size], [EVERYWHERE], 2, device_type))
    TARGETS.append(Target(HEAD_LOSS, [size], [EVERYWHERE], 3, device_type, "peak_bytes"))
    TARGETS += [Target(HEAD_LOSS, [size], [peer], 1.5, device_type) for peer in peers]

for device_type, operation, build_solve, shape, baseline, speedup in [
    ("cuda", RANDOM_ORDER, build_random_order, (32, 1024, 256, 4, 16), WITHOUT_HEAD, 3),
    ("cuda", CONFIDENCE_ORDER, build_confidence_order, (16, 1024, 256, 4, 16), USUAL_LOOP, 5),
    ("cpu", RANDOM_ORDER, build_random_order, (4, 64, 256, 4, 8), WITHOUT_HEAD, 3),
    ("cpu", RANDOM_ORDER, build_random_order, (4, 64, 256, 4, 16), WITHOUT_HEAD, 3),
    ("cpu", CONFIDENCE_ORDER, build_confidence_order, (4, 64, 256, 4, 8), USUAL_LOOP, 5),
]:
    size = "{0} x {1} tokens, {3} layers of width {2}, {4} steps".format(*shape)
    CASES.append(Case(operation, size, [baseline], functools.partial(build_solve, *shape), [device_type]))
    TARGETS.append(Target(operation, [size], [baseline], speedup, device_type))
