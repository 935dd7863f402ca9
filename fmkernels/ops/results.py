"""The dtype, shape and strides of a program's results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.formula import COMPUTE_DTYPE, INPUT_DTYPE, Program, Result
from fmkernels.ops.lazy import LazyNoise

type Operand = Tensor | LazyNoise | float | None
type Operands = Mapping[str, Any]
type Outputs = Sequence[Tensor | None]


def get_compute_dtype(program: Program, operands: Operands) -> torch.dtype:
    dtypes = (operands[name].dtype for name, role in program.roles.items() if role == "field")
    return torch.float64 if torch.float64 in dtypes else torch.float32


def get_result_dtypes(program: Program, operands: Operands, out: Outputs = ()) -> list[torch.dtype]:
    def get_dtype(result: Result, output: Tensor | None) -> torch.dtype:
        if output is not None:
            return output.dtype
        if result.dtype == INPUT_DTYPE:
            return operands[result.like].dtype
        return (
            get_compute_dtype(program, operands)
            if result.dtype == COMPUTE_DTYPE
            else getattr(torch, result.dtype)
        )

    return [*map(get_dtype, program.results, out or [None] * len(program.results))]


def allocate_results(
    program: Program, operands: Operands, shape: torch.Size, device: torch.device | str
) -> list[Tensor]:
    """Returns uninitialized results. A stored result has the memory format of its `like` field."""
    results = []
    for result, dtype in zip(program.results, get_result_dtypes(program, operands)):
        like = operands.get(result.like)
        has_like_shape = program.component_shapes.get(result.like, ()) == result.component_shape
        if result.kind == "store" and has_like_shape and isinstance(like, Tensor) and 0 not in like.stride():
            results.append(torch.empty_like(like, dtype=dtype, device=device))
        else:
            size = {"store": (*shape, *result.component_shape), "sample_sum": shape[:1], "sum": ()}[
                result.kind
            ]
            results.append(torch.empty(size, dtype=dtype, device=device))
    return results
