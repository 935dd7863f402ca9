"""Multistep solvers, which reuse earlier model outputs: Adams-Bashforth, DPM-Solver++ and UniPC.

The last two are exponential integrators. Write x = a m + s e, where m is the endpoint that the solve moves
toward (the data, or the noise when inverting) and lambda = log(a/s). Then d(x/s) = exp(lambda) m d(lambda),
and a step integrates a polynomial in lambda through the latest predictions of m.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fmkernels.ops.scalars import get_math_module
from fmkernels.sampling.stage import Stage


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


def _compute_log_ratio(a: Any, s: Any) -> Any:
    if a > 0 and s > 0:
        return get_math_module(a).log(a / s)
    return math.inf if a >= s else -math.inf


def _compute_node_weights(nodes: Sequence[Any], h: Any, linear_in_h: bool) -> list[Any]:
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


def generate_exponential_stages(
    times: Sequence[float],
    scales: Sequence[tuple[Any, Any]],
    *,
    order: int = 2,
    corrected_steps: Collection[int] = (),
    lower_order_final: bool = False,
    linear_in_h: bool = False,
    relative_history: bool = False,
) -> Iterator[Stage]:
    """The stages of UniPC. With no `corrected_steps`, order 2 is DPM-Solver++(2M).

    UniPC's corrector repeats a step once the model has been called at its end. All of its terms but the new
    prediction's are summed one stage earlier, in the register `base`.

    Args:
        times: The grid.
        scales: (a, s) at each time: floats, or scalar CPU tensors that require a gradient.
        order: The number of predictions that a step uses.
        corrected_steps: The indices of the steps that the corrector repeats.
        lower_order_final: Whether to lower the order over the last steps.
        linear_in_h: Selects UniPC's variant B(h) = h.
        relative_history: Stores `base` and the latest prediction as offsets from x, so that an edit of x
            moves them too. Otherwise the corrector discards the edit, as in diffusers. Requires order 2.
    """
    lambdas = [_compute_log_ratio(a, s) for a, s in scales]
    step_count = len(times) - 1
    corrector_terms: dict[str, Any] | None = None
    origin = {"x": 1} if relative_history else {}
    for i in range(step_count):
        (a, s), (a_next, s_next) = scales[i], scales[i + 1]
        h = lambdas[i + 1] - lambdas[i] if a != a_next or s != s_next else 0.0
        decay = s_next / s if h != 0 else 1.0
        step_order = min(order, i + 1, step_count - i if lower_order_final else order)
        step_order = step_order if 0 < abs(h) < math.inf else 1
        # A prediction made at an endpoint of the path is infinitely far back in lambda, and has no weight.
        history = [
            j for j in range(i - step_order + 1, i) if abs(lambdas[j]) < math.inf and lambdas[j] != lambdas[i]
        ]
        nodes = [(lambdas[j] - lambdas[i]) / h for j in history]
        sources = [f"_m{j % (order - 1)}" for j in history]
        rows: dict[str, dict[str, Any]] = {source: {source[1:]: 1, **origin} for source in sources}

        rows["_start"] = {"x": 1} if corrector_terms is None else corrector_terms
        weights = [a_next * weight for weight in _compute_node_weights(nodes, h, linear_in_h)]
        slope_weight = a_next - a * decay - sum(weights)
        rows["_predicted"] = {"_start": decay, "slope": slope_weight, **dict(zip(sources, weights))}
        rows["x"] = {"_predicted": 1}

        corrector_terms = None
        if i + 1 < step_count and i in corrected_steps and h != 0:
            corrected = [a_next * weight for weight in _compute_node_weights([*nodes, 1.0], h, linear_in_h)]
            corrector_terms = {"base": 1, "slope": corrected[-1]}
            if relative_history:  # An edit also moves the next slope, so x carries the remaining weight.
                corrector_terms["x"] = 1 - corrected[-1]
            rows["base"] = {
                "_predicted": corrected[-1] if relative_history else 1,
                "slope": sum(weights) - sum(corrected),
                **{source: new - old for source, new, old in zip(sources, corrected, weights)},
            }
        if order > 1 and i + 1 < step_count:
            rows[f"m{i % (order - 1)}"] = {"slope": 1, **({"_predicted": -1} if relative_history else {})}
        yield Stage.of(times[i], "x", rows)
