"""How a block of a generated kernel addresses its operands: by a flat index, or as a 2-D tile.

An indexing object emits the statements that locate a block, and then gives the expressions for each
operand's offsets, for lazy noise and for partial sums.
"""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from fmkernels.backends.layout import IterationSpace, Strides
from fmkernels.backends.triton.source import KernelSource

BLOCK_SIZE = 2048
WARP_COUNT = 4


class Address(NamedTuple):
    offset: str  # Empty for an operand that has one value for the whole block.
    mask: str
    is_contiguous: bool = False


class RowPair(NamedTuple):
    """The two values that a coefficient can take in a block which is no longer than a row."""

    offsets: tuple[str, str]
    in_first_row: str


class PartialSum(NamedTuple):
    value: str
    address: Address
    partial_count: int  # For each total.


def needs_int64_indices(space: IterationSpace) -> bool:
    """Whether an index or an offset can reach 2^31, in a block's masked part too."""
    extents = (sum((size - 1) * stride for size, stride in zip(space.sizes, x)) for x in space.strides)
    return max(math.prod(space.sizes), *extents) >= 2**31 - 2 * BLOCK_SIZE


def _find_factor(numbers: Iterable[int], candidates: tuple[int, ...]) -> int:
    """The first of `candidates` that divides all of `numbers`, or 1."""
    divisor = math.gcd(*numbers)
    return next((candidate for candidate in candidates if divisor % candidate == 0), 1)


