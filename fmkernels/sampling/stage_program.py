"""Fuses a stage with guidance, masks and rounding into one program, which is one pass over memory."""

from typing import NamedTuple

import torch

from fmkernels.formula import (
    Expr,
    Program,
    coefficient,
    field,
    formula,
    less,
    mask,
    minimum,
    program,
    reduce_sum,
    store,
    where,
)
from fmkernels.sampling.guidance.program import FROZEN, MODEL_OUTPUT, GuidanceSpec
from fmkernels.sampling.stage import Rows, is_point
from fmkernels.sampling.stochastic.coefficients import build_log_density

_X, _MODEL_INPUT, _INPAINT_MASK = field("x"), field("model_input"), mask("inpaint_mask")


class StateSpec(NamedTuple):
    """The constants of a state that select its programs."""

    dtype: torch.dtype  # The model receives its input in this dtype.
    frozen: bool = False
    inpainted: bool = False
    keep_point: bool = False  # Whether the next stage converts its output, and so reads `point` in fp32.


class StageProgram(NamedTuple):
    """A program that returns the `written` registers, then the point in the model's dtype, then the norms."""

    program: Program
    read: tuple[str, ...]  # The registers that it reads, other than x.
    written: tuple[str, ...]
    point_name: str  # It is empty if the stage computes no point.
    norm_count: int
    result_names: tuple[str, ...]  # The register of each result, or an empty string if it has none.


def _select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return where(condition, if_true) + where(1 - condition, if_false)


def _zero_masked(value: Expr, spec: StateSpec) -> Expr:
    value = where(1 - FROZEN, value) if spec.frozen else value
    return where(1 - _INPAINT_MASK, value) if spec.inpainted else value


def _build_residual(dtype: torch.dtype) -> Expr:
    """Returns x - model_input where the fp32 x rounds to the 16-bit `model_input`, and 0 after an edit.

    Formulas have no cast. Scaled by the ratio of the two epsilons, the residual vanishes in an fp32 addition
    exactly where it vanishes in a 16-bit one. The threshold covers the subnormal range of fp16.
    """
    narrow, fp32 = torch.finfo(dtype), torch.finfo(torch.float32)
    residual = _X - _MODEL_INPUT
    change = (_MODEL_INPUT + fp32.eps / narrow.eps * residual) - _MODEL_INPUT
    return where(less(abs(change), max(0.51 * narrow.tiny * fp32.eps, fp32.tiny)), residual)


@formula
def build_residual_program(dtype: torch.dtype) -> Program:
    return program(store(_build_residual(dtype), _X), name="state_residual")


def _parse_weight(weight: str) -> Expr | float:
    return coefficient(weight) if weight.isidentifier() else float(weight)


def _evaluate_rows(rows: Rows, guidance: GuidanceSpec | None, x: Expr) -> tuple[dict[str, Expr], list[str]]:
    """Returns the value of each target, and the registers other than x that the rows read."""
    output = MODEL_OUTPUT if guidance is None else guidance.build_output()
    sources = {"x": x, "output": output, "slope": output}
    targets: dict[str, Expr] = {}
    read: list[str] = []
    for target, terms in rows:
        for source, _ in terms:
            if source not in sources:
                sources[source] = field(source)
                read.append(source)
        products = [_parse_weight(weight) * sources[source] for source, weight in terms]
        value = sum(products[1:], products[0])
        if target == "slope" or target.startswith("_"):
            sources[target] = value
        targets[target] = value
    return targets, read


def _build_squared_norm(value: Expr, is_error: bool, spec: StateSpec) -> Expr:
    magnitude = abs(_X)
    if is_error:
        magnitude = -minimum(-magnitude, -abs(field("next")))
        value = value + 0.0 * field("next")  # An infinite state must not pass as a small relative error.
    ratio = value / (coefficient("atol") + coefficient("rtol") * magnitude)
    return _zero_masked(ratio * ratio, spec)


def _apply_masks(point: Expr, x: Expr, spec: StateSpec) -> Expr:
    if spec.inpainted:
        data_term = coefficient("inpaint_data_weight") * field("inpaint_data")
        known = data_term + coefficient("inpaint_start_weight") * field("inpaint_start")
        point = _select(_INPAINT_MASK, known, point)
    return _select(FROZEN, x, point) if spec.frozen else point


@formula
def build_stage_program(
    rows: Rows, guidance: GuidanceSpec | None, spec: StateSpec, merge_edits: bool
) -> StageProgram:
    """With `merge_edits`, the program reads the 16-bit `model_input` too, and continues from its edits."""
    compute_dtype = torch.promote_types(spec.dtype, torch.float32)
    x = _MODEL_INPUT + _build_residual(spec.dtype) if merge_edits else _X
    targets, read = _evaluate_rows(rows, guidance, x)
    registers, model_input, norms, point_name = {}, [], [], ""
    if merge_edits and "x" not in targets:
        registers["x"] = store(x, _X, compute_dtype)
    for target, value in targets.items():
        if target.startswith("#"):
            norms.append(reduce_sum(_build_squared_norm(value, target == "#error", spec)))
        elif is_point(target):
            value = _apply_masks(value, x, spec)
            point_name, model_input = target, [store(value, _X, spec.dtype)]
            if spec.dtype != compute_dtype and (target != "point" or spec.keep_point):
                registers[target] = store(value, _X, compute_dtype)
        elif target != "slope" and not target.startswith("_"):
            registers[target] = store(value, _X, compute_dtype)
    read += ["next"] if "#error" in targets else []
    fused = program(*registers.values(), *model_input, *norms, name="solver_stage", checked=[_X])
    result_names = (*registers, *[""] * (len(model_input) + len(norms)))
    return StageProgram(fused, tuple(read), tuple(registers), point_name, len(norms), result_names)


@formula
def build_log_density_program(rows: Rows, guidance: GuidanceSpec | None, spec: StateSpec) -> Program:
    """Computes the mean log-density of each sample's unmasked elements, for a stage of an SDE."""
    mean = _evaluate_rows(rows, guidance, _X)[0]["_mean"]
    log_density = _zero_masked(build_log_density(_zero_masked(field("x_next") - mean, spec)), spec)
    total = reduce_sum(log_density, per_sample=True, divisor=coefficient("unmasked_count"))
    return program(total, name="sde_log_density")
