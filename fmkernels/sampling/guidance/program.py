"""Guidance as formulas: passes that sum per-sample statistics, then an expression that a stage fuses."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.formula import (
    Expr,
    Program,
    Result,
    coefficient,
    field,
    formula,
    less,
    mask,
    minimum,
    program,
    reduce_sum,
    sqrt,
    store,
    where,
)
from fmkernels.ops import run
from fmkernels.ops.results import Operand
from fmkernels.sampling.grids import specialize_number
from fmkernels.sampling.guidance.options import Guidance
from fmkernels.sampling.masks import count_unmasked

MODEL_OUTPUT, FROZEN = field("model_output"), mask("frozen")
_UNCOND_OUTPUT, _DIFFERENCE = field("uncond_output"), field("difference")


class GuidanceSpec(NamedTuple):
    """The constants of a `Guidance` that select its programs. c, u, v and d are as in its docstring."""

    zero_star: bool
    projected: bool
    clipped: bool
    rescaled: bool
    masked: bool  # Whether frozen elements must be excluded from the statistics.

    def zero_frozen(self, value: Expr) -> Expr:
        return where(1 - FROZEN, value) if self.masked else value

    def build_cond(self) -> Expr:
        return self.zero_frozen(MODEL_OUTPUT)

    def build_uncond(self) -> Expr:
        uncond = self.zero_frozen(_UNCOND_OUTPUT)
        return coefficient("c_dot_u") / (coefficient("u_dot_u") + 1e-8) * uncond if self.zero_star else uncond

    def build_unrescaled_output(self) -> Expr:
        scale, cond = coefficient("guidance"), self.build_cond()
        if not self.projected:
            uncond = self.build_uncond()
            return uncond + scale * (cond - uncond)
        strength = scale - 1
        if self.clipped:
            strength = strength * minimum(coefficient("max_norm") / sqrt(coefficient("d_dot_d")), 1)
        projection = (1 - coefficient("eta")) * (coefficient("d_dot_c") / coefficient("c_dot_c"))
        return (1 - strength * projection) * cond + strength * _DIFFERENCE

    def build_output(self) -> Expr:
        if not self.rescaled:
            return self.build_unrescaled_output()
        count, rescale = coefficient("count"), coefficient("rescale")
        c_sum, v_sum, v_residual = coefficient("c_sum"), coefficient("v_sum"), coefficient("v_residual")
        # Sums of squared deviations. Subtracting the residual's square cancels the rounding of the mean.
        c_deviation = coefficient("c_deviation")
        v_deviation = coefficient("v_deviation") - v_residual * (v_residual / count)
        squared_magnitude = c_deviation + c_sum * (c_sum / count) + v_sum * (v_sum / count)
        # A sample that is constant up to rounding has no standard deviation to match, so its ratio is 1.
        varies = less(coefficient("squared_tolerance") * squared_magnitude, v_deviation)
        ratio = sqrt(where(varies, c_deviation / v_deviation) + (1 - varies))
        return (1 - rescale + rescale * ratio) * self.build_unrescaled_output()


def _build_sums_program(name: str, values: list[Expr], *stored: Result[Expr]) -> Program:
    sums = [reduce_sum(value, per_sample=True) for value in values]
    return program(*stored, *sums, name=name, checked=[field("x"), MODEL_OUTPUT, _UNCOND_OUTPUT])


@formula
def _build_zero_star_program(spec: GuidanceSpec) -> Program:
    c, u = spec.build_cond(), spec.zero_frozen(_UNCOND_OUTPUT)
    return _build_sums_program("guidance_zero_star", [c * u, u * u])


@formula
def _build_projection_program(spec: GuidanceSpec, has_previous_difference: bool) -> Program:
    c = spec.build_cond()
    d = c - spec.build_uncond()
    if has_previous_difference:
        d = d + coefficient("momentum") * _DIFFERENCE
    return _build_sums_program("guidance_projection", [d * d, d * c, c * c], store(d, field("x")))


@formula
def _build_mean_program(spec: GuidanceSpec) -> Program:
    return _build_sums_program("guidance_mean", [spec.build_cond(), spec.build_unrescaled_output()])


@formula
def _build_deviation_program(spec: GuidanceSpec) -> Program:
    """Sums the deviations in a second pass, since E[v^2] - E[v]^2 cancels where the mean is large."""
    count = coefficient("count")
    c = spec.zero_frozen(spec.build_cond() - coefficient("c_sum") / count)
    v = spec.zero_frozen(spec.build_unrescaled_output() - coefficient("v_sum") / count)
    return _build_sums_program("guidance_deviation", [c * c, v * v, v])


class GuidanceState:
    """A `Guidance` during the solve of one tensor `x`."""

    def __init__(self, guidance: Guidance, x: Tensor, frozen: Tensor | None) -> None:
        self.options, apg = guidance, guidance.apg
        is_rescaled = specialize_number(guidance.rescale) != 0
        self.has_statistics = bool(guidance.zero_star) or apg is not None or is_rescaled
        self.spec = GuidanceSpec(
            zero_star=bool(guidance.zero_star),
            projected=apg is not None,
            clipped=apg is not None and apg.max_norm is not None,
            rescaled=is_rescaled,
            masked=self.has_statistics and frozen is not None,
        )
        self._constants: dict[str, Operand] = {"frozen": frozen} if self.spec.masked else {}
        if apg is not None:
            self._constants.update(eta=apg.eta, max_norm=apg.max_norm, momentum=apg.momentum)
        if is_rescaled:
            tolerance = 8 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
            count = count_unmasked(x, [] if frozen is None else [frozen])
            self._constants.update(rescale=guidance.rescale, count=count, squared_tolerance=tolerance**2)
        self._difference: Tensor | None = None

    def compute_operands(
        self, x: Tensor, scale: Tensor | float, output: Tensor, uncond: Tensor
    ) -> dict[str, Operand]:
        """Returns the inputs of `GuidanceSpec.build_output`. `x` gives only the shape and the layout."""
        operands: dict[str, Operand] = {"model_output": output, "uncond_output": uncond, "guidance": scale}
        if not self.has_statistics:
            return operands
        spec, apg = self.spec, self.options.apg
        operands = {"x": x, **operands, **self._constants}
        if spec.zero_star:
            operands["c_dot_u"], operands["u_dot_u"] = run(_build_zero_star_program(spec), operands)
        if apg is not None:
            operands["difference"] = self._difference
            results = run(_build_projection_program(spec, self._difference is not None), operands)
            operands.update(zip(("difference", "d_dot_d", "d_dot_c", "c_dot_c"), results))
            self._difference = results[0] if apg.momentum else None
        if spec.rescaled:
            operands["c_sum"], operands["v_sum"] = run(_build_mean_program(spec), operands)
            results = run(_build_deviation_program(spec), operands)
            operands.update(zip(("c_deviation", "v_deviation", "v_residual"), results))
        del operands["x"]
        return operands
