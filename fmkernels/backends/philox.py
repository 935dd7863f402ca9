"""The definition of lazy noise, in plain PyTorch: Philox4x32-10 and Box-Muller."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD_MASK = 0xFFFFFFFF


def philox(counter: Sequence[Tensor | int], key: Sequence[Tensor]) -> list[Tensor]:
    """Four 32-bit words from four counter words and two key words, all held in int64."""
    a, b, c, d = (word + 0 * key[0] for word in counter)
    for round_index in range(10):
        # A product may wrap into the sign bit, which leaves its low 64 bits correct.
        low, high = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (
            (high >> 32) ^ b ^ (key[0] + round_index * 0x9E3779B9),
            (low >> 32) ^ d ^ (key[1] + round_index * 0xBB67AE85),
        )
        a, b, c, d = a & _WORD_MASK, high & _WORD_MASK, c & _WORD_MASK, low & _WORD_MASK
    return [a, b, c, d]


def generate_normals(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """Element e is output e % 4 of counter e // 4, under the 64-bit key `seed`."""
    count = math.prod(shape)
    counter = torch.arange((count + 3) // 4, device=seed.device)
    words = philox(
        [counter & _WORD_MASK, counter >> 32, 0, 0], [seed & _WORD_MASK, (seed >> 32) & _WORD_MASK]
    )
    values = []
    for radius_bits, angle_bits in (words[:2], words[2:]):
        radius = torch.sqrt(-2 * torch.log(radius_bits.float() * 2.0**-32 + 2.0**-33))
        angle = (angle_bits - (angle_bits >> 31 << 32)).float() * (math.pi * 2.0**-31)
        values += [radius * torch.cos(angle), radius * torch.sin(angle)]
    return torch.stack(values, dim=-1).flatten()[:count].reshape(shape)
