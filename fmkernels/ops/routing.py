"""Selects the backend of a program, and runs it in plain PyTorch where no kernel can."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.backends.reference import evaluate_program
from fmkernels.formula import Program
from fmkernels.ops import overlap, validation
from fmkernels.ops.lazy import Field, LazyNoise
from fmkernels.ops.results import Operand, Operands, Outputs, get_compute_dtype, get_result_dtypes
from fmkernels.ops.tracing import has_memory

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)


def select_program_backend(
    program: Program, operands: Operands, shape_reference: Field, out: Outputs = ()
) -> str:
    dtypes = get_compute_dtype(program, operands), *get_result_dtypes(program, operands, out)
    backend = backends.select_backend(
        shape_reference.device,
        *(operands[name] for name in program.roles),
        *out,
        unsupported_reason="float64" if torch.float64 in dtypes else None,
    )
    is_empty = any(size == 0 for size in shape_reference.shape)
    return "reference" if is_empty or _torch_compat.is_transform_active() else backend


def needs_gradient(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def to_kernel_operand(value: Operand, device: torch.device) -> Operand:
    """Converts `value` to a type, dtype and device that the kernels take, if it lacks them."""
    if isinstance(value, Tensor):
        if value.device != device:
            return value.to(device) if value.requires_grad or _torch_compat.is_fake(value) else value.item()
        return value if value.dtype in _KERNEL_DTYPES else value.float()
    if value is None or type(value) in (float, int, bool) or isinstance(value, LazyNoise):
        return value
    return float(value)


def copy_to_outputs(results: Sequence[Tensor], out: Outputs) -> Sequence[Tensor]:
    """Implements `out=` for results that were computed into new tensors."""
    return [
        result if output is None else output.copy_(result) for result, output in zip(results, out)
    ] or results


def check_outputs_overlap(operands: Operands, out: Outputs) -> None:
    for output in out:
        if output is not None and output.numel() and has_memory(output):
            overlap.check_no_self_overlap(output)
            overlap.check_no_partial_overlap(
                output, {name: x for name, x in operands.items() if has_memory(x)}
            )


def run_with_torch_ops(
    program: Program, operands: Operands, shape: torch.Size, device: torch.device, dtypes: list[torch.dtype]
) -> list[Tensor]:
    """Runs `program` op by op, on operands that have a validated signature.

    Lazy noise comes from the current backend, so all ops agree on it.
    """
    materialized = {}
    for name, role in program.roles.items():
        value = operands[name]
        if role == "time":
            validation.check_time_type(name, value)
            validation.check_time_range(name, value)
        is_loaded_noise = isinstance(value, LazyNoise) and name in program.loaded_inputs
        materialized[name] = value.tensor() if is_loaded_noise else value
    return evaluate_program(program, materialized, shape, device, dtypes)
