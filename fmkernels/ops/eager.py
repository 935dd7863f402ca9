"""Chooses how to run a program for one operand signature, outside torch.compile."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels.formula import Program
from fmkernels.ops import routing, validation
from fmkernels.ops.autograd import DifferentiablePlan
from fmkernels.ops.operands import is_unsaveable, to_saveable
from fmkernels.ops.plan import Plan
from fmkernels.ops.results import Operands, Outputs, get_result_dtypes
from fmkernels.ops.tracing import is_addressable

type Runner = Callable[[list], Sequence[Tensor]]
"""Takes the operands' values followed by the entries of `out`, and returns the results."""

type NamedRunner = Callable[[Operands, Outputs], Sequence[Tensor]]


def _bind_names(runner: NamedRunner, names: list[str]) -> Runner:
    return lambda values: runner(dict(zip(names, values)), values[len(names) :])


def _add_output_copy(compute: NamedRunner) -> NamedRunner:
    def compute_and_copy(operands: Operands, out: Outputs) -> Sequence[Tensor]:
        routing.check_outputs_overlap(operands, out)
        if out and torch.is_grad_enabled():
            # The backward pass may need the values that `out` is about to overwrite.
            output_ids = [id(output) for output in out if output is not None]
            operands = {name: x.clone() if id(x) in output_ids else x for name, x in operands.items()}
        return routing.copy_to_outputs(compute(operands, out), out)

    return compute_and_copy


def _add_conversion(program: Program, names: list[str], device: torch.device, run: Callable) -> NamedRunner:
    def convert_and_run(operands: Operands, out: Outputs) -> Sequence[Tensor]:
        converted = dict(operands)
        for name in names:
            value = operands[name]
            if program.roles[name] == "time":  # Rounding to fp32 could bring an invalid time into range.
                check = (
                    validation.check_time_range if isinstance(value, Tensor) else validation.check_time_type
                )
                check(name, value)
            converted[name] = routing.to_kernel_operand(value, device)
        return run(program, converted, out)

    return convert_and_run


def _add_inference_copy(program: Program, run: Callable) -> NamedRunner:
    return lambda operands, out: run(program, {name: to_saveable(x) for name, x in operands.items()}, out)


def prepare_runner(program: Program, operands: Operands, out: Outputs, run: Callable) -> Runner:
    """Validates the operands, and returns a function that serves any others with the same signature."""
    shape_reference = validation.check_operands(program, operands)
    for output in out:
        if output is not None:
            validation.check_out(output, shape_reference)
    values, device = [*(operands[name] for name in program.roles), *out], shape_reference.device
    backend = routing.select_program_backend(program, operands, shape_reference, out)
    needs_gradient = routing.needs_gradient(values)
    if needs_gradient and any(is_unsaveable(operands[name]) for name in program.roles):
        runner = _add_inference_copy(program, run)
    elif backend == "reference" or not all(map(is_addressable, values)):
        shape, dtypes = shape_reference.shape, get_result_dtypes(program, operands, out)
        runner = _add_output_copy(
            lambda operands, out: routing.run_with_torch_ops(program, operands, shape, device, dtypes)
        )
    elif names := [
        name for name, x in zip(program.roles, values) if routing.to_kernel_operand(x, device) is not x
    ]:
        runner = _add_conversion(program, names, device, run)
    elif not needs_gradient:
        return Plan(program, operands, shape_reference, out, backend).launch
    elif not out:
        return DifferentiablePlan(program, operands, shape_reference, backend, run).launch
    else:
        runner = _add_output_copy(lambda operands, out: run(program, operands))
    return _bind_names(runner, list(operands))
