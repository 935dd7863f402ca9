"""Runs a program one PyTorch op at a time: on any device, dtype and tensor type, under any transform."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fmkernels.backends.sharding import is_sharded, replicate_like
from fmkernels.formula import Program


def divide_or_zero(a: Tensor | float, b: Tensor) -> Tensor:
    is_zero = b == 0
    return torch.where(is_zero, 0, a / torch.where(is_zero, 1, b))


_TORCH_OPS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "div": divide_or_zero,
    "sqrt": torch.sqrt,
    "hypot": torch.hypot,
    "abs": torch.abs,
    "min": lambda a, b: torch.where(b < a, b, a),
    "less": lambda a, b: (a < b).to(a.dtype),
    "where": lambda condition, a: torch.where(condition != 0, a, 0),
    "propagate_nan": lambda a, t: torch.where(t == t, a, t),
    "detach": torch.Tensor.detach,
    "round": torch.round,
    "remainder": torch.remainder,
    "sin": torch.sin,
    "cos": torch.cos,
    "atan2": torch.atan2,
    "log1p": torch.log1p,
    "expm1": torch.expm1,
}


def evaluate_program(
    program: Program,
    operands: Mapping[str, Tensor | float],
    shape_reference: Tensor,
    dtypes: list[torch.dtype],
) -> list[Tensor]:
    """`operands` are validated tensors and numbers, and `shape_reference` is any of the fields."""
    tensors = [x for x in operands.values() if isinstance(x, Tensor)]
    compute_dtype = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
    sharded, device = next((x for x in tensors if is_sharded(x)), None), shape_reference.device

    def load(value: Tensor | float, role: str = "") -> Tensor:
        if isinstance(value, Tensor):
            value = replicate_like(value.to(device, compute_dtype), sharded)
            value = value.reshape(value.shape + (1,) * (shape_reference.ndim - value.ndim))
        else:
            value = replicate_like(torch.full((), value, dtype=compute_dtype, device=device), sharded)
        # One comparison, not two: a compiled CPU loop repeats this check for each vector.
        return torch.where(value * (1 - value) >= 0, value, torch.nan) if role == "time" else value

    values: dict[int, Any] = {}  # A tensor for each live node, or a tuple of them for a vector field.
    for index, (op, args, name, constant) in enumerate(program.nodes):
        if name in program.component_shapes:
            values[index] = load(operands[name]).flatten(shape_reference.ndim).unbind(-1)
        elif not args:
            values[index] = load(operands[name], program.roles[name]) if name else load(constant)
        elif op == "component":
            values[index] = values[args[0]][int(program.nodes[args[1]].value)]
        elif op == "stack":
            values[index] = torch.stack([values[i].expand(shape_reference.shape) for i in args], -1)
        else:
            values[index] = _TORCH_OPS[op](*(values[i] for i in args))
        for argument in args:
            if program.last_uses[argument] == index:
                values[argument] = None  # A long program would otherwise hold hundreds of tensors.

    outputs = []
    for position, (result, dtype) in enumerate(zip(program.results, dtypes)):
        value = values[result.value]
        is_duplicate = any(result.value == previous.value for previous in program.results[:position])
        if result.component_shape:
            is_reshaped = len(result.component_shape) > 1
            value = value.unflatten(-1, result.component_shape) if is_reshaped else value
            outputs.append(value.to(dtype, copy=is_duplicate or is_reshaped))
            continue
        needs_copy = (
            is_duplicate
            or program.nodes[result.value].op in ("input", "component", "detach")
            or value.shape != shape_reference.shape
        )
        # No result may be a view: a compiled graph pays for one at each call.
        value = value if value.shape == shape_reference.shape else value.expand(shape_reference.shape)
        if result.kind != "store":
            batch_rank = result.kind == "sample_sum"
            axes = tuple(range(batch_rank, shape_reference.ndim))
            # Eager torch.sum is pairwise only along axes that it can merge into one.
            value = value if torch.compiler.is_compiling() else value.contiguous()
            value = value.sum(axes) if axes else value
            if result.divisor:
                divisor = load(operands[result.divisor])
                value = divide_or_zero(value, divisor.reshape(divisor.shape[:batch_rank]))
        outputs.append(value.to(dtype, copy=needs_copy))
    return outputs
