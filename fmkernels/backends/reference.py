"""Runs a program one PyTorch op at a time: on any device, dtype and tensor type, under any transform."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fmkernels.backends.sharding import is_sharded, replicate_like
from fmkernels.backends.torch_lowering import lower_program
from fmkernels.formula import Program


def divide_or_zero(a: Tensor | float, b: Tensor) -> Tensor:
    is_nonzero = b.bool()
    return torch.where(is_nonzero, a / torch.where(is_nonzero, b, 1.0), 0.0)


_TORCH_OPS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "fnma": lambda a, b, c: torch.addcmul(c, a, b, value=-1),
    "div": divide_or_zero,
    "div_nonzero": torch.div,
    "sqrt": torch.sqrt,
    "hypot": torch.hypot,
    "abs": torch.abs,
    "min": lambda a, b: torch.where(b < a, b, a),
    "max": lambda a, b: torch.where(a < b, b, a),
    "compare": torch.lt,
    "to_float": lambda condition, like: condition.to(like.dtype),
    "select": torch.where,
    "where": lambda condition, a: torch.where(condition.bool(), a, 0),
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


@functools.cache
def _compile_nodes(program: Program) -> Callable[..., list[Tensor]]:
    """Generates straight-line code that returns the value of each result, with one statement for each node.

    A node's variable is deleted after its last use. A long program would otherwise hold hundreds of tensors.
    """
    lines = ["def evaluate(load_input, load_constant, stack):"]
    for index, (op, arguments, _, _) in enumerate(program.nodes):
        if op == "input":
            value = f"load_input(nodes[{index}].name)"
        elif op == "constant":
            value = f"load_constant(nodes[{index}].value)"
        elif op == "component":
            value = f"v{arguments[0]}[{int(program.nodes[arguments[1]].value)}]"
        else:
            function = "stack" if op == "stack" else f"ops[{op!r}]"
            value = f"{function}({', '.join(f'v{i}' for i in arguments)})"
        lines.append(f"v{index} = {value}")
        lines += [f"del v{i}" for i in set(arguments) if program.last_uses[i] == index]
    lines.append(f"return [{', '.join(f'v{result.value}' for result in program.results)}]")
    namespace: dict = {"nodes": program.nodes, "ops": _TORCH_OPS}
    exec("\n    ".join(lines), namespace)
    return namespace["evaluate"]


def evaluate_program(
    program: Program,
    operands: Mapping[str, Tensor | float],
    shape: torch.Size,
    device: torch.device,
    dtypes: list[torch.dtype],
) -> list[Tensor]:
    """`operands` are validated tensors and numbers, and `shape` is that of the fields, without components."""
    tensors = [x for x in operands.values() if isinstance(x, Tensor)]
    compute_dtype = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
    sharded, is_compiling = next(filter(is_sharded, tensors), None), torch.compiler.is_compiling()

    def load_constant(value: float) -> Tensor:
        constant = torch.full((), value, dtype=compute_dtype, device=device)
        return constant if sharded is None else replicate_like(constant, sharded)

    def load(name: str) -> Tensor:
        value = operands[name]
        if not isinstance(value, Tensor):
            return load_constant(value)
        value = replicate_like(value.to(device, compute_dtype), sharded)
        missing_rank = len(shape) - value.ndim
        return value.reshape(value.shape + (1,) * missing_rank) if missing_rank > 0 else value

    def load_input(name: str) -> Tensor | tuple[Tensor, ...]:
        value = load(name)
        if name in program.component_shapes:
            components = value.flatten(len(shape)).unbind(-1)
            # Eager ops are vectorized only on contiguous tensors.
            return components if is_compiling else tuple([x.contiguous() for x in components])
        # One comparison, not two: a compiled CPU loop repeats this check for each vector.
        is_time = program.roles[name] == "time"
        return torch.where(value * (1 - value) >= 0, value, torch.nan) if is_time else value

    def stack(*components: Tensor) -> Tensor:
        return torch.stack([x if x.shape == shape else x.expand(shape) for x in components], -1)

    values = _compile_nodes(lower_program(program, compute_dtype))(load_input, load_constant, stack)
    outputs = []
    for position, (result, value, dtype) in enumerate(zip(program.results, values, dtypes)):
        is_duplicate = any(value is previous for previous in values[:position])
        if result.component_shape:
            is_reshaped = len(result.component_shape) > 1
            value = value.unflatten(-1, result.component_shape) if is_reshaped else value
            outputs.append(value.to(dtype, copy=is_duplicate or is_reshaped))
            continue
        needs_copy = (
            is_duplicate
            or program.nodes[result.value].op in ("input", "component", "detach")
            or value.shape != shape
        )
        # No result may be a view: a compiled graph pays for one at each call.
        value = value if value.shape == shape else value.expand(shape)
        if result.kind != "store":
            batch_rank = result.kind == "sample_sum"
            axes = tuple(range(batch_rank, len(shape)))
            # Eager torch.sum is pairwise only along axes that it can merge into one.
            value = value if is_compiling else value.contiguous()
            value = value.sum(axes) if axes else value
            if result.divisor:
                divisor = load(result.divisor)
                value = divide_or_zero(value, divisor.reshape(divisor.shape[:batch_rank]))
        outputs.append(value.to(dtype, copy=needs_copy))
    return outputs
