"""Runs a compiled kernel on CPU tensors."""

import numpy as np
import torch

from fmkernels.backends.triton import launcher
from fmkernels.ops.overlap import get_byte_extent
from tests.helpers.mock_gpu import install_mock_gpu_driver
from tests.helpers.ptx.bits import encode
from tests.helpers.ptx.instructions import INSTRUCTIONS
from tests.helpers.ptx.source import parse_kernel
from tests.helpers.ptx.threads import Threads


class BoundedAddress(int):
    """A tensor's address, with the end of its extent for the emulator's bounds checks."""

    def __new__(cls, tensor):
        address = super().__new__(cls, tensor.data_ptr())
        address.end = address + get_byte_extent(tensor)
        return address


def execute_kernel(kernel, threads):
    """The threads with the lowest program counter run first, so that diverged threads reconverge."""
    counters = np.zeros(len(threads.index), int)
    while (counter := counters.min()) < len(kernel.code):
        predicate, name, modifiers, operands = kernel.code[counter]
        is_scheduled = counters == counter
        threads.active = is_scheduled & (threads[predicate] != 0) if predicate else is_scheduled
        counters += is_scheduled
        if name in ("bra", "ret"):
            counters[threads.active] = kernel.labels[operands[0]] if operands else len(kernel.code)
        else:
            INSTRUCTIONS[name](threads, name, modifiers, *operands)


def emulate_launch(compiled, grid, arguments):
    kernel, parameters, extents = parse_kernel(compiled.asm["ptx"]), {}, []
    types = compiled.src.signature.values()
    runtime_arguments = [(x, kind) for x, kind in zip(arguments, types, strict=True) if kind != "constexpr"]
    for (value, triton_type), (ptx_type, name) in zip(runtime_arguments, kernel.parameters):
        if triton_type.startswith("*"):
            address = BoundedAddress(value) if isinstance(value, torch.Tensor) else value
            parameters[name] = int(address)
            extents.append((int(address), address.end))
        else:
            parameters[name] = int(encode(np.array([value]), "f32" if triton_type == "fp32" else ptx_type)[0])
    tables = {name: np.frombuffer(values, "u1") for name, values in kernel.tables.items()}
    for name, table in tables.items():
        parameters[name] = table.ctypes.data
        extents.append((table.ctypes.data, table.ctypes.data + table.size))
    assert grid[1:] == (1, 1)
    block_size = 32 * compiled.metadata.num_warps
    threads = Threads(grid[0], block_size, compiled.metadata.shared, kernel.local_bytes, parameters, extents)
    execute_kernel(kernel, threads)


def install_emulator(target):
    install_mock_gpu_driver(target, emulate_launch, check_times_on_host=True)
    launcher.get_address = BoundedAddress
