"""Records a kernel's backward pass in eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fmkernels import _torch_compat, backends
from fmkernels.backends.layout import make_item_getter
from fmkernels.formula import Program
from fmkernels.ops import validation
from fmkernels.ops.backward import BackwardPass
from fmkernels.ops.lazy import Field
from fmkernels.ops.plan import Plan
from fmkernels.ops.precomputed_gradient import (
    DevicePrecomputedGradient,
    PrecomputedGradient,
    can_precompute_gradient,
)
from fmkernels.ops.results import Operands


def _is_plain_backward(grad_output: Tensor | None) -> bool:
    """Whether nothing differentiates, batches or records this backward pass."""
    return (
        type(grad_output) is Tensor
        and _torch_compat.has_storage(grad_output)
        and not (grad_output.is_neg() or _torch_compat.is_zero_tensor(grad_output))
        and not (
            is_grad_enabled()
            or _torch_compat.is_forward_ad_active()
            or _torch_compat.get_dispatch_mode_count()
        )
    )


class FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple["DifferentiablePlan", list], *requires_grad_inputs: Tensor) -> tuple:
        plan, values = call
        plan.backward.save_for_backward(ctx, values)
        ctx.plan = plan
        # Checkpointing and offloading exist to save memory, so they get no precomputed gradient.
        if plan.precomputed and not _torch_compat.has_saved_tensors_hooks():
            results, ctx.precomputed_state = plan.precomputed.launch_forward(values)
        else:
            results, ctx.precomputed_state = plan.launch_forward(values), None
        if plan.constant_results:
            ctx.mark_non_differentiable(*[results[index] for index in plan.constant_results])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        if not is_dynamo_compiling() and (state := ctx.precomputed_state):
            ctx.precomputed_state = None  # The caller owns the buffer, so `retain_graph` gets a new one.
            grad_output = grad_outputs[plan.precomputed.loss_index]
            if _is_plain_backward(grad_output):
                # Reading saved_tensors raises if an input has been written since the forward pass.
                gradient = plan.precomputed.finish_gradient(grad_output, ctx.saved_tensors, *state)
                if gradient is not None:
                    return None, gradient
            del state
        if backends.forced_backend.name == plan.forced_backend:
            return None, *plan.backward.compute_gradients(ctx, grad_outputs, plan.run)
        with backends.use_backend(plan.forced_backend):  # A GPU's backward pass runs in another thread.
            return None, *plan.backward.compute_gradients(ctx, grad_outputs, plan.run)


class DifferentiablePlan:
    """A plan with a backward pass."""

    def __init__(
        self, program: Program, operands: Operands, shape_reference: Field, backend: str, run: Callable
    ) -> None:
        self.run, self.forced_backend = run, backends.get_forced_backend()
        self.names, self.backend = list(operands), backend
        self.forward: Plan | None = None
        self.backward = backward = BackwardPass(program, operands, shape_reference.shape)
        self.get_requires_grad_inputs = make_item_getter(
            [list(operands).index(spec.name) for spec in backward.specs]
        )
        self.constant_results = [
            i for i in range(len(program.results)) if i not in backward.differentiable_results
        ]
        self.precomputed = None
        if can_precompute_gradient(backward):
            strategy = PrecomputedGradient if backend == "cpu" else DevicePrecomputedGradient
            self.precomputed = strategy(backward, operands, shape_reference, backend)

    def launch_forward(self, values: list) -> list[Tensor]:
        """Computes the results without the gradient. A loss seldom does, so the plan is built lazily."""
        if self.forward is None:
            operands = dict(zip(self.names, values))
            program = self.backward.program
            self.forward = Plan(
                program, operands, validation.check_operands(program, operands), (), self.backend
            )
        return self.forward.launch(values)

    def launch(self, values: list) -> tuple[Tensor, ...]:
        return FusedFunction.apply((self, values), *self.get_requires_grad_inputs(values))
