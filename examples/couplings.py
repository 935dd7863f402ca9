"""Trains one network on independent pairs and on optimal pairs, and compares them at few Euler steps.

Run `python examples/couplings.py`. Optimal pairs give nearly straight trajectories, which need few steps.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.artist import setp
from matplotlib.figure import Figure

import fmkernels as fm
from fmkernels.cli.demo.plotting import plot_trajectories
from fmkernels.cli.demo.toy import draw_data
from fmkernels.cli.demo.training import train_network
from fmkernels.dropin.torchcfm import wasserstein

TITLES = {"independent": "independent pairs", "ot": "optimal pairs"}
EULER_STEPS = (1, 2, 4, 8)
SAMPLE_COUNT = 2000


def compare_couplings(steps: int, output: Path) -> dict[str, list[float]]:
    """Saves the figure, and returns each coupling's 2-Wasserstein distance for each of EULER_STEPS."""
    torch.manual_seed(1)
    noise, data = torch.randn(SAMPLE_COUNT, 2), draw_data(SAMPLE_COUNT)
    print(f"two draws of the data are {wasserstein(draw_data(SAMPLE_COUNT), data):.2f} apart")
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    grid = figure.subplots(len(TITLES), 1 + len(EULER_STEPS), subplot_kw={"xticks": [], "yticks": []})
    distances: dict[str, list[float]] = {}
    for (coupling, title), (trajectory_axes, *sample_axes) in zip(TITLES.items(), grid):
        torch.manual_seed(0)
        network = train_network(steps, coupling=coupling)
        plot_trajectories(trajectory_axes, fm.sample(network, noise[:100], steps=50, trajectory=True))
        setp(trajectory_axes.collections, sizes=[12], alpha=1)
        trajectory_axes.set(title="trajectories", ylabel=title)
        distances[coupling] = []
        for step_count, axes in zip(EULER_STEPS, sample_axes):
            samples = fm.sample(network, noise, steps=step_count)
            distances[coupling].append(distance := wasserstein(samples, data))
            axes.scatter(*data.T, s=4, color="0.8", linewidths=0)
            axes.scatter(*samples.T, s=3, color="tab:orange", alpha=0.6, linewidths=0)
            label = f"{step_count} step{'s' * (step_count > 1)}: $W_2$ = {distance:.2f}"
            axes.set(
                title=label, xlim=trajectory_axes.get_xlim(), ylim=trajectory_axes.get_ylim(), aspect="equal"
            )
            print(f"{title}, Euler steps {step_count}: {distance:.2f} from the data")
    figure.savefig(output, dpi=80)
    print(f"saved {output}")
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="couplings.png")
    compare_couplings(**vars(parser.parse_args()))
