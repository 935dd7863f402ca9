"""flow_matching's solver for discrete flows, with its own jump probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.discrete.draw import draw_from_probabilities
from fmkernels.discrete.steps import compute_quantiles, draw_uniform
from fmkernels.discrete.validation import check_logits, check_source, check_tokens
from fmkernels.dropin.flow_matching.path.mixture import MixtureDiscreteProbPath
from fmkernels.dropin.flow_matching.solver.grid import ZERO_TO_ONE, OutputInterpolator, compute_step_times
from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.dropin.flow_matching.utils.categorical_sampler import categorical
from fmkernels.dropin.flow_matching.utils.model_wrapper import bind_extras
from fmkernels.model import ModelCall
from fmkernels.ops import validation
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.loop import GridRule, run_loop

type CorrectorStrength = float | Callable[[Tensor], Tensor | float]


def _step_with_corrector(
    x: Tensor, posterior: Tensor, source: Tensor, data_rate: Tensor, source_rate: Tensor
) -> Tensor:
    """Given x_1 from the posterior, a token jumps to x_1 at `data_rate`, and to y at `source_rate` source[y].

    It jumps with probability 1 - exp(-rate), where `rate` sums over all other values. Rates are
    per step. Only the tokens that might jump need an x_1.
    """
    source = source.double()
    cdf, own_probability = source.cumsum(0), source[x.clamp(0, len(source) - 1)]
    other_probability = (cdf[-1] - own_probability).clamp(min=0)
    noise_rate = source_rate * other_probability
    uniform, max_probability = draw_uniform(x, None), -(-data_rate - noise_rate).expm1()
    x_1 = draw_from_probabilities(x, compute_quantiles(uniform, max_probability, None), posterior)
    # x_1 depends on `uniform`, so only the event `uniform < max_probability` is reused.
    rate = noise_rate + data_rate * (x_1 != x)
    is_jump = (uniform < max_probability) & (draw_uniform(x, None) * max_probability < -(-rate).expm1())
    cdf_value = draw_uniform(x, None) * other_probability
    cdf_below_x = torch.nn.functional.pad(cdf, (1, 0))[x.clamp(0, len(source) - 1)]
    cdf_value = torch.where(cdf_value < cdf_below_x, cdf_value, cdf_value + own_probability)
    noise = torch.searchsorted(cdf, cdf_value, right=True).clamp(max=len(source) - 1)
    return torch.where(is_jump, torch.where(draw_uniform(x, None) * rate < noise_rate, noise, x_1), x)


def _select_nearest(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    return end if fraction > 0.5 else start


class MixtureDiscreteEulerSolver(Solver):
    """Simulates the Markov chain of a mixture path.

    Args:
        model: `model(x=x, t=t, **model_extras)` returns [B, ..., V] posterior probabilities, not logits.
        path: The path that the model was trained on.
        vocabulary_size: V.
        source_distribution_p: The source's [V] probabilities, required for a nonzero `div_free`.
    """

    def __init__(
        self,
        model: Callable[..., Tensor],
        path: MixtureDiscreteProbPath,
        vocabulary_size: int,
        source_distribution_p: Tensor | None = None,
    ) -> None:
        super().__init__()
        validation.check_callable("model", model)
        validation.check_count("vocabulary_size", vocabulary_size, 1)
        if source_distribution_p is not None and source_distribution_p.shape != (vocabulary_size,):
            raise ValueError(
                f"source_distribution_p must have shape [{vocabulary_size}]; "
                f"got {list(source_distribution_p.shape)}"
            )
        self.model, self.path, self.vocabulary_size = model, path, vocabulary_size
        self.source_distribution_p = source_distribution_p

    def _take_step(
        self, x: Tensor, posterior: Tensor, t: float, step_size: float, div_free: CorrectorStrength
    ) -> Tensor:
        time = torch.full((1,), t, device=x.device)
        schedule, strength = self.path.scheduler(t=time), div_free(time) if callable(div_free) else div_free
        increment = step_size * schedule.d_alpha_t
        data_rate = increment / (1 - schedule.alpha_t)
        if self.source_distribution_p is None or (not isinstance(strength, Tensor) and strength <= 0):
            quantiles = compute_quantiles(draw_uniform(x, None), -(-data_rate).expm1(), None)
            return draw_from_probabilities(x, quantiles, posterior)
        source = self.source_distribution_p.to(x.device)
        check_source("source_distribution_p", source, x.device, posterior.shape[-1])
        strength = (strength + torch.zeros_like(time)).clamp(min=0)
        # At alpha_t = 0 the rate is infinite, but every token already follows the source.
        source_rate = (strength * increment / schedule.alpha_t).where(schedule.alpha_t > 0, 0)
        return _step_with_corrector(x, posterior, source, (1 + strength) * data_rate, source_rate)

    @torch.no_grad()
    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        div_free: CorrectorStrength = 0.0,
        dtype_categorical: torch.dtype = torch.float32,
        time_grid: Tensor = ZERO_TO_ONE,
        return_intermediates: bool = False,
        verbose: bool = False,
        **model_extras: object,
    ) -> Tensor:
        """Returns the final tokens, or with `return_intermediates` those at the step nearest each grid time.

        The last step draws every token from the posterior. `div_free` is the corrector's strength, or a
        function of t. Draws always use a float64 CDF, which is as precise as any `dtype_categorical`.
        """
        check_tokens("x_init", x_init)
        validation.check_dtype(dtype_categorical)
        if self.source_distribution_p is None and (callable(div_free) or div_free != 0):
            raise ValueError("a nonzero div_free requires source_distribution_p")
        output_times = validate_grid(time_grid, bounded=True)
        if output_times[-1] < output_times[0]:
            raise ValueError(f"time_grid must increase; got {output_times[0]:g} to {output_times[-1]:g}")
        times = compute_step_times(output_times, step_size)

        def take_step(index: int, x: Tensor, posterior: Tensor, *guidance: object) -> Tensor:
            if isinstance(posterior, Tensor) and not posterior.is_floating_point():
                posterior = posterior.float()
            check_logits("model's output", posterior, "x", x)
            if index == len(times) - 2:
                return categorical(posterior)
            return self._take_step(x, posterior, times[index], times[index + 1] - times[index], div_free)

        x = x_init.long()
        rule, interpolator = (
            GridRule(x, times, take_step),
            OutputInterpolator(x, times, output_times, _select_nearest),
        )
        if return_intermediates:
            rule.observers.append(interpolator.add_state)
        # The `logits` of an output object are not probabilities, so no attribute is unwrapped.
        call = ModelCall(bind_extras(self.model, model_extras), x, check_output=None, output_attributes=())
        x = run_loop(call, rule, progress=verbose)
        return torch.stack(interpolator.outputs) if return_intermediates else x
