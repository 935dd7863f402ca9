"""`python -m fmkernels demo`: trains on a 2-D Gaussian mixture, samples, and plots the result."""

from pathlib import Path

import torch

import fmkernels as fm
from fmkernels.cli.demo.plotting import save_figure
from fmkernels.cli.demo.toy import MODE_STD, MODES
from fmkernels.cli.demo.training import train_network


def run_demo(
    steps: int, output: Path, device: torch.device, seed: int, coupling: str = "independent"
) -> None:
    torch.manual_seed(seed)
    network = train_network(steps, device, coupling=coupling)
    trajectory = fm.sample(network, torch.randn(2000, 2, device=device), steps=50, trajectory=True)
    distance, nearest_mode = torch.cdist(trajectory[-1].cpu(), torch.tensor(MODES)).min(dim=1)
    left_fraction = (nearest_mode == 0).float().mean()
    print(f"left mode {left_fraction:.1%}, right mode {1 - left_fraction:.1%} (the modes have equal weight)")
    print(f"within three standard deviations of a mode: {(distance < 3 * MODE_STD).float().mean():.1%}")
    save_figure(network, trajectory, output, coupling == "independent")
    print(f"saved {output}")
