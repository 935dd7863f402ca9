"""Runs a program on the points of a manifold, and finds the invalid ones where the host can read them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.formula import formula
from fmkernels.formula.rows import PREFIX_LENGTH, PREFIX_SUFFIX, get_result_name
from fmkernels.manifolds.builder import GeometrySpec, PointProgram, ProgramBuilder
from fmkernels.manifolds.geometry import AXIS_NAMES, ROWS
from fmkernels.ops import run, validation
from fmkernels.ops.operands import align_left
from fmkernels.ops.results import Operands
from fmkernels.ops.tracing import get_readable_values, needs_dispatcher


def _to_rows(spec: GeometrySpec, program: PointProgram, operands: Operands) -> dict[str, Tensor]:
    """Flattens the batch axes. Each field becomes [N, D], and each coefficient [N] or a scalar."""
    first_name = program.field_names[0]
    like = operands[first_name]
    rows = {}
    for name, value in operands.items():
        if name in program.field_names:
            validation.check_field(name, value)
            if value.shape != like.shape:
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, but {first_name} has {list(like.shape)}"
                )
            value = value.double() if spec.dtype is torch.float64 else value
            value = value if value.ndim == 2 else value.reshape(-1, value.shape[-1])
        elif isinstance(value, Tensor) and value.ndim and like.ndim != 2:
            validation.check_alignment(name, value.shape, first_name, like.shape)
            value = align_left(value, like).expand(*like.shape[:-1], 1).reshape(-1)
        rows[name] = value
    return rows


def _make_axes(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Returns the fields of `shape` whose rows are coordinate axes."""
    axes = torch.eye(2, shape[1], dtype=dtype, device=device)
    return dict(zip(AXIS_NAMES, axes.expand(shape[0], -1, -1).unbind(1)))


@functools.lru_cache(maxsize=64)
def _get_cpu_axes(shape: torch.Size, dtype: torch.dtype) -> dict[str, Tensor]:
    with torch.inference_mode(False):  # A later call may save them for its backward pass.
        return _make_axes(shape, dtype, torch.device("cpu"))


def _make_row_input(name: str, values: dict[str, Tensor], rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds the operand `name`, which is a coordinate axis or the prefix of a field, to `values`."""
    source_name = name.removesuffix(PREFIX_SUFFIX)
    if source_name in AXIS_NAMES and source_name not in values:
        if rows.is_cpu and not needs_dispatcher(rows):
            values.update(_get_cpu_axes(rows.shape, dtype))
        else:
            values.update(_make_axes(rows.shape, dtype, rows.device))
    if name != source_name:
        values[name] = values[source_name][:, :PREFIX_LENGTH]
    return values[name]


def _run_row_passes(spec: GeometrySpec, program: PointProgram, operands: Operands) -> list[Tensor]:
    values, shape = _to_rows(spec, program, operands), operands[program.field_names[0]].shape
    rows = values[program.field_names[0]]
    for row_pass in program.passes:
        inputs = {
            name: values[name] if name in values else _make_row_input(name, values, rows, spec.dtype)
            for name in row_pass.input_names
        }
        results = run(row_pass.program, inputs)
        values.update(zip(row_pass.result_names, results))
    outputs = []
    for index in range(program.result_count + (spec.counts_invalid and bool(program.checked_names))):
        result = values[get_result_name(index)]
        is_reshaped = result.ndim and len(shape) != 2
        outputs.append(result.reshape(shape if result.ndim == 2 else shape[:-1]) if is_reshaped else result)
    return outputs


def run_passes(spec: GeometrySpec, program: PointProgram, operands: Operands) -> Sequence[Tensor]:
    """Returns the results, followed by the count of invalid points if the program has one."""
    if spec.size == ROWS:
        return _run_row_passes(spec, program, operands)
    return run(program.passes[0].program, operands)


def _read_count(count: Tensor) -> int:
    values = get_readable_values(count)
    return 0 if values is None else int((values.sum() if values.ndim else values).item())


@formula
def _build_count_program(spec: GeometrySpec, name: str, is_masked: bool) -> PointProgram:
    builder = ProgramBuilder(spec, is_masked=is_masked)
    builder.load_point(name)
    return builder.build("count_invalid_points")


def find_invalid_points(
    spec: GeometrySpec, program: PointProgram, operands: Operands, results: Sequence[Tensor]
) -> tuple[str, int] | None:
    """Returns the name of an operand that has invalid points and their count, if the host can tell."""
    if spec.counts_invalid:
        if not _read_count(results[-1]):
            return None
    elif get_readable_values(operands[program.checked_names[0]]) is None:
        return None
    spec = spec._replace(counts_invalid=True)
    with backends.use_backend("reference"):
        for name in program.checked_names:
            count_program = _build_count_program(spec, name, program.is_masked)
            other_fields = set(program.field_names) - {name}
            inputs = {key: value for key, value in operands.items() if key not in other_fields}
            if count := _read_count(run_passes(spec, count_program, inputs)[0]):
                return name, count
    return None
