"""A whole MeanFlow step of a DiT, beside a plain flow matching step and torch's math attention backend."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import fmkernels as fm
from bench.cases.attention import BF16, FP32, MATH, assert_relative_error
from bench.harness import OURS, Case, Target, Workload

PLAIN, WHOLE_BATCH = "plain flow matching", "mean_flow_loss"
NULL_LABEL = 10


class Block(nn.Module):
    """A DiT block, with adaLN and heads of size 64."""

    def __init__(self, width):
        super().__init__()
        self.modulation, self.qkv = nn.Linear(width, 6 * width), nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, -1)
        qkv = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        heads = F.scaled_dot_product_attention(*qkv.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4))
        x = x + gate * self.projection(heads.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)


class DiT(nn.Module):
    """Maps [B, tokens, 16] latents, the times (r, t) and class labels to an average velocity."""

    def __init__(self, width, depth):
        super().__init__()
        self.input_layer, self.output_layer = nn.Linear(16, width), nn.Linear(width, 16)
        self.time_embedding, self.label_embedding = nn.Linear(2, width), nn.Embedding(NULL_LABEL + 1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x, r, t, labels):
        times = self.time_embedding(torch.stack([t, r - t], 1).to(x.dtype))
        x, condition = self.input_layer(x), F.silu(times + self.label_embedding(labels))
        for block in self.blocks:
            x = block(x, condition)
        return self.output_layer(x)


def build_step(device, batch_size, token_count, width, depth, dtype, is_guided):
    """Each implementation computes a loss and the gradients of all parameters."""
    with torch.device(device):
        model, labels = DiT(width, depth).to(dtype), torch.randint(NULL_LABEL, (batch_size,))
        noise, data = torch.randn(2, batch_size, token_count, 16, dtype=dtype)
    options = {"model_kwargs": {"labels": labels}, "return_details": True}
    guidance = {"guidance": 1.0, "mixing": 0.5, "drop_probability": 0.0} if is_guided else {}
    mean_flow = fm.MeanFlow(power=0.5, **guidance)
    generator = torch.Generator(device)

    def compute_our_loss():
        uncond_kwargs = {"labels": NULL_LABEL} if is_guided else None
        generator.manual_seed(0)
        return mean_flow.compute_loss(
            model, data, noise=noise, uncond_kwargs=uncond_kwargs, generator=generator, **options
        )

    with torch.no_grad():
        *_, r, t = compute_our_loss()

    def compute_whole_batch_loss(ops):
        velocity = None
        if is_guided:
            with torch.no_grad():
                x_t, velocity = ops.sample_path(noise, data, t)
                uncond = model(x_t, t, t, torch.full_like(labels, NULL_LABEL))
                velocity += 0.5 * (model(x_t, t, t, labels) - uncond)
        return ops.mean_flow_loss(model, noise, data, r, t, velocity=velocity, power=0.5, **options).loss

    def run_step(compute_loss):
        loss = compute_loss()
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))[0]

    losses = {
        OURS: lambda: compute_our_loss().loss,
        PLAIN: lambda: fm.flow_matching_loss(
            model(fm.interpolate(noise, data, t), t, t, labels), noise, data, t
        ),
        WHOLE_BATCH: functools.partial(compute_whole_batch_loss, fm),
        MATH: functools.partial(compute_whole_batch_loss, fm.reference),
    }
    expected = run_step(losses[MATH])

    def check_result(name, actual):
        for actual_value, expected_value in zip(actual, expected):
            if name == PLAIN:  # It trains another objective.
                assert actual_value.isfinite().all()
            else:
                assert_relative_error(actual_value, expected_value, 5e-2 if dtype == BF16 else 1e-4)

    return Workload({name: functools.partial(run_step, loss) for name, loss in losses.items()}, check_result)


CASES, TARGETS = [], []


def add_case(device_type, batch_size, token_count, targets, is_guided=False):
    """`targets` holds tuples of a baseline, the required speedup and the metric."""
    width, depth, dtype = (256, 2, FP32) if device_type == "cpu" else (768, 12, BF16)
    operation = "guided MeanFlow step" if is_guided else "MeanFlow step"
    size = f"{depth} blocks of width {width}, {batch_size} x {token_count} tokens"
    sizes = {"batch_size": batch_size, "token_count": token_count, "width": width, "depth": depth}
    build = functools.partial(build_step, **sizes, dtype=dtype, is_guided=is_guided)
    CASES.append(Case(operation, size, [PLAIN, MATH, WHOLE_BATCH], build, [device_type]))
    TARGETS.extend(
        Target(operation, [size], [name], speedup, device_type, metric) for name, speedup, metric in targets
    )


MEMORY_TARGET = (PLAIN, 1 / 1.05, "peak_bytes")
add_case("cpu", 16, 256, [(PLAIN, 1 / 1.2, "wall"), MEMORY_TARGET])
add_case("cpu", 4, 1024, [(PLAIN, 1 / 1.3, "wall"), MEMORY_TARGET, (MATH, 2.3, "wall")])
add_case("cpu", 16, 256, [], is_guided=True)
# The model is DiT-B. With larger batches the math backend would not fit in 80 GB.
add_case("cuda", 64, 256, [(MATH, 2, "wall")])
add_case("cuda", 8, 1024, [(MATH, 3, "wall")])
