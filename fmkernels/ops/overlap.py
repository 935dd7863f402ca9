"""Checks that an `out=` tensor can be written while the inputs are being read."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
from torch import Tensor


def get_byte_extent(tensor: Tensor) -> int:
    """Returns the bytes from the start of the first element to the end of the last."""
    return tensor.itemsize + sum((size - 1) * stride for stride, size in _get_byte_strides(tensor))


def _get_byte_strides(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns (stride in bytes, size) for each axis longer than 1."""
    return [
        (stride * tensor.itemsize, size) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1
    ]


def _view_addresses(tensor: Tensor) -> np.ndarray:
    """Returns an array over the tensor's addresses, for np.shares_memory. It is never read."""
    axes = _get_byte_strides(tensor)
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(size for _, size in axes),
        "strides": tuple(stride for stride, _ in axes),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def has_same_layout(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.itemsize == b.itemsize and _get_byte_strides(a) == _get_byte_strides(b)


def check_no_self_overlap(out: Tensor) -> None:
    extent = out.itemsize
    for stride, size in sorted(_get_byte_strides(out)):
        if stride < extent:
            raise ValueError("out must not overlap itself, as an expanded tensor does")
        extent += stride * (size - 1)


def check_no_partial_overlap(out: Tensor, operands: Mapping[str, object]) -> None:
    """Checks that `out` either aliases each input exactly or shares no memory with it."""
    for name, value in operands.items():
        if not isinstance(value, Tensor) or value.device != out.device or not value.numel():
            continue
        is_exact_alias = value.data_ptr() == out.data_ptr() and has_same_layout(value, out)
        if not is_exact_alias and np.shares_memory(_view_addresses(value), _view_addresses(out)):
            raise ValueError(f"out partly overlaps {name}; it must be the same tensor or share no memory")
