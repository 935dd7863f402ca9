"""Plots the learned velocity field and trajectories next to the exact solution."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fmkernels.cli.demo.toy import compute_exact_density, compute_exact_velocity

_QUIVER_TIME = 0.5


def plot_trajectories(axes: Axes, trajectory: Tensor, line_count: int = 100) -> None:
    """`trajectory` is [steps + 1, B, 2]."""
    states = trajectory.cpu().numpy()
    axes.plot(states[:, :line_count, 0], states[:, :line_count, 1], color="0.15", linewidth=0.6, alpha=0.7)
    for points, color, label in ((states[0], "tab:blue", "noise"), (states[-1], "tab:orange", "samples")):
        axes.scatter(points[:, 0], points[:, 1], s=4, color=color, alpha=0.5, linewidths=0, label=label)
    axes.set(xlim=(-4, 4), ylim=(-3, 3), aspect="equal")


@torch.no_grad()
def _plot_velocity_field(
    axes: Axes, velocity_field: Callable[[Tensor, Tensor], Tensor], device: torch.device
) -> None:
    points = torch.cartesian_prod(torch.linspace(-2.4, 2.4, 17), torch.linspace(-1.6, 1.6, 11))
    velocity = velocity_field(
        points.to(device), torch.full((len(points),), _QUIVER_TIME, device=device)
    ).cpu()
    axes.quiver(*points.T, *velocity.T, angles="xy", scale_units="xy", scale=9, color="0.2")
    axes.set(xlim=(-2.8, 2.8), ylim=(-2.1, 2.1), aspect="equal")


def _plot_density(axes: Axes, trajectory: Tensor) -> None:
    """Plots the first coordinate, which separates the modes, against t."""
    times, positions = torch.linspace(0, 1, 101), torch.linspace(-4, 4, 161)
    t, x = torch.cartesian_prod(times, positions).T
    density = compute_exact_density(x, t).view(len(times), len(positions))
    axes.imshow(density.T, extent=(0, 1, -4, 4), origin="lower", aspect="auto", cmap="Blues")
    first_coordinates = trajectory[:, :40, 0].cpu()
    axes.plot(
        torch.linspace(0, 1, len(first_coordinates)), first_coordinates, color="tab:orange", linewidth=0.6
    )
    axes.set(xlabel="t", ylim=(-4, 4), box_aspect=0.75)


def save_figure(
    network: Callable[[Tensor, Tensor], Tensor], trajectory: Tensor, output_path: Path, is_independent: bool
) -> None:
    """The exact solution assumes the independent coupling; the titles state that for other couplings."""
    figure = Figure(figsize=(13, 3), layout="constrained")
    panels = figure.subplots(1, 4)
    plot_trajectories(panels[0], trajectory)
    panels[0].legend(loc="upper right", markerscale=3, fontsize="small")
    _plot_velocity_field(panels[1], network, trajectory.device)
    _plot_velocity_field(panels[2], compute_exact_velocity, trajectory.device)
    _plot_density(panels[3], trajectory)
    time_label, caveat = f"at t = {_QUIVER_TIME}", "" if is_independent else "\n(exact for independent pairs)"
    titles = (
        f"Learned field {time_label}",
        f"Exact field {time_label}{caveat}",
        f"Exact density, learned paths{caveat}",
    )
    for axes, title in zip(panels, ("Trajectories", *titles)):
        axes.set_title(title)
    figure.savefig(output_path, dpi=90)
