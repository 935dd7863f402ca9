"""Multistep solvers, which reuse earlier model outputs: Adams-Bashforth, DPM-Solver++ and UniPC.

The last two are exponential integrators. Write x = a m + s e, where m is the endpoint that the solve moves
toward (the data, or the noise when inverting) and lambda = log(a/s). Then d(x/s) = exp(lambda) m d(lambda),
and a step integrates a polynomial in lambda through the latest predictions of m.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fmkernels.ops.scalars import get_math_module
from fmkernels.sampling.stage import Stage

type Scalar = float | Tensor
"""A number, or a scalar CPU tensor that requires a gradient."""


def generate_adams_bashforth_stages(times: Sequence[float]) -> Iterator[Stage]:
    """Second order on any grid: integrates the line through the last two velocities over the step."""
    previous_h = 0.0
    for start, end in itertools.pairwise(times):
        h = end - start
        terms = {"x": 1, "slope": h}
        if previous_h:
            terms.update(slope=h + h * h / (2 * previous_h), k0=-h * h / (2 * previous_h))
        yield Stage.of(start, "x", {"x": terms, "k0": {"slope": 1}})
        previous_h = h


def _is_finite_and_nonzero(x: Scalar) -> bool:
    return bool(-math.inf < x < math.inf and x != 0)


def _compute_log_ratio(a: Scalar, s: Scalar) -> Scalar:
    if a > 0 and s > 0:
        return get_math_module(a).log(a / s)
    return math.inf if a >= s else -math.inf


def _compute_node_weights(nodes: Sequence[Scalar], h: Scalar, linear_in_h: bool) -> list[Scalar]:
    """The weights of m(node) - m(0) in the integral of exp(u - h) m(u/h) over u in [0, h]."""
    moments = [-get_math_module(h).expm1(-h)]
    if len(nodes) == 1:  # Both papers use 1/2 here, which is accurate to the method's order.
        return [(h if linear_in_h else moments[0]) / (2 * nodes[0])]
    for power in range(1, len(nodes) + 1):
        moments.append(1 - power * moments[-1] / h)
    weights = []
    for index, node in enumerate(nodes):
        lagrange = [0.0, 1 / node]  # The coefficients of this node's basis polynomial.
        for other in [*nodes[:index], *nodes[index + 1 :]]:
            shifted = zip([0.0, *lagrange], [*lagrange, 0.0])
            lagrange = [(lower - other * same) / (node - other) for lower, same in shifted]
        weights.append(sum([term * moment for term, moment in zip(lagrange, moments)]))
    return weights


def compute_step_weights(
    scales: Sequence[tuple[Scalar, Scalar]],
    index: int,
    order: int,
    *,
    is_corrector: bool = False,
    linear_in_h: bool = False,
) -> tuple[Scalar, dict[int, Scalar]]:
    """Returns the weight of x, and the weight of the prediction at each grid index, in step `index` of UniPC.

    Args:
        scales: (a, s) at each time of the grid.
        index: The step goes from this time to the next.
        order: The number of predictions up to `index` that the step may use.
        is_corrector: Whether the step also uses the prediction at its end.
        linear_in_h: Selects UniPC's variant B(h) = h.
    """
    (a, s), (a_next, s_next) = scales[index], scales[index + 1]
    start = _compute_log_ratio(a, s)
    h = _compute_log_ratio(a_next, s_next) - start if a != a_next or s != s_next else 0.0
    nodes: dict[int, Scalar] = {}
    for earlier in range(index - order + 1, index) if _is_finite_and_nonzero(h) else ():
        # A prediction made at an endpoint of the path is infinitely far back in lambda, and has no weight.
        if _is_finite_and_nonzero(offset := _compute_log_ratio(*scales[earlier]) - start):
            nodes[earlier] = offset / h
    if is_corrector and h != 0:
        nodes[index + 1] = 1.0
    node_weights = [a_next * weight for weight in _compute_node_weights([*nodes.values()], h, linear_in_h)]
    decay = s_next / s if h != 0 else 1.0
    return decay, {index: a_next - a * decay - sum(node_weights), **dict(zip(nodes, node_weights))}


def _select_order(scales: Sequence[tuple[Scalar, Scalar]], index: int) -> int:
    """Returns 1 for the first step, and for a last step over twice as long in lambda as the previous one.

    A line through two predictions would overshoot in that step, such as the one to a small `sigma_min`.
    """
    if index == 0 or index + 2 < len(scales):
        return min(2, index + 1)
    previous, start, end = [_compute_log_ratio(*scale) for scale in scales[-3:]]
    return 1 if (end - start) ** 2 > 4 * (start - previous) ** 2 else 2


def generate_exponential_stages(
    times: Sequence[float], scales: Sequence[tuple[Scalar, Scalar]], *, is_corrected: bool
) -> Iterator[Stage]:
    """Yields the stages of DPM-Solver++(2M) for the (a, s) of each time, or with `is_corrected` of UniPC.

    UniPC's corrector repeats a step once the model has been called at its end. All of its terms but the new
    prediction's are summed one stage earlier, in the register `base`. That register and `m0`, the latest
    prediction, hold offsets from x, so that an edit of x moves them too.
    """
    start_terms: dict[str, Scalar] = {"x": 1}
    for index, t in enumerate(times[:-1]):
        order, sources = _select_order(scales, index), {index: "slope", index - 1: "_m0"}
        decay, weights = compute_step_weights(scales, index, order)
        rows: dict[str, dict[str, Scalar]] = {"_m0": {"m0": 1, "x": 1}} if index - 1 in weights else {}
        rows["_start"], start_terms = start_terms, {"x": 1}
        rows["_predicted"] = {"_start": decay, **{sources[i]: weight for i, weight in weights.items()}}
        rows["x"] = {"_predicted": 1}
        if index + 2 < len(times):
            corrected = (
                compute_step_weights(scales, index, order, is_corrector=True)[1] if is_corrected else {}
            )
            if (next_weight := corrected.get(index + 1)) is not None:
                changes = {sources[i]: corrected[i] - weight for i, weight in weights.items()}
                rows["base"] = {"_predicted": next_weight, **changes}
                # An edit also moves the next slope, so x carries the remaining weight.
                start_terms = {"base": 1, "slope": next_weight, "x": 1 - next_weight}
            rows["m0"] = {"slope": 1, "_predicted": -1}
        yield Stage.of(t, "x", rows)
