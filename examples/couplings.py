"""Trains one network on independent pairs and on optimal pairs, and compares them at few Euler steps.

Run `python examples/couplings.py`. Optimal pairs give nearly straight trajectories, which need few steps. A
second comparison has a continuous condition: there, plain pairing is biased, and `conditions=` is not.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.artist import setp
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import fmkernels as fm
from fmkernels.cli.demo.plotting import plot_trajectories
from fmkernels.cli.demo.toy import draw_data
from fmkernels.cli.demo.training import train_network
from fmkernels.dropin.torchcfm import wasserstein

TITLES = {"independent": "independent pairs", "ot": "optimal pairs"}
EULER_STEPS = (1, 2, 4, 8)
SAMPLE_COUNT = 2000

CONDITIONAL_EULER_STEPS = (1, 2, 4, 32)
TEST_CONDITIONS, SAMPLES_PER_CONDITION = (-0.7, 0.0, 0.7), 1000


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


def draw_conditional_data(conditions):
    """The condition, in [-1, 1], shifts two modes along the first axis."""
    means = torch.stack([3 * conditions, 3 * torch.randint(2, conditions.shape) - 1.5], dim=1)
    return means + 0.25 * torch.randn_like(means)


class ConditionalNetwork(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        hidden = [layer for size in (4, width, width) for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, x, t, conditions):
        return self.layers(torch.cat([x, t[:, None], conditions[:, None]], dim=1))


def train_conditional_network(steps, name):
    network, flow = (
        ConditionalNetwork(),
        fm.FlowMatching(coupling="independent" if name == "independent" else "ot"),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="training"):
        conditions = 2 * torch.rand(256) - 1
        # The empty tuple falsely declares that the model has no condition. Without it, compute_loss raises.
        declared = {"independent": None, "plain OT": (), "conditional OT": conditions}[name]
        data, model_kwargs = draw_conditional_data(conditions), {"conditions": conditions}
        loss = flow.compute_loss(network, data, model_kwargs=model_kwargs, conditions=declared)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return network


def compare_conditional_couplings(steps: int, output: Path) -> dict[str, list[float]]:
    """Saves the figure, and returns each coupling's distances, averaged over TEST_CONDITIONS."""
    torch.manual_seed(1)
    conditions = torch.tensor(TEST_CONDITIONS).repeat_interleave(SAMPLES_PER_CONDITION)
    noise, data = torch.randn(len(conditions), 2), draw_conditional_data(conditions)

    def measure_distance(samples):
        pairs = zip(samples.split(SAMPLES_PER_CONDITION), data.split(SAMPLES_PER_CONDITION))
        return sum(wasserstein(*pair) for pair in pairs) / len(TEST_CONDITIONS)

    print(f"two draws of the data are {measure_distance(draw_conditional_data(conditions)):.2f} apart")
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    grid = figure.subplots(3, len(CONDITIONAL_EULER_STEPS), subplot_kw={"xticks": [], "yticks": []})
    colors = [f"C{index // SAMPLES_PER_CONDITION}" for index in range(len(conditions))]
    distances: dict[str, list[float]] = {}
    for name, row in zip(["independent", "plain OT", "conditional OT"], grid):
        torch.manual_seed(0)
        network, distances[name] = train_conditional_network(steps, name), []
        row[0].set_ylabel(name)
        for step_count, axes in zip(CONDITIONAL_EULER_STEPS, row):
            samples = fm.sample(network, noise, steps=step_count, model_kwargs={"conditions": conditions})
            distances[name].append(distance := measure_distance(samples))
            axes.scatter(*data.T, s=4, color="0.8", linewidths=0)
            axes.scatter(*samples.T, s=3, c=colors, alpha=0.6, linewidths=0)
            label = f"{step_count} step{'s' * (step_count > 1)}: $W_2$ = {distance:.2f}"
            axes.set(title=label, xlim=(-4, 4), ylim=(-2.8, 2.8), aspect="equal")
    figure.savefig(output, dpi=80)
    print("| Euler steps |", " | ".join(map(str, CONDITIONAL_EULER_STEPS)), "|")
    for name, values in distances.items():
        print(f"| {name} |", " | ".join(f"{value:.2f}" for value in values), "|")
    print(f"saved {output}")
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="couplings.png")
    args = parser.parse_args()
    compare_couplings(args.steps, args.output)
    compare_conditional_couplings(args.steps // 2, args.output.with_stem(f"{args.output.stem}_conditional"))
