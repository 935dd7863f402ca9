"""Argument validation, with error messages that name the argument."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmkernels.formula import Program
from fmkernels.ops.lazy import Field, LazyNoise
from fmkernels.ops.tracing import get_readable_values

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def describe_type(value: object) -> str:
    return f"a {value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__


def check_option(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}; got {value!r}")


def check_count(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer; got {describe_type(value)}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}")


def validate_number(name: str, value: object, minimum: float = -math.inf, *, strict: bool = False) -> float:
    """Returns `value` as a finite float that is at least `minimum`, or with `strict`, greater."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number; got {describe_type(value)}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite; got {value}")
    if number < minimum or (strict and number == minimum):
        raise ValueError(
            f"{name} must be {'greater than' if strict else 'at least'} {minimum:g}; got {value}"
        )
    return number


def check_between(name: str, value: object, low: float, high: float) -> None:
    if validate_number(name, value, low) > high:
        raise ValueError(f"{name} must be at most {high:g}; got {value}")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable; got {describe_type(value)}")


def check_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be torch.float32, bfloat16, float16 or float64; got {dtype!r}")


def check_field(name: str, value: object) -> None:
    if not isinstance(value, (Tensor, LazyNoise)) or value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be a float32, bfloat16, float16 or float64 tensor; got {describe_type(value)}"
        )
    if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_batch_dimension(name: str, value: Tensor | LazyNoise) -> None:
    if not value.ndim:
        raise ValueError(f"{name} needs a batch dimension; got shape []")


def check_batch(name: str, value: Field) -> None:
    """Checks for a floating-point tensor with a batch dimension."""
    check_field(name, value)
    check_batch_dimension(name, value)


def reject_time(name: str, description: str) -> NoReturn:
    raise ValueError(
        f"{name} must lie in [0, 1]; got {description}. Divide timesteps by their count, such as 1000."
    )


def check_time_type(name: str, value: object) -> None:
    """Checks the type of a time, and the range of a number. A tensor's range is checked where it is read."""
    if type(value) is float and 0 <= value <= 1:
        return
    if isinstance(value, Tensor):
        if value.dtype in FLOAT_DTYPES:
            return
    elif isinstance(value, (float, numbers.Real)) and not isinstance(value, numbers.Integral):
        if not (0 <= float(value) <= 1):
            reject_time(name, str(value))
        return
    raise TypeError(
        f"{name} must be a float or a floating-point tensor in [0, 1]; got {describe_type(value)}"
    )


def check_time_range(name: str, value: Tensor | float) -> None:
    """Checks a tensor if the host can read it. A GPU tensor is not checked, since that would synchronize."""
    if isinstance(value, Tensor) and (times := get_readable_values(value)) is not None and times.numel():
        low, high = (bound.item() for bound in times.detach().aminmax())
        if not 0 <= low <= high <= 1:
            reject_time(name, f"values from {low:g} to {high:g}")


def check_alignment(name: str, shape: Sequence[int], field_name: str, field_shape: Sequence[int]) -> None:
    if len(shape) > len(field_shape) or any(
        size != 1 and size != full for size, full in zip(shape, field_shape)
    ):
        raise ValueError(
            f"{name} has shape {list(shape)}, which does not align from the left "
            f"with {field_name}'s {list(field_shape)}"
        )


def _check_coefficient_type(name: str, role: str, value: object) -> None:
    if role == "time":
        check_time_type(name, value)
    elif role == "mask":
        if not (value.dtype == torch.bool if isinstance(value, Tensor) else isinstance(value, bool)):
            raise TypeError(
                f"{name} must be boolean; got {describe_type(value)}. Pass a soft mask as weight."
            )
    elif value.is_complex() if isinstance(value, Tensor) else not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number or tensor; got {describe_type(value)}")
    if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_operands(program: Program, operands: Mapping[str, Any]) -> Field:
    """Checks types, shapes and devices, and returns the first field, which the others must match.

    If that is a vector field, the result is a view without its component axes.
    """
    fields = [name for name in operands if program.roles.get(name) == "field"]
    for name in fields:
        check_field(name, operands[name])
    shape_reference, component_shapes = operands[fields[0]], program.component_shapes
    if first_shape := component_shapes.get(fields[0]):
        if shape_reference.shape[-len(first_shape) :] != first_shape:
            raise ValueError(
                f"{fields[0]} has shape {list(shape_reference.shape)}, which does not end in "
                f"{list(first_shape)}"
            )
        shape_reference = shape_reference.detach()[..., *[0] * len(first_shape)]
    for name, value in operands.items():
        role = program.roles.get(name)
        if role == "field" and value.shape != (*shape_reference.shape, *component_shapes.get(name, ())):
            raise ValueError(
                f"{name} has shape {list(value.shape)}, but {fields[0]} has {list(operands[fields[0]].shape)}"
            )
        if role and role != "field":
            _check_coefficient_type(name, role, value)
            # As in torch, a CPU scalar tensor combines with tensors on any device.
            if not isinstance(value, Tensor) or (value.ndim == 0 and value.is_cpu):
                continue
            check_alignment(name, value.shape, fields[0], shape_reference.shape)
        if role and value.device != shape_reference.device:
            raise ValueError(
                f"{name} is on device {value.device}, but {fields[0]} is on {shape_reference.device}"
            )
    for result in program.results:
        if result.kind == "sample_sum":
            check_batch_dimension(fields[0], shape_reference)
        divisor = operands.get(result.divisor)
        if isinstance(divisor, Tensor) and any(
            size != 1 for size in divisor.shape[result.kind == "sample_sum" :]
        ):
            raise ValueError(
                f"{result.divisor} must hold one value for each sum; got shape {list(divisor.shape)}"
            )
    return shape_reference


def check_out(out: object, shape_reference: Field) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor; got {describe_type(out)}")
    check_field("out", out)
    if out.shape != shape_reference.shape or out.device != shape_reference.device:
        raise ValueError(
            f"out must have shape {list(shape_reference.shape)} on device {shape_reference.device}; "
            f"got {list(out.shape)} on {out.device}"
        )


def check_generator(generator: object) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator; got {describe_type(generator)}")
