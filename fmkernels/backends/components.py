"""Presents each component of a vector field to a backend as a strided scalar operand."""

import itertools
import operator
from collections.abc import Callable, Iterator

from fmkernels.backends.layout import KernelSpec, OperandSpec, make_item_getter
from fmkernels.formula.components import get_component_name, split_components

type Kernel = Callable[[list], int]


def _split_operand(operand: OperandSpec, component_shape: tuple[int, ...]) -> Iterator[OperandSpec]:
    """The last strides of `operand` are those of its component axes."""
    rank = len(operand.strides) - len(component_shape)
    indices = list(itertools.product(*map(range, component_shape)))
    offsets = tuple(sum(map(operator.mul, index, operand.strides[rank:])) for index in indices)
    group_size = len(offsets) if offsets == tuple(range(len(offsets))) else 1
    for offset in offsets:
        yield operand._replace(strides=operand.strides[:rank] or (0,), offset=offset, group_size=group_size)


class ComponentKernel:
    """Launches the scalar form of a program, and passes it each tensor once for each of its components."""

    def __init__(self, spec: KernelSpec, build_kernel: Callable[[KernelSpec], Kernel]) -> None:
        # Each input keeps its position, by which a kernel reports an invalid time.
        names, inputs, positions = list(spec.names), list(spec.inputs), list(range(len(spec.names)))
        for name, component_shape in spec.program.component_shapes.items():
            position = spec.names.index(name)
            inputs[position] = OperandSpec("number")
            for index, component in enumerate(_split_operand(spec.inputs[position], component_shape)):
                names.append(get_component_name(name, index))
                inputs.append(component)
                positions.append(position)
        results, is_user_output = [], []
        for index, (result, operand) in enumerate(zip(spec.program.results, spec.results)):
            shape = result.component_shape
            for component in _split_operand(operand, shape) if shape else [operand]:
                results.append(component)
                is_user_output.append(spec.is_user_output[index])
                positions.append(len(spec.inputs) + index)
        self.get_arguments = make_item_getter(positions)
        self.kernel = build_kernel(
            spec._replace(
                program=split_components(spec.program),
                names=names,
                inputs=inputs,
                results=results,
                is_user_output=is_user_output,
                has_components=True,
            )
        )

    def precompile(self) -> None:
        self.kernel.precompile()  # type: ignore[attr-defined]

    def __call__(self, values: list) -> int:
        return self.kernel([*self.get_arguments(values)])