class FlatIndexing:
    """A block is `block_size` consecutive elements of the iteration space, whatever the row length.

    Its tensors are [vector width, vectors]. With the lanes first, Triton gives a gather the same register
    layout as a 128-bit access, so combining the two needs no shared memory.
    """

    def __init__(
        self, space: IterationSpace, vector_width: int, warp_count: int, block_size: int = BLOCK_SIZE
    ) -> None:
        self.block_size = block_size
        self.sizes, self.vector_width = space.sizes[::-1], vector_width
        self.element_count = math.prod(space.sizes)
        self.block_count = -(-self.element_count // self.block_size)
        # Rows that split vectors need address registers for each element, so they get more threads.
        self.warp_count = warp_count if self.sizes[0] % vector_width == 0 else WARP_COUNT
        self.full_block_condition = ""
        self._quotients: dict[tuple[str, int], str] = {}
        self._addresses: dict[tuple, Address] = {}

    def emit_block(self, source: KernelSource, block_index: str) -> None:
        self.source, self.block_index, width = source, block_index, self.vector_width
        vectors = f"tl.arange(0, {self.block_size // width})[None, :]"
        self.vector_start = source.add_variable(
            "vector_start", f"{block_index} * {self.block_size} + {vectors} * {width}"
        )
        self.index = source.add_variable("index", f"{self.vector_start} + tl.arange(0, {width})[:, None]")
        factor = _find_factor([self.element_count], (width,))
        count = source.add_multiple("element_count", self.element_count, factor)
        self.mask = source.add_variable("in_bounds", f"{self.index} < {count}")
        self.last_index = f"tl.minimum(({block_index} + 1) * {self.block_size}, {count}) - 1"
        self.vector_mask = source.add_variable("vector_in_bounds", f"{self.vector_start} < {count}")
        if factor == 1:  # A mask that can split a vector forces scalar accesses, so full blocks omit it.
            self.full_block_condition = f"({block_index} + 1) * {self.block_size} <= {count}"

    def _compute_terms(self, strides: Strides) -> dict[int, int]:
        """{divisor: step} such that the offset is the sum of (index // divisor) * step.

        A step is a stride less the extent of the axes inside it, so it is 0 wherever the operand is dense.
        """
        axes = [(size, stride) for size, stride in zip(self.sizes, strides[::-1]) if size > 1]
        divisors = itertools.accumulate((size for size, _ in axes), operator.mul, initial=1)
        extents = [0, *(size * stride for size, stride in axes)]
        steps = (stride - extent for (_, stride), extent in zip(axes, extents))
        return {divisor: step for divisor, step in zip(divisors, steps) if step}

    def _get_lane_index(self, index: str, divisor: int) -> str:
        """`index`, or each vector's first index if all its lanes have the same quotient by `divisor`."""
        return self.vector_start if index == self.index and divisor % self.vector_width == 0 else index

    def _get_quotient(self, dividend: str, divisor: int) -> str:
        if (key := (dividend, divisor)) not in self._quotients:
            hint = f"quotient_{len(self._quotients)}"
            self._quotients[key] = self.source.add_quotient(hint, dividend, divisor)
        return self._quotients[key]

    def _format_offset(self, name: str, terms: dict[int, int], index: str, factor: int) -> str:
        products: list[str] = []
        for divisor, step in terms.items():
            quotient = (
                index if divisor == 1 else self._get_quotient(self._get_lane_index(index, divisor), divisor)
            )
            is_unit = step == 1 and not products
            products.append(
                quotient
                if is_unit
                else f"{quotient} * {self.source.add_multiple(f'{name}_step', step, factor)}"
            )
        return " + ".join(products)

    def _is_vectorized(self, terms: dict[int, int]) -> bool:
        """Whether each vector is contiguous, and starts at a multiple of the vector width."""
        outer = [number for term in terms.items() if term[0] > 1 for number in term]
        return terms.get(1) == 1 and math.gcd(*outer) % self.vector_width == 0

    def get_address(self, name: str, strides: Strides) -> Address:
        terms = self._compute_terms(strides)
        if (key := tuple(terms.items())) not in self._addresses:
            is_vectorized = self._is_vectorized(terms)
            offset = self._format_offset(name, terms, self.index, self.vector_width if is_vectorized else 1)
            if offset and not offset.isidentifier():
                offset = self.source.add_variable(f"{name}_offset", offset)
            varies_by_lane = any(divisor % self.vector_width for divisor in terms)
            mask = self.mask if varies_by_lane else self.vector_mask
            self._addresses[key] = Address(offset, mask, is_vectorized)
        return self._addresses[key]

    def find_row_pair(self, name: str, strides: Strides) -> RowPair | None:
        """For an operand that is constant along long rows. It needs no load or division for each vector."""
        terms = self._compute_terms(strides)
        if (row_length := min(terms, default=0)) < self.block_size:
            return None
        first, last = (
            self._format_offset(name, terms, index, 1)
            for index in (f"{self.block_index} * {self.block_size}", self.last_index)
        )
        last_row = self._get_quotient(self.last_index, row_length)
        boundary = f"{last_row} * {self.source.add_integer(f'{name}_row_length', row_length)}"
        return RowPair((first, last), f"{self._get_lane_index(self.index, row_length)} < {boundary}")

    def get_store_address(self, name: str, strides: Strides) -> Address:
        return self.get_address(name, strides) if self.element_count > 1 else Address(self.index, self.mask)

    def format_noise(self, name: str, seed: str, strides: Strides, fast_math: bool) -> str:
        terms, width = self._compute_terms(strides) or {1: 1}, self.vector_width
        if not self._is_vectorized(terms):
            return f"generate_normals({seed}, {self.get_address(name, strides).offset}, {fast_math})"
        start = self._format_offset(name, terms, self.vector_start, width)
        vectors = f"generate_normal_vectors({seed}, {start}, {width}, {fast_math})"
        return f"tl.trans(tl.reshape({vectors}, ({self.block_size // width}, {width})))"

    def format_sum(self, value: str, per_sample: bool) -> PartialSum:
        mask = self.mask
        if not self.full_block_condition:  # A vector is in or out of bounds as a whole, so it is masked once.
            lanes = f"tl.broadcast_to({value}, {self.index}.shape)"
            value = self.source.add_variable("vector_sum", f"tl.sum({lanes}, axis=0, keep_dims=True)")
            mask = self.vector_mask
        total = f"tl.sum(tl.where({mask}, {value}, 0.0))"
        return PartialSum(total, Address(self.block_index, ""), self.block_count)


class TiledIndexing:
    """A block is a [rows, columns] tile of the two innermost axes, for transposed operands and [B] sums.

    The tile's shape never depends on the batch size, so neither does the order of a sample's sum.
    """

    full_block_condition = ""

    def __init__(self, space: IterationSpace, vector_width: int, warp_count: int) -> None:
        self.has_outer_axes = len(space.sizes) > 3 or space.sizes[0] > 1 or space.batch_axis == 0
        self.sizes = space.sizes[::-1][: None if self.has_outer_axes else 2]  # Innermost first.
        self.column_count = self._choose_column_count(space)
        self.row_count = BLOCK_SIZE // self.column_count
        self.vector_width = min(vector_width, self.column_count)
        extents = [self.column_count, self.row_count, *[1] * len(self.sizes)]
        self.grid = [-(-size // extent) for size, extent in zip(self.sizes, extents)]
        self.block_count = math.prod(self.grid)
        self.factors = [
            _find_factor(self.sizes[:1], (8, 4)),
            _find_factor(self.sizes[1:2], (8, 4)) if space.transposed else 1,
        ]
        # Scalar and transposed accesses need address registers for each element, so they get more threads.
        self.warp_count = warp_count if self.factors[0] == 8 and not space.transposed else 2 * WARP_COUNT

    @staticmethod
    def _choose_column_count(space: IterationSpace) -> int:
        rows, columns = space.sizes[-2:]
        if columns <= 8:
            return 4
        if space.transposed:
            return BLOCK_SIZE // (4 if rows <= 4 else 16 if rows <= 48 else 64)
        if columns >= 8192:
            return BLOCK_SIZE
        # Each row of a tile loads its own coefficients, so take the fewest rows that leave few lanes idle.
        return 32 if columns <= 160 else 256 if columns % 1024 else 1024

    def emit_block(self, source: KernelSource, block_index: str) -> None:
        self.source, self.block_index, self.coordinates, rest = source, block_index, [], block_index
        for axis, count in enumerate(self.grid[:-1]):
            quotient = source.add_quotient(f"quotient_{axis}", rest, count)
            remainder = f"{rest} - {quotient} * {source.add_integer(f'block_count_{axis}', count)}"
            self.coordinates.append(source.add_variable(f"block_{axis}", remainder))
            rest = quotient
        self.coordinates.append(rest)
        self.first_column = f"{self.coordinates[0]} * {self.column_count}"
        columns = f"{self.first_column} + tl.arange(0, {self.column_count})[None, :]"
        rows = f"{self.coordinates[1]} * {self.row_count} + tl.arange(0, {self.row_count})[:, None]"
        self.indices = [source.add_variable("column", columns), source.add_variable("row", rows)]
        self.masks = [
            source.add_variable(
                f"{index}_mask", f"{index} < {source.add_multiple(f'{index}_count', size, factor)}"
            )
            for index, size, factor in zip(self.indices, self.sizes, self.factors)
        ]
        self.indices += self.coordinates[2:]
        self.mask = source.add_variable("in_bounds", " & ".join(self.masks))

    def _format_offset(self, name: str, strides: Strides, indices: list[str]) -> str:
        """`strides` are innermost first."""
        unit_axis = strides.index(1) if 1 in strides[:2] else None
        others = (stride for axis, stride in enumerate(strides) if axis != unit_axis)
        factor = 1 if unit_axis is None else _find_factor(others, (8, 4))
        terms = [
            index
            if axis == unit_axis
            else f"{index} * {self.source.add_multiple(f'{name}_stride_{axis}', stride, factor)}"
            for axis, (index, stride) in enumerate(zip(indices, strides))
            if stride
        ]
        return " + ".join(terms[::-1])

    def get_address(self, name: str, strides: Strides) -> Address:
        strides = strides[::-1][: len(self.sizes)]
        offset = self._format_offset(name, strides, self.indices)
        masks = [mask for mask, stride in zip(self.masks, strides) if stride]
        mask = self.mask if len(masks) == 2 else "".join(masks)
        return Address(offset and self.source.add_variable(f"{name}_offset", offset), mask, 1 in strides[:2])

    def find_row_pair(self, name: str, strides: Strides) -> None:
        """A tile already loads such a coefficient once for each row."""

    def get_store_address(self, name: str, strides: Strides) -> Address:
        offset, mask, is_contiguous = self.get_address(name, strides)
        if mask != self.mask:  # An axis of size 1 has stride 0.
            offset = f"{offset or 0} + tl.full({self.mask}.shape, 0, tl.int32)"
        return Address(offset, self.mask, is_contiguous)

    def format_noise(self, name: str, seed: str, strides: Strides, fast_math: bool) -> str:
        strides, width = (1, *strides[::-1][1 : len(self.sizes)]), self.vector_width
        if math.gcd(*strides[1:]) % 4:
            return (
                f"generate_normals({seed}, {self._format_offset(name, strides, self.indices)}, {fast_math})"
            )
        columns = f"{self.first_column} + tl.arange(0, {self.column_count // width})[None, :] * {width}"
        start = self._format_offset(name, strides, [columns, *self.indices[1:]])
        vectors = f"generate_normal_vectors({seed}, {start}, {width}, {fast_math})"
        return f"tl.reshape({vectors}, ({self.row_count if strides[1] else 1}, {self.column_count}))"

    def format_sum(self, value: str, per_sample: bool) -> PartialSum:
        masked, whole_block = f"tl.where({self.mask}, {value}, 0.0)", Address(self.block_index, "")
        if not per_sample:
            return PartialSum(f"tl.sum({masked})", whole_block, self.block_count)
        if self.has_outer_axes:  # The batch is the outermost axis, so a block lies within one sample.
            total = (
                f"tl.sum(sum_rows(tl.reshape({masked}, (1, {BLOCK_SIZE})), {BLOCK_SIZE.bit_length() - 1}))"
            )
            return PartialSum(total, whole_block, self.block_count // self.sizes[-1])
        partial_count = self.source.add_integer("partial_count", self.grid[0])
        address = Address(f"{self.indices[1]} * {partial_count} + {self.coordinates[0]}", self.masks[1])
        return PartialSum(f"sum_rows({masked}, {self.column_count.bit_length() - 1})", address, self.grid[0])


type Indexing = FlatIndexing | TiledIndexing


def choose_indexing(space: IterationSpace, vector_width: int, has_noise: bool) -> Indexing:
    # Philox's key schedule is a fixed cost for each thread, so noise gets fewer threads.
    warp_count = WARP_COUNT // 2 if has_noise else WARP_COUNT
    is_tiled = space.transposed or space.batch_axis is not None
    return (TiledIndexing if is_tiled else FlatIndexing)(space, vector_width, warp_count)


def choose_component_indexing(space: IterationSpace) -> Indexing:
    """Each thread gets few points, since one takes dozens of registers and hundreds of instructions."""
    if space.batch_axis is None:
        return FlatIndexing(space, 1, 2 * WARP_COUNT, BLOCK_SIZE // 4)
    indexing = TiledIndexing(space, 1, WARP_COUNT)
    indexing.warp_count = 4 * WARP_COUNT
    return indexing
