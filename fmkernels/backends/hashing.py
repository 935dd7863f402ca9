"""A stateless hash of int64 tensors, with the same result on every device."""

import torch
from torch import Tensor

_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def hash_int64(values: Tensor) -> Tensor:
    """The SplitMix64 output function, elementwise. It is a bijection of the 64-bit integers."""
    values = values + _INCREMENT
    for shift, multiplier in _ROUNDS:
        values ^= (values >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # A logical right shift.
        values *= multiplier
    return values


def hash_rows(values: Tensor) -> Tensor:
    """Returns a 64-bit hash of each row of a float64 matrix. Adding 0 makes -0.0 equal to 0.0."""
    column_keys = hash_int64(torch.arange(values.shape[1], device=values.device))
    return hash_int64((values + 0.0).view(torch.int64) ^ column_keys).sum(1)
