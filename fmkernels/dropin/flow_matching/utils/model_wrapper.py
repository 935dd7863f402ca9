"""The base class of models that a solver calls."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn


def bind_extras(
    model: Callable[..., Tensor], extras: Mapping[str, object]
) -> Callable[[Tensor, Tensor], Tensor]:
    """Adapts flow_matching's call by keyword to the positional call of `ModelCall`."""
    return lambda x, t: model(x=x, t=t, **extras)


class ModelWrapper(nn.Module):
    """Calls `model` with keyword arguments. Override `forward` to adapt any other model."""

    def __init__(self, model: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, t: Tensor, **extras: object) -> Tensor:
        return self.model(x=x, t=t, **extras)
