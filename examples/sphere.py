"""Learns a density on the sphere with Riemannian flow matching.

Run `python examples/sphere.py`. The target is a wavy band around the equator, and the source is uniform.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fmkernels as fm

SPHERE = fm.manifolds.Sphere()
BATCH_SIZE, SAMPLE_COUNT = 512, 1500


class VelocityNetwork(nn.Sequential):
    """An MLP whose output is projected onto the tangent plane."""

    def __init__(self, width: int = 96) -> None:
        layers = [nn.Linear(4, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)]
        super().__init__(*layers, nn.SiLU(), nn.Linear(width, 3))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return SPHERE.project_tangent(x, super().forward(torch.cat([3 * x, 4 * t[:, None] - 2], 1)))


def compute_band_latitude(longitude: Tensor) -> Tensor:
    return 0.6 * torch.sin(3 * longitude)


def sample_data(count: int) -> Tensor:
    longitude = 2 * math.pi * torch.rand(count)
    latitude = compute_band_latitude(longitude) + 0.06 * torch.randn(count)
    return torch.stack(
        [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], 1
    )


def to_longitude_and_latitude(points: Tensor) -> tuple[Tensor, Tensor]:
    x, y, z = points.unbind(-1)
    return torch.atan2(y, x), torch.atan2(z, torch.hypot(x, y))


def compute_band_distance(points: Tensor) -> float:
    """The mean difference in latitude from the center of the band, in radians."""
    longitude, latitude = to_longitude_and_latitude(points)
    return (latitude - compute_band_latitude(longitude)).abs().mean().item()


def train_and_sample(steps: int, output: Path) -> dict[str, float]:
    """Saves the figure, and returns the distance from the band of uniform points, samples and data."""
    torch.manual_seed(0)
    flow, network = fm.FlowMatching(path=fm.GeodesicPath(SPHERE)), VelocityNetwork()
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        flow.compute_loss(network, sample_data(BATCH_SIZE)).backward()
        optimizer.step()
        scheduler.step()

    noise = SPHERE.sample_uniform((SAMPLE_COUNT, 3))
    samples = flow.sample(network, noise, steps=20, method="midpoint")
    point_sets = {"uniform": noise, "model": samples, "data": sample_data(SAMPLE_COUNT)}
    distances = {name: compute_band_distance(points) for name, points in point_sets.items()}

    figure = Figure(figsize=(12, 2.6), layout="constrained")
    for name, axes in zip(point_sets, figure.subplots(1, 3, subplot_kw={"projection": "mollweide"})):
        axes.scatter(*to_longitude_and_latitude(point_sets[name]), s=4, linewidths=0)
        axes.set(title=name, xticks=[], yticks=[])
        print(f"{name}: {distances[name]:.3f} radians from the center of the band")
    figure.savefig(output, dpi=80)
    print(f"saved {output}")
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="sphere.png")
    train_and_sample(**vars(parser.parse_args()))
