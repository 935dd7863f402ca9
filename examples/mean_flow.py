"""Trains a class-conditional transformer with guided MeanFlow on 8x8 digits, and samples it in one step.

    python examples/mean_flow.py --output mean_flow.png

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import CLASS_COUNT, NULL_LABEL, compute_accuracy, load_images, save_grid
from einops import rearrange
from torch import nn
from tqdm import trange

import fmkernels as fm

PATCH_SIZE, PATCHES_PER_SIDE = 4, 2
# The noise is at t=1, as in the MeanFlow paper. Its mixing of 0.5 would leave these digits little variety.
MEAN_FLOW = fm.MeanFlow(
    path=fm.LinearPath().reversed(), equal_probability=0.5, power=0.5, guidance=1.0, mixing=0.15
)


class TransformerBlock(nn.Module):
    """This block calls torch's own attention, which `MeanFlow` redirects to the fused JVP."""

    def __init__(self, width, head_count):
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens):
        query, key, value = rearrange(
            self.qkv(tokens), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.head_count
        )
        attended = rearrange(F.scaled_dot_product_attention(query, key, value), "b h n d -> b n (h d)")
        tokens = tokens + self.projection(attended)
        return tokens + self.mlp(tokens)


class MeanFlowTransformer(nn.Module):
    """Predicts the average velocity from time t to time r."""

    def __init__(self, width=96, depth=3, head_count=3):
        super().__init__()
        self.register_buffer("frequencies", torch.pi * torch.arange(1, 5) / 2)
        self.time_embedding = nn.Linear(16, width)
        self.label_embedding = nn.Embedding(CLASS_COUNT + 1, width)
        self.position_embedding = nn.Parameter(torch.randn(PATCHES_PER_SIDE**2, width))
        self.input_layer, self.output_layer = nn.Linear(PATCH_SIZE**2, width), nn.Linear(width, PATCH_SIZE**2)
        self.blocks = nn.Sequential(*(TransformerBlock(width, head_count) for _ in range(depth)))

    def forward(self, x, r, t, labels):
        angles = torch.cat([t[:, None] * self.frequencies, (t - r)[:, None] * self.frequencies], dim=1)
        time_features = torch.cat([angles.sin(), angles.cos()], dim=1)
        context = self.time_embedding(time_features) + self.label_embedding(labels)
        patches = rearrange(x, "b (h p) (w q) -> b (h w) (p q)", p=PATCH_SIZE, q=PATCH_SIZE)
        tokens = self.blocks(self.input_layer(patches) + self.position_embedding + context[:, None])
        return rearrange(
            self.output_layer(tokens), "b (h w) (p q) -> b (h p) (w q)", h=PATCHES_PER_SIDE, p=PATCH_SIZE
        )


def train_model(model, images, labels, steps, batch_size=128):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="training"):
        indices = torch.randint(len(images), (batch_size,), device=images.device)
        loss = MEAN_FLOW.compute_loss(
            model,
            images[indices],
            model_kwargs={"labels": labels[indices]},
            uncond_kwargs={"labels": NULL_LABEL},
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output", type=Path, default="mean_flow.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    images, labels = load_images(args.device)
    model = MeanFlowTransformer().to(args.device)
    train_model(model, images, labels, args.steps)
    requested_labels = torch.arange(CLASS_COUNT, device=args.device).repeat_interleave(100)
    noise = torch.randn(len(requested_labels), 8, 8, device=args.device)
    samples = MEAN_FLOW.sample(model, noise, model_kwargs={"labels": requested_labels}).clamp(-1, 1)
    save_grid(samples, args.output)
    accuracy = compute_accuracy(samples, requested_labels, images, labels)
    sample_std, real_std = (
        torch.stack([x[y == label].std(0).mean() for label in range(CLASS_COUNT)]).mean()
        for x, y in ((samples, requested_labels), (images, labels))
    )
    print(
        f"the classifier predicts the requested digit for {accuracy:.1%} of {len(samples)} one-step samples"
    )
    print(f"pixel standard deviation within a class: {sample_std:.2f} (real images: {real_std:.2f})")
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
