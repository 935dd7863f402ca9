"""Measures each solver's error against its model calls: `python -m bench.solver_errors [IMAGE_PATH]`."""

import math
import sys

import torch
from matplotlib.figure import Figure

import fmkernels as fm

CALLS_PER_STEP = {"euler": 1, "ab2": 1, "dpmpp_2m": 1, "unipc": 1, "midpoint": 2, "heun": 2, "rk4": 4}
CALL_COUNTS = [4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256]
TOLERANCES = [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7]
PRINTED_CALL_COUNTS = [8, 16, 32, 128]
STDS = [0.5, 0.05]


class RingModel:
    """The exact velocity, on the linear path, for eight normals on a circle of radius 2."""

    def __init__(self, std):
        angles = torch.arange(8, dtype=torch.float64) * math.pi / 4
        self.centers, self.std, self.call_count = 2 * torch.stack([angles.cos(), angles.sin()], 1), std, 0

    def __call__(self, x, t):
        self.call_count += 1
        return fm.marginal_velocity(x, self.centers, t, data_std=self.std)


def measure_errors(std, noise):
    """{method: [(model calls, the median distance from the exact final state)]}."""
    expected = fm.sample(RingModel(std), noise, method="dopri5", rtol=1e-11, atol=1e-11)

    def measure_solve(**options):
        model = RingModel(std)
        error = (fm.sample(model, noise, **options) - expected).norm(dim=1).median().item()
        return model.call_count, error

    curves = {
        name: [measure_solve(method=name, steps=n // calls_per_step) for n in CALL_COUNTS]
        for name, calls_per_step in CALLS_PER_STEP.items()
    }
    return curves | {
        "dopri5": [measure_solve(method="dopri5", rtol=tolerance, atol=tolerance) for tolerance in TOLERANCES]
    }


def main(output_path="docs/images/solvers.png"):
    noise = torch.randn(1000, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, len(STDS), sharey=True)
    for axes, std in zip(panels, STDS):
        print(f"std {std}: error at {PRINTED_CALL_COUNTS} calls")
        for method, curve in measure_errors(std, noise).items():
            axes.loglog(*zip(*curve), marker="o", markersize=3, linewidth=1.2, label=method)
            printed = [pair for pair in curve if pair[0] in PRINTED_CALL_COUNTS or method == "dopri5"]
            print(f"  {method:<10}", *(f"{calls}: {error:.1e}" for calls, error in printed))
        axes.set(title=f"modes of standard deviation {std}", xlabel="model calls", ylim=(1e-8, 1))
        axes.set_xticks(ticks := [4, 8, 16, 32, 64, 128, 256], map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("median error")
    panels[0].legend(ncols=2, fontsize="small", loc="lower left")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
