"""Selects the grad mode of a solve."""

import torch


def select_grad_mode(is_enabled: bool) -> torch.enable_grad | torch.no_grad:
    """Returns a context manager like `torch.set_grad_enabled(is_enabled)`.

    That one sets the mode twice. torch.export then records an empty subgraph, which torch 2.15 cannot load.
    """
    return torch.enable_grad() if is_enabled else torch.no_grad()
