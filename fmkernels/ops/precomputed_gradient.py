"""A scalar loss writes its gradient during the forward pass, which saves reading the inputs a second time.

The forward pass has to assume a value of grad_output. The backward pass checks that assumption, and
recomputes the gradient if it was wrong, so that grad_output is always applied before rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.formula.gradient import SHAPE_REFERENCE, differentiate
from fmkernels.ops.backward import BackwardPass
from fmkernels.ops.lazy import Field
from fmkernels.ops.plan import Plan
from fmkernels.ops.results import Operands, allocate_results


def can_precompute_gradient(backward: BackwardPass) -> bool:
    """Whether only one field requires a gradient, and only a scalar result depends on it."""
    kinds = [backward.program.results[index].kind for index in backward.differentiable_results]
    if kinds != ["sum"] or len(backward.specs) != 1 or backward.coefficient_shapes:
        return False
    return (
        SHAPE_REFERENCE
        not in differentiate(backward.program, backward.differentiable_results, backward.specs).roles
    )


class PrecomputedGradient:
    """Assumes the previous call's grad_output, and checks it on the host. The CPU backend uses this."""

    def __init__(
        self, backward: BackwardPass, operands: Operands, shape_reference: Field, backend: str
    ) -> None:
        (self.loss_index,) = backward.differentiable_results
        self.grad_output_name, self.assumed_grad_output = backward.grad_output_names[self.loss_index], 1.0
        self.program = differentiate(
            backward.program, backward.differentiable_results, backward.specs, include_forward_outputs=True
        )
        self.forward = Plan(
            self.program, {**operands, self.grad_output_name: 1.0}, shape_reference, (), backend
        )

    def launch_forward(self, values: list) -> tuple[list[Tensor], tuple]:
        """Returns the results, and the arguments that `finish_gradient` needs after its first two."""
        assumed = self.assumed_grad_output
        results = self.forward.launch([*values, assumed])
        return results, (results.pop(), values, assumed)

    def finish_gradient(
        self, grad_output: Tensor, saved: tuple[Tensor, ...], gradient: Tensor, values: list, assumed: float
    ) -> Tensor | None:
        """Returns the gradient for `grad_output`, or None if the caller must compute it."""
        self.assumed_grad_output = actual = grad_output.item()
        return gradient if actual == assumed else None


def _describe_layouts(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


class DevicePrecomputedGradient(PrecomputedGradient):
    """Assumes 1, and checks on the device: the backward kernel exits at once, or overwrites the gradient."""

    def __init__(
        self, backward: BackwardPass, operands: Operands, shape_reference: Field, backend: str
    ) -> None:
        from fmkernels.backends.triton.elementwise import compile_concurrently

        super().__init__(backward, operands, shape_reference, backend)
        name, values = self.grad_output_name, list(operands.values())
        operands = {**operands, name: torch.empty((), dtype=torch.float32, device="meta")}
        gradient = allocate_results(self.program, operands, shape_reference.shape, "meta")[-1]
        program = differentiate(backward.program, backward.differentiable_results, backward.specs)
        self.recompute = Plan(program, operands, shape_reference, (gradient,), backend, skip_if_one=name)
        compile_concurrently(shape_reference.device, self.forward.kernel, self.recompute.kernel)
        self.saved_layouts = _describe_layouts(backward.get_tensors(values))

    def finish_gradient(
        self, grad_output: Tensor, saved: tuple[Tensor, ...], gradient: Tensor, values: list, assumed: float
    ) -> Tensor | None:
        # Assigning to `.data` changes a layout without changing the version that autograd checks.
        if _describe_layouts(saved[: len(self.saved_layouts)]) != self.saved_layouts:
            return None
        return self.recompute.launch([*values, grad_output, gradient])[0]
