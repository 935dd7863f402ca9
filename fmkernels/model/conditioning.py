"""Finds the arguments of a model that have a value for each sample of the batch."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

_MAX_DEPTH = 6  # It reaches the tensors of a KV cache, and ends the search in a reference cycle.


def find_per_sample_values(name: str, value: object, batch_size: int, depth: int = 0) -> Iterator[str]:
    """Yields the name of each tensor, array or list of strings in `value` whose length is `batch_size`.

    The search enters containers and the attributes of objects, but no callable, such as a module.
    """
    if isinstance(value, (Tensor, np.ndarray)):
        if value.ndim and value.shape[0] == batch_size:
            yield name
    elif isinstance(value, (tuple, list)) and value and isinstance(value[0], str):
        if len(value) == batch_size:
            yield name
    elif depth < _MAX_DEPTH and not callable(value):
        for suffix, child in _list_children(value):
            yield from find_per_sample_values(name + suffix, child, batch_size, depth + 1)


def _list_children(value: object) -> list[tuple[str, object]]:
    if isinstance(value, (Mapping, tuple, list)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items]
    if dataclasses.is_dataclass(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
