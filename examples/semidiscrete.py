"""Compares independent, minibatch and semi-discrete pairing on 8x8 handwritten digits, at few Euler steps.

    python examples/semidiscrete.py --output semidiscrete.png

The images are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import fmkernels as fm
from fmkernels.dropin.torchcfm import wasserstein

EULER_STEPS = (1, 2, 4, 8)
BATCH_SIZE, HELD_OUT_COUNT, SAMPLE_COUNT = 256, 400, 1600


class VelocityMLP(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        hidden = [layer for size in (65, width, width) for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 64))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], dim=1))


def make_pairing_functions(images):
    """For each coupling, a function from a batch of noise to the images that it is paired with."""
    coupling = fm.SemiDiscreteCoupling(images).fit()

    def pair_independently(noise):
        return images[torch.randint(len(images), (len(noise),))]

    def pair_within_batch(noise):
        data = pair_independently(noise)
        return data[fm.ot_permutation(data, noise)]

    return {
        "independent": pair_independently,
        "minibatch": pair_within_batch,
        "semi-discrete": lambda noise: images[coupling.pair(noise)],
    }


def train_network(pair, steps):
    network = VelocityMLP()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="training"):
        noise, t = torch.randn(BATCH_SIZE, 64), fm.sample_time(BATCH_SIZE)
        data = pair(noise)
        loss = fm.flow_matching_loss(network(fm.interpolate(noise, data, t), t), noise, data, t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return network


def plot_digits(axes, samples, title):
    tiles = nn.functional.pad(samples[:32].view(4, 8, 8, 8), (1, 1, 1, 1), value=-1)
    axes.imshow(tiles.transpose(1, 2).reshape(40, 80), cmap="gray_r", vmin=-1, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])


def compare_couplings(steps, output, seed=0):
    """Saves the figure, and returns each coupling's 2-Wasserstein distance for each of EULER_STEPS."""
    torch.manual_seed(seed)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    held_out, images = images[torch.randperm(len(images))].tensor_split([HELD_OUT_COUNT])
    noise = torch.randn(SAMPLE_COUNT, 64)
    figure = Figure(figsize=(11, 5), layout="constrained")
    distances = {}
    for (name, pair), row in zip(
        make_pairing_functions(images).items(), figure.subplots(3, len(EULER_STEPS))
    ):
        torch.manual_seed(seed)
        network, distances[name] = train_network(pair, steps), []
        row[0].set_ylabel(name)
        for step_count, axes in zip(EULER_STEPS, row):
            samples = fm.sample(network, noise, steps=step_count).clamp(-1, 1)
            distances[name].append(distance := wasserstein(samples, held_out))
            plot_digits(axes, samples, f"{step_count} step{'s' * (step_count > 1)}: $W_2$ = {distance:.2f}")
    figure.savefig(output, dpi=80)

    print("| Coupling |", " | ".join(f"{count} step{'s' * (count > 1)}" for count in EULER_STEPS), "|")
    for name, values in distances.items():
        print(f"| {name} |", " | ".join(f"{value:.2f}" for value in values), "|")
    print(f"the training images are {wasserstein(images, held_out):.2f} from the held-out images")
    print(f"saved {output}")
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="semidiscrete.png")
    parser.add_argument("--seed", type=int, default=0)
    compare_couplings(**vars(parser.parse_args()))
