"""Trains the toy problem's network with the fused ops."""

from collections.abc import Callable

import torch
from tqdm import trange

import fmkernels as fm
from fmkernels.cli.demo.toy import Network, draw_data

_SEMIDISCRETE_POINT_COUNT = 1000

PairSampler = Callable[[int], tuple[torch.Tensor | fm.LazyNoise, torch.Tensor]]
"""Maps a batch size to paired (noise, data)."""


def _make_pair_sampler(coupling: str, device: torch.device | str) -> PairSampler:
    if coupling == "semidiscrete":
        points = draw_data(_SEMIDISCRETE_POINT_COUNT, device)
        semidiscrete_coupling = fm.SemiDiscreteCoupling(points).fit()

    def draw_pairs(batch_size: int) -> tuple[torch.Tensor | fm.LazyNoise, torch.Tensor]:
        if coupling == "semidiscrete":
            noise = torch.randn(batch_size, 2, device=device)
            return noise, points[semidiscrete_coupling.pair(noise)]
        data = draw_data(batch_size, device)
        if coupling == "independent":
            return fm.lazy_noise(data), data
        noise = torch.randn_like(data)
        return noise[fm.ot_permutation(noise, data)], data

    return draw_pairs


def train_network(
    steps: int, device: torch.device | str = "cpu", batch_size: int = 256, coupling: str = "independent"
) -> Network:
    network, draw_pairs = Network().to(device), _make_pair_sampler(coupling, device)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    progress_bar = trange(steps, desc="training")
    for step in progress_bar:
        (noise, data), t = draw_pairs(batch_size), fm.sample_time(batch_size, device=device)
        loss = fm.flow_matching_loss(network(fm.interpolate(noise, data, t), t), noise, data, t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            progress_bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return network
