"""Trains a class-conditional flow on scikit-learn's 8x8 handwritten digits, and samples with guidance.

    python examples/digits.py --output digits.png

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn
from tqdm import trange

import fmkernels as fm

CLASS_COUNT = 10
NULL_LABEL = CLASS_COUNT


class Denoiser(nn.Module):
    """A residual MLP on the 64 pixels, conditioned on the time and the class in each block."""

    def __init__(self, width=256, depth=3):
        super().__init__()
        self.register_buffer("frequencies", torch.pi * torch.arange(1, 17) / 2)
        self.time_embedding = nn.Linear(32, width)
        self.label_embedding = nn.Embedding(CLASS_COUNT + 1, width)
        self.input_layer, self.output_layer = nn.Linear(64, width), nn.Linear(width, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )

    def forward(self, x, t, labels):
        angles = t[:, None] * self.frequencies
        time_features = torch.cat([angles.sin(), angles.cos()], dim=1)
        context = self.time_embedding(time_features) + self.label_embedding(labels)
        hidden = self.input_layer(x.flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden + context)
        return self.output_layer(hidden).view_as(x)


def load_images(device="cpu"):
    """Returns [1797, 8, 8] images in [-1, 1], and their labels."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device) / 8 - 1
    return images, torch.tensor(digits.target, device=device)


def train_model(model, images, labels, steps, ops=fm, batch_size=256):
    """Returns the loss at each step. `ops` may be `fm.reference`, to train without the kernels."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.1)
    losses = []
    for _ in trange(steps, desc="training"):
        indices = torch.randint(len(images), (batch_size,), device=images.device)
        data, drop_label = images[indices], torch.rand(batch_size, device=images.device) < 0.1
        noise, t = fm.lazy_noise(data), fm.sample_time(batch_size, device=data.device)
        conditions = labels[indices].masked_fill(drop_label, NULL_LABEL)
        pred = model(ops.interpolate(noise, data, t), t, conditions)
        loss = ops.flow_matching_loss(pred, noise, data, t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@torch.no_grad()
def generate_images(model, labels, guidance=2.0, steps=50):
    x = torch.randn(len(labels), 8, 8, device=labels.device)
    for step in range(steps):
        t = torch.full((len(x),), step / steps, device=x.device)
        uncond = model(x, t, torch.full_like(labels, NULL_LABEL))
        x = fm.euler_step(x, model(x, t, labels), 1 / steps, uncond=uncond, guidance=guidance)
    return x.clamp(-1, 1)


def compute_accuracy(samples, requested_labels, images, labels):
    """Returns the fraction of `samples` that an SVM trained on `images` assigns to the requested class."""
    classifier = SVC().fit(images.flatten(1).cpu(), labels.cpu())
    return classifier.score(samples.flatten(1).cpu(), requested_labels.cpu())


def save_grid(samples, output_path, column_count=20):
    """Saves a grid of images with one row per class."""
    tiles = nn.functional.pad(
        samples.view(CLASS_COUNT, -1, 8, 8)[:, :column_count].cpu(), (1, 1, 1, 1), value=-1
    )
    figure = Figure(figsize=(column_count * 0.4, CLASS_COUNT * 0.4))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(tiles.transpose(1, 2).reshape(CLASS_COUNT * 10, -1), cmap="gray_r", interpolation="nearest")
    axes.axis("off")
    figure.savefig(output_path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--guidance", type=float, default=2.0)
    parser.add_argument("--output", type=Path, default="digits.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    args.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    images, labels = load_images(args.device)
    model = Denoiser().to(args.device)
    train_model(model, images, labels, args.steps)
    requested_labels = torch.arange(CLASS_COUNT, device=args.device).repeat_interleave(100)
    samples = generate_images(model, requested_labels, args.guidance)
    save_grid(samples, args.output)
    accuracy = compute_accuracy(samples, requested_labels, images, labels)
    sample_distance = torch.cdist(samples.flatten(1), images.flatten(1)).amin(1).median()
    real_distance = torch.cdist(images.flatten(1), images.flatten(1)).kthvalue(2).values.median()
    print(f"the classifier sees the requested digit in {accuracy:.1%} of {len(samples)} samples")
    print(f"distance to the nearest training image: {sample_distance:.2f} (real images: {real_distance:.2f})")
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()
