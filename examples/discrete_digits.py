"""Trains a masked discrete flow on scikit-learn's 8x8 digits, with each pixel as a token of 17 gray levels.

    python examples/discrete_digits.py --output discrete_digits.png

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn
from tqdm import trange

import fmkernels as fm

LEVEL_COUNT, PIXEL_COUNT, CLASS_COUNT = 17, 64, 10
MASK_TOKEN, NULL_LABEL = LEVEL_COUNT, CLASS_COUNT


class TokenDenoiser(nn.Module):
    """A residual MLP from [B, 64] tokens to [B, 64, 17] logits. The masks imply the time, so t is unused."""

    def __init__(self, width=256, depth=2):
        super().__init__()
        self.input_layer = nn.Linear(2 * PIXEL_COUNT, width)
        self.label_embedding = nn.Embedding(CLASS_COUNT + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.output_layer = nn.Linear(width, PIXEL_COUNT * LEVEL_COUNT)

    def forward(self, x, t, labels):
        is_known = x != MASK_TOKEN
        features = torch.cat([(x / 8 - 1) * is_known, is_known], 1)
        hidden = self.input_layer(features) + self.label_embedding(labels)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.output_layer(hidden).unflatten(1, (PIXEL_COUNT, LEVEL_COUNT))


def train_model(model, tokens, labels, steps, batch_size=128):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="training"):
        indices = torch.randint(len(tokens), (batch_size,), device=tokens.device)
        data, drop_label = tokens[indices], torch.rand(batch_size, device=tokens.device) < 0.1
        t = fm.sample_time(batch_size, device=data.device)
        x_t = fm.discrete.interpolate(MASK_TOKEN, data, t)
        logits = model(x_t, t, labels[indices].masked_fill(drop_label, NULL_LABEL))
        loss = fm.discrete.masked_cross_entropy(logits, data, x_t, t, mask_token=MASK_TOKEN)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def generate_trajectory(model, labels, steps=64):
    """Returns [steps + 1, B, 64] tokens, from all masks to the samples."""
    return fm.discrete.sample(
        model,
        torch.full((len(labels), PIXEL_COUNT), MASK_TOKEN, device=labels.device),
        steps=steps,
        mask_token=MASK_TOKEN,
        model_kwargs={"labels": labels},
        uncond_kwargs={"labels": torch.full_like(labels, NULL_LABEL)},
        guidance=1.5,
        trajectory=True,
    )


def save_grid(trajectory, output_path):
    """Saves a row per class: five stages of one sample with its masks in blue, then eleven more samples."""
    by_class = trajectory.cpu().view(len(trajectory), CLASS_COUNT, -1, 8, 8)
    stages = by_class[torch.linspace(0, len(trajectory) - 1, 5).long(), :, 0].transpose(0, 1)
    tiles = nn.functional.pad(torch.cat([stages, by_class[-1, :, 1:12]], 1), (1, 1, 1, 1))
    figure = Figure(figsize=(0.4 * tiles.shape[1], 0.4 * CLASS_COUNT))
    axes = figure.add_axes((0, 0, 1, 1))
    colormap = colormaps["gray_r"].with_extremes(over="lightskyblue")
    axes.imshow(
        tiles.transpose(1, 2).flatten(0, 1).flatten(1), colormap, vmin=0, vmax=16, interpolation="nearest"
    )
    axes.axis("off")
    figure.savefig(output_path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="discrete_digits.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    digits = load_digits()
    tokens, labels = (
        torch.tensor(array, dtype=torch.long, device=args.device) for array in (digits.data, digits.target)
    )
    model = TokenDenoiser().to(args.device)
    train_model(model, tokens, labels, args.steps)
    requested_labels = torch.arange(CLASS_COUNT, device=args.device).repeat_interleave(20)
    trajectory = generate_trajectory(model, requested_labels)
    save_grid(trajectory, args.output)
    accuracy = SVC().fit(digits.data, digits.target).score(trajectory[-1].cpu(), requested_labels.cpu())
    print(f"the classifier sees the requested digit in {accuracy:.1%} of {len(requested_labels)} samples")
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
