"""A program's backward pass: the operands that it saves, and the gradient program that it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.layout import make_item_getter
from fmkernels.formula import COMPUTE_DTYPE, Program, formula
from fmkernels.formula.gradient import SHAPE_REFERENCE, GradientSpec, differentiate, get_grad_output_names
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operands


def _make_gradient_spec(name: str, role: str, value: Tensor) -> GradientSpec:
    """A gradient that is a scalar, or has one value for each sample, is summed inside the kernel."""
    if role == "field":
        return GradientSpec(name, "store", str(value.dtype).removeprefix("torch."))
    if any(size != 1 for size in value.shape[1:]):
        return GradientSpec(name, "store", COMPUTE_DTYPE)
    return GradientSpec(name, "sum" if value.numel() == 1 else "sample_sum", COMPUTE_DTYPE)


class _GradientProgram(NamedTuple):
    program: Program | None  # It omits each gradient that equals a grad_output, and is None if all do.
    input_names: tuple[str, ...]  # Fields first.
    forwarded: tuple[str, ...]  # For each gradient, the name of the grad_output that it equals, or "".


@formula
def _build_gradient_program(
    forward: Program, result_indices: tuple[int, ...], *specs: GradientSpec
) -> _GradientProgram:
    complete, forwarded = differentiate(forward, result_indices, specs), []
    for spec, result in zip(specs, complete.results):
        name = complete.nodes[result.value].name
        is_grad_output = name in get_grad_output_names(forward) and complete.roles[name] == "field"
        forwarded.append(name if is_grad_output and spec.kind == "store" else "")
    if all(forwarded):
        return _GradientProgram(None, (), tuple(forwarded))
    program = differentiate(
        forward, result_indices, tuple(spec for spec, name in zip(specs, forwarded) if not name)
    )
    input_names = sorted(program.roles, key=lambda name: program.roles[name] != "field")
    return _GradientProgram(program, tuple(input_names), tuple(forwarded))


class BackwardPass:
    """Saves operands and computes gradients. It holds no tensors, so calls with one signature share it."""

    def __init__(self, program: Program, operands: Operands, shape: torch.Size) -> None:
        self.program, self.shape = program, shape
        requires_grad_inputs = {
            name: x
            for name, x in operands.items()
            if name in program.roles and getattr(x, "requires_grad", False)
        }
        self.specs = tuple(
            _make_gradient_spec(name, program.roles[name], x) for name, x in requires_grad_inputs.items()
        )
        self.coefficient_shapes = {
            name: x.shape for name, x in requires_grad_inputs.items() if program.roles[name] != "field"
        }
        self.differentiable_results = tuple(
            index
            for index, result in enumerate(program.results)
            if requires_grad_inputs.keys() & {*program.dependencies[result.value], result.divisor}
        )
        self.grad_output_names, self.has_several_results = (
            get_grad_output_names(program),
            len(program.results) > 1,
        )

        names = list(operands)
        saved = [
            name
            for name in names
            if name in differentiate(program, self.differentiable_results, self.specs).roles
        ]
        self.tensor_names = [name for name in saved if isinstance(operands[name], Tensor)]
        self.other_names = [name for name in saved if name not in self.tensor_names]
        self.get_tensors = make_item_getter([*map(names.index, self.tensor_names)])
        self.get_others = make_item_getter([*map(names.index, self.other_names)])
        # A seed is saved as a tensor, so that autograd detects a write to it.
        self.noise_names = [name for name in saved if isinstance(operands[name], LazyNoise)]
        self.noise_positions = [*map(names.index, self.noise_names)]

    def save_for_backward(self, ctx: Any, values: list) -> None:
        if self.has_several_results:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.get_tensors(values), *[values[i].seed for i in self.noise_positions])
        ctx.others = self.get_others(values)

    def compute_gradients(self, ctx: Any, grad_outputs: Sequence, run: Callable) -> list[Tensor | None]:
        """Returns a gradient for each of `specs`. They are differentiable, since `run` is."""
        defined = tuple([index for index in self.differentiable_results if grad_outputs[index] is not None])
        if not defined:
            return [None] * len(self.specs)
        saved = ctx.saved_tensors
        operands = dict(zip(self.tensor_names, saved))
        operands.update(zip(self.other_names, ctx.others))
        operands.update(zip(self.grad_output_names, grad_outputs))
        for name, seed in zip(self.noise_names, saved[len(self.tensor_names) :]):
            operands[name] = LazyNoise(seed, operands[name].shape)

        gradient = _build_gradient_program(self.program, defined, *self.specs)
        if SHAPE_REFERENCE in gradient.input_names:
            operands[SHAPE_REFERENCE] = grad_outputs[defined[0]].new_zeros(()).expand(self.shape)
        inputs = {name: operands[name] for name in gradient.input_names}
        computed = iter(run(gradient.program, inputs) if inputs else ())
        return [
            self._sum_to_input_shape(spec, operands[name] if name else next(computed))
            for spec, name in zip(self.specs, gradient.forwarded)
        ]

    def _sum_to_input_shape(self, spec: GradientSpec, gradient: Tensor) -> Tensor:
        if spec.name not in self.coefficient_shapes:
            return gradient
        shape = self.coefficient_shapes[spec.name]
        if spec.kind == "store":
            gradient = gradient.sum_to_size(*shape, *[1] * (gradient.ndim - len(shape)))
        return torch.reshape(gradient, shape)
