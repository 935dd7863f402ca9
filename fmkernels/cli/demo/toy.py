"""The toy problem: a 2-D mixture of two Gaussians, its exact solution, and a small network."""

import torch
from torch import Tensor, nn

import fmkernels as fm

MODES = ((-2.0, 0.0), (2.0, 0.0))
MODE_STD = 0.5


def draw_data(count: int, device: torch.device | str = "cpu") -> Tensor:
    """Returns [count, 2] points from an equally weighted mixture of normals at `MODES`."""
    means = torch.tensor(MODES, device=device)[torch.randint(len(MODES), (count,), device=device)]
    return means + MODE_STD * torch.randn(count, 2, device=device)


def compute_exact_velocity(x: Tensor, t: Tensor) -> Tensor:
    """The velocity that a network converges to under the independent coupling."""
    return fm.marginal_velocity(x, x.new_tensor(MODES), t, data_std=MODE_STD)


def compute_exact_density(x: Tensor, t: Tensor) -> Tensor:
    """The marginal density of the first coordinate of x_t, at the [B] values `x`."""
    return fm.marginal_log_prob(x, x.new_tensor(MODES)[:, 0], t, data_std=MODE_STD).exp()


class Network(nn.Module):
    """An MLP with three hidden layers that maps a point and its time to a velocity."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        hidden = [layer for size in (3, width, width) for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t[:, None]], dim=1))
