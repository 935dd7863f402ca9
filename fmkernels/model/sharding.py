"""A sharded model communicates in each call, so all of its ranks must make the same number of calls."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from fmkernels.backends.sharding import is_sharded

type MaxReducer = Callable[[list[float]], list[float]]


def make_max_reducer(model: object) -> MaxReducer | None:
    """Returns a function that gives the elementwise maximum over the ranks that share the model's parameters.

    The result is None unless `model` is a module, or a method of one, that has a DTensor parameter.
    """
    module = getattr(model, "__self__", model)
    if not (dist.is_available() and dist.is_initialized() and isinstance(module, nn.Module)):
        return None
    mesh = next((x.device_mesh for x in module.parameters() if is_sharded(x)), None)  # type: ignore[attr-defined]
    if mesh is None:
        return None

    def reduce_max(values: list[float]) -> list[float]:
        maxima = torch.tensor(values, dtype=torch.float64, device=mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
        return maxima.tolist()

    return reduce_max
