"""The registers and memory of every thread of a launch."""

import ctypes

import numpy as np

from tests.helpers.ptx.bits import BITS


class Threads:
    def __init__(self, block_count, block_size, shared_bytes, local_bytes, parameters, extents):
        """`extents` are the (first, one past the last) addresses of the tensors."""
        self.index = np.arange(block_count * block_size)
        self.block, self.lane = self.index // block_size, self.index % 32
        self.active = np.ones(len(self.index), bool)
        special = {"%tid.x": self.index % block_size, "%ctaid.x": self.block, "%laneid": self.lane}
        special["%nctaid.x"] = np.full_like(self.index, block_count)
        self.registers = {name: values.astype(BITS) for name, values in special.items()}
        self.registers |= {
            name: self.broadcast(bits)
            for name, bits in {**parameters, "global_smem": 0, "__local_depot0": 0}.items()
        }
        self.shared_bytes, self.shared = shared_bytes, np.full(block_count * shared_bytes, 0xFF, "u1")
        self.local_bytes, self.local = local_bytes, np.full(len(self.index) * local_bytes, 0xFF, "u1")
        self.extents, self.start = extents, min(first for first, _ in extents)
        length = max(end for _, end in extents) - self.start
        self.memory = np.frombuffer((ctypes.c_uint8 * length).from_address(self.start), "u1")

    def broadcast(self, number):
        return np.full(len(self.index), number % 2**64, BITS)

    def __getitem__(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if "+" in operand:
            base, offset = operand.split("+")
            return self[base.strip()] + self[offset.strip()]
        if operand[0] == "!":
            return self[operand[1:]] ^ BITS(1)
        if operand[0] == "%" or operand[0].isalpha():
            return self.broadcast(-1)  # Never written, so NaN as any float.
        return self.broadcast(
            int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
        )

    def __setitem__(self, register, bits):
        if register != "_":
            self.registers[register] = np.where(self.active, bits, self[register])

    def resolve_addresses(self, space, addresses, size):
        """The memory, and the offset in it of each active thread's access of `size` bytes."""
        offsets = addresses[self.active].astype("i8")
        assert not (offsets % size).any(), f"a misaligned access of {size} bytes"
        if space == "shared":
            offsets &= 0xFFFFFFFF
            assert (offsets + size <= self.shared_bytes).all(), "an access outside shared memory"
            return self.shared, offsets + self.block[self.active] * self.shared_bytes
        if space == "local":
            offsets &= 0xFFFFFFFF
            assert (offsets + size <= self.local_bytes).all(), "an access outside the stack frame"
            return self.local, offsets + self.index[self.active] * self.local_bytes
        in_bounds = [(offsets >= first) & (offsets + size <= end) for first, end in self.extents]
        assert np.any(in_bounds, axis=0).all(), "an access outside the tensors"
        return self.memory, offsets - self.start

    def read(self, memory, offsets, size):
        bits = self.broadcast(0)
        bits[self.active] = memory[offsets[:, None] + np.arange(size)].view(f"u{size}")[:, 0]
        return bits

    def write(self, memory, offsets, size, bits):
        memory[offsets[:, None] + np.arange(size)] = bits[self.active].astype(f"u{size}")[:, None].view("u1")
