"""The source text of one Triton kernel, and its compilation."""

import builtins
import contextlib
import functools
import hashlib
import keyword
import linecache
import os
import re
import sys
import textwrap
from collections.abc import Iterator

import triton

from fmkernels.backends.triton import primitives

PRINT_VARIABLE = "FMKERNELS_PRINT_KERNELS"
_RESERVED_NAMES = {*keyword.kwlist, *vars(builtins), *vars(primitives)}


def compute_magic_divisor(divisor: int, bit_count: int) -> tuple[int, int]:
    """(multiplier, shift) for Granlund and Montgomery's division, with the multiplier as a signed integer."""
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << bit_count) // divisor + 1
    return multiplier - (multiplier >> (bit_count - 1) << bit_count), shift


class KernelSource:
    """Collects a kernel's parameters and statements. Each `add_` method returns the name that it chose.

    The parameters are pointers, then scalars that vary by call, then integers that a plan fixes. No size or
    stride appears in the text, so one compiled kernel serves every length.
    """

    def __init__(self, name: str, use_int64_indices: bool) -> None:
        self.name, self.index_bits = name, 64 if use_int64_indices else 32
        self.pointers: dict[str, bool] = {}  # Whether the kernel gains from the pointer's alignment.
        self.scalars: list[str] = []
        self.integers: dict[str, int] = {}
        self._lines: list[str] = []
        self._names, self._depth = set(_RESERVED_NAMES), 1

    def reserve_name(self, hint: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", hint, flags=re.ASCII)
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def add_pointer(self, hint: str, *, is_contiguous: bool) -> str:
        self.pointers[name := self.reserve_name(f"{hint}_ptr")] = is_contiguous
        return name

    def add_scalar(self, hint: str) -> str:
        self.scalars.append(name := self.reserve_name(hint))
        return name

    def add_integer(self, hint: str, value: int) -> str:
        self.integers[name := self.reserve_name(hint)] = value
        return name

    def add_multiple(self, hint: str, value: int, factor: int) -> str:
        """An expression for `value`, from which the compiler can tell that `factor` divides it."""
        if factor == 1:
            return self.add_integer(hint, value)
        return f"{self.add_integer(f'{hint}_div_{factor}', value // factor)} * {factor}"

    def add_variable(self, hint: str, expression: str) -> str:
        self.emit(f"{(name := self.reserve_name(hint))} = {expression}")
        return name

    def add_quotient(self, hint: str, dividend: str, divisor: int) -> str:
        multiplier, shift = compute_magic_divisor(divisor, self.index_bits)
        multiplier_name = self.add_integer(f"{hint}_multiplier", multiplier)
        shift_name = self.add_integer(f"{hint}_shift", shift)
        return self.add_variable(hint, f"divide_index({dividend}, {multiplier_name}, {shift_name})")

    def emit(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def render(self) -> str:
        types = dict.fromkeys(self.scalars, "tl.float32")
        types |= dict.fromkeys(self.integers, f"tl.int{self.index_bits}")
        parameters = [*self.pointers, *(f"{name}:\0{dtype}" for name, dtype in types.items())]
        signature = textwrap.fill(", ".join(parameters), 110, initial_indent="    ", subsequent_indent="    ")
        return "\n".join([f"def {self.name}(", signature.replace("\0", " "), "):", *self._lines, ""])

    def compile(self) -> triton.JITFunction:
        """The Triton JIT function. It is specialized only on dtypes and on contiguous pointers' alignment."""
        gathered = tuple(name for name, is_contiguous in self.pointers.items() if not is_contiguous)
        return _define_kernel(self.name, self.render(), (*self.scalars, *self.integers), gathered)


@functools.cache
def _define_kernel(
    name: str, text: str, scalars: tuple[str, ...], gathered: tuple[str, ...]
) -> triton.JITFunction:
    if os.environ.get(PRINT_VARIABLE) == "1":
        print(f"@triton.jit\n{text}", file=sys.stderr)
    # Triton reads a kernel's source with inspect, which looks in linecache.
    filename = f"<fmkernels {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace = dict(vars(primitives))
    exec(compile(text, filename, "exec"), namespace)
    return triton.jit(namespace[name], do_not_specialize=scalars, do_not_specialize_on_alignment=gathered)
