"""Evaluates a function on chunks of rows, and recomputes the chunks for derivatives of any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._torch_compat import is_forward_ad_active

TensorFunction = Callable[..., Sequence[Tensor]]


class ChunkedFunction:
    """A differentiable function of tensors that saves only its inputs for backward.

    Args:
        function: Computes the outputs for one chunk of rows.
        batched_inputs: For each input, whether it is split by rows. The first one must be.
        batched_outputs: For each output, whether the chunks' results are concatenated or else summed.
        chunk_rows: The number of rows in a chunk.
        fast_forward: Computes the same outputs for all rows at once, and need not be differentiable.
    """

    def __init__(
        self,
        function: TensorFunction,
        batched_inputs: tuple[bool, ...],
        batched_outputs: tuple[bool, ...],
        chunk_rows: int,
        fast_forward: TensorFunction | None = None,
    ) -> None:
        self.function, self.chunk_rows, self.fast_forward = function, chunk_rows, fast_forward
        self.batched_inputs, self.batched_outputs = batched_inputs, batched_outputs

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Forward-mode AD saves nothing, and an autograd.Function's jvp cannot be nested. The compiler does
        # its own recomputation.
        if is_forward_ad_active() or torch.compiler.is_compiling():
            return self.evaluate(*inputs)
        return _Recompute.apply(self, *inputs)

    def evaluate(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Runs the plain loop over the chunks, which autograd records as it does any torch code."""
        collected: list[list[Tensor]] = [[] for _ in self.batched_outputs]
        for start in range(0, max(inputs[0].shape[0], 1), self.chunk_rows):
            rows = slice(start, start + self.chunk_rows)
            outputs = self.function(
                *[x[rows] if split else x for x, split in zip(inputs, self.batched_inputs)]
            )
            for chunks, output, is_batched in zip(collected, outputs, self.batched_outputs):
                chunks.append(output if is_batched or not chunks else chunks.pop() + output)
        return tuple(torch.cat(chunks) for chunks in collected)

    def make_vjp(self, needs_input_grad: Sequence[bool]) -> "ChunkedFunction":
        """Returns the function from the inputs and the outputs' gradients to the needed gradients."""
        indices = [index for index, is_needed in enumerate(needs_input_grad) if is_needed]
        return ChunkedFunction(
            functools.partial(_compute_vjp, self.function, indices, len(self.batched_inputs)),
            self.batched_inputs + self.batched_outputs,
            tuple(self.batched_inputs[index] for index in indices),
            self.chunk_rows,
        )


def _compute_vjp(
    function: TensorFunction, indices: Sequence[int], input_count: int, *tensors: Tensor
) -> Sequence[Tensor]:
    inputs, grad_outputs = tensors[:input_count], tensors[input_count:]

    def call_with(*differentiated: Tensor) -> tuple[Tensor, ...]:
        replacements = dict(zip(indices, differentiated))
        return tuple(function(*[replacements.get(index, x) for index, x in enumerate(inputs)]))

    return torch.func.vjp(call_with, *[inputs[index] for index in indices])[1](grad_outputs)


class _Recompute(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: ChunkedFunction, *inputs: Tensor) -> tuple:
        return tuple((function.fast_forward or function.evaluate)(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple:
        needs_input_grad = ctx.needs_input_grad[1:]
        gradients = iter(ctx.function.make_vjp(needs_input_grad)(*ctx.saved_tensors, *grad_outputs))
        return None, *(next(gradients) if is_needed else None for is_needed in needs_input_grad)
