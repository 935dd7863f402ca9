"""A register is a uint64 array with one entry for each thread. An instruction's type gives it meaning."""

import re

import numpy as np
import torch

BITS = np.uint64


def get_bit_width(ptx_type):
    return 1 if ptx_type == "pred" else int(re.search(r"\d+", ptx_type)[0])


def get_low_bits(bits, count):
    return bits & BITS(2**count - 1)


def decode(bits, ptx_type):
    if ptx_type == "pred":
        return bits != 0
    if ptx_type == "bf16":
        return (bits.astype("u4") << 16).view("f4")
    size = get_bit_width(ptx_type) // 8
    return bits.astype(f"u{size}").view({"s": "i", "b": "u"}.get(ptx_type[0], ptx_type[0]) + str(size))


def encode(values, ptx_type):
    """Floats are rounded to nearest even."""
    if ptx_type == "bf16":
        return torch.from_numpy(values.astype("f4")).bfloat16().view(torch.uint16).numpy().astype(BITS)
    if ptx_type[0] == "f":
        size = get_bit_width(ptx_type) // 8
        values = values.astype(f"f{size}").view(f"u{size}")
    return get_low_bits(values.astype(BITS), get_bit_width(ptx_type))
