"""The base class of models that a solver calls."""

from typing import Any

from torch import Tensor, nn


class ModelWrapper(nn.Module):
    """Calls `model` with keyword arguments. Override `forward` to adapt any other model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, t: Tensor, **extras: Any) -> Tensor:
        return self.model(x=x, t=t, **extras)
