"""What a backend is told of a launch, and the order in which its kernel iterates over the tensors."""

import math
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch

from fmkernels.formula import Program

type Strides = tuple[int, ...]


class OperandSpec(NamedTuple):
    """The metadata of an input or a stored result."""

    kind: Literal["tensor", "noise", "number"]
    dtype: torch.dtype = torch.float32
    strides: Strides = ()  # One for each axis of the fields, 0 where it is broadcast; none for a number.
    offset: int = 0  # In elements, for a component of a vector field.
    group_size: int = 1  # The number of components of its vector, if they are adjacent in memory.


class KernelSpec(NamedTuple):
    """A program and the metadata of its operands. A launch passes a list of the inputs, then the results."""

    program: Program
    shape: tuple[int, ...]
    device: torch.device
    names: list[str]
    inputs: list[OperandSpec]
    results: list[OperandSpec]
    is_user_output: list[bool]  # For each result: it is the caller's tensor, which may also be an input.
    skip_if_one: str = ""  # A scalar tensor input. If it is 1, the results already hold their values.
    has_components: bool = False  # Its operands are the components of vector fields.

    def find_time_tensors(self) -> list[int]:
        """The positions of the tensors that must lie in [0, 1]."""
        roles = (self.program.roles.get(name) for name in self.names)
        return [i for i, role in enumerate(roles) if role == "time" and self.inputs[i].kind == "tensor"]


class IterationSpace(NamedTuple):
    """At least three axes, outermost first."""

    sizes: list[int]
    strides: list[Strides]  # For each input and result; () for a number, a sum or an unread input.
    batch_axis: int | None  # Set if sums are per sample. Only axes of size 1 precede it.
    transposed: bool  # Some tensor is contiguous along the second-last axis and not the last.


def make_item_getter(positions: Sequence[int]) -> Callable[[Sequence], Sequence]:
    """Like `operator.itemgetter`, but it returns a sequence for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def get_contiguous_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(axes: list[tuple[int, Strides]]) -> list[tuple[int, Strides]]:
    """Merges adjacent (size, each tensor's stride) pairs that every tensor can view as one axis."""
    merged: list[tuple[int, Strides]] = []
    for size, strides in axes:
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged


def _sort_by_memory_order(axes: list[int], fields: list[OperandSpec]) -> Sequence[int]:
    """The fields' most common order. Noise keeps the logical order, since it costs more than a transpose."""
    dense = [field.strides for field in fields if all(field.strides[axis] for axis in axes)]
    if not dense or any(field.kind == "noise" for field in fields):
        return axes
    return statistics.mode(tuple(sorted(axes, key=lambda axis: -strides[axis])) for strides in dense)


def make_iteration_space(spec: KernelSpec, loaded_inputs: set[str]) -> IterationSpace:
    """With per-sample sums the batch stays the first axis, so it never affects the order within a sample."""
    per_sample = any(result.kind == "sample_sum" for result in spec.program.results)
    operands = [
        x if name in loaded_inputs else OperandSpec("number") for name, x in zip(spec.names, spec.inputs)
    ]
    fields = [x for name, x in zip(spec.names, operands) if x.strides and spec.program.roles[name] == "field"]
    operands += spec.results

    def describe_axis(axis: int) -> tuple[int, Strides]:
        return spec.shape[axis], tuple(x.strides[axis] if x.strides else 0 for x in operands)

    reorderable = [axis for axis in range(per_sample, len(spec.shape)) if spec.shape[axis] > 1]
    axes = merge_axes([describe_axis(axis) for axis in _sort_by_memory_order(reorderable, fields)])

    inner_strides = axes[-1][1] if axes else ()
    transposed_axes = [
        axis
        for axis in axes[:-1]
        if any(stride == 1 and inner > 1 for stride, inner in zip(axis[1], inner_strides))
    ]
    if transposed_axes:
        axes.insert(-1, axes.pop(axes.index(transposed_axes[-1])))
        if axes[-1][0] < min(16, axes[-2][0]) and not any(field.kind == "noise" for field in fields):
            axes[-2:] = axes[:-3:-1]

    singleton_axis = (1, (0,) * len(operands))
    axes = [describe_axis(0)] * per_sample + (axes or [singleton_axis])
    padding = max(3 - len(axes), 0)
    sizes, strides_by_axis = zip(*[singleton_axis] * padding, *axes)
    strides = [own if x.strides else () for x, own in zip(operands, zip(*strides_by_axis))]
    return IterationSpace(list(sizes), strides, padding if per_sample else None, bool(transposed_axes))
