"""The targets of guided and improved MeanFlow, from the model's own instantaneous velocity u(x_t, t, t)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, mask, program, store, where
from fmkernels.mean_flow.auxiliary_calls import AuxiliaryCalls, RandomState
from fmkernels.mean_flow.batch import Batch
from fmkernels.mean_flow.model_jvp import get_untraced_caller
from fmkernels.model.call import Kwargs
from fmkernels.ops import run, validation
from fmkernels.sampling import Guidance


@formula
def _build_guided_program(has_cond: bool, has_uncond: bool) -> Program:
    """The result is scale v + mixing u_c + (1 - scale - mixing) u_u for a guided sample, and otherwise v."""
    velocity, scale, mixing = field("velocity"), coefficient("scale"), coefficient("mixing")
    change = (scale - 1) * velocity
    if has_cond:
        change = change + mixing * field("cond")
    if has_uncond:
        change = change + (1 - scale - mixing) * field("uncond")
    return program(store(velocity + where(mask("is_guided"), change), velocity), name="guided_velocity")


def _predict_velocity(batch: Batch, indices: Tensor | None) -> tuple[Tensor, bool]:
    """Returns the detached u(x_t, t, t), and whether only the samples at `indices` were evaluated."""
    batch = dataclasses.replace(batch, r=batch.t)
    if indices is None:
        with AuxiliaryCalls(False):
            return batch.select(None).call_model()[0].clone(), False  # The model may reuse its output buffer.
    if not len(indices):
        return torch.zeros_like(batch.x_t), True
    random_state = RandomState(batch.x_t.device)
    with AuxiliaryCalls(True) as calls:
        selected = batch.select(indices).call_model()[0]
    # With dropout, a target that reused the prediction would be correlated with it.
    if calls.needs_whole_batch or random_state.has_advanced():
        return _predict_velocity(batch, None)
    return selected.new_zeros(batch.x_t.shape).index_copy_(0, indices, selected), True


class Target(NamedTuple):
    jvp_direction: Tensor  # It is valid only for the samples whose JVP is computed.
    finish: Callable[[Tensor], Tensor]  # Maps the prediction to the velocity of all samples.


@dataclasses.dataclass(frozen=True)
class TargetOptions:
    """The options of `MeanFlow` that change the velocity in the target or in the JVP."""

    scale: float | None
    interval: tuple[float, float] | None
    mixing: float
    improved: bool

    @classmethod
    def create(cls, guidance: Guidance | float | None, mixing: float, improved: bool) -> Self:
        """Validates `MeanFlow`'s arguments of these names."""
        if validation.validate_number("mixing", mixing, 0) >= 1:
            raise ValueError(f"mixing must be less than 1; got {mixing}")
        if guidance is None:
            if mixing:
                raise ValueError("mixing requires guidance, such as guidance=1.0")
            return cls(None, None, 0.0, improved)
        if not isinstance(guidance, Guidance):
            return cls(validation.validate_number("guidance", guidance), None, mixing, improved)
        if guidance.rescale or guidance.zero_star or guidance.apg:
            raise ValueError(
                "guidance in training has a scale and an interval, but no rescale, zero_star or apg"
            )
        return cls(
            validation.validate_number("guidance.scale", guidance.scale), guidance.interval, mixing, improved
        )

    @property
    def is_guided(self) -> bool:
        return self.scale is not None

    def _apply_guidance(
        self, velocity: Tensor, uncond: Tensor | None, is_guided: Tensor | bool, cond: Tensor | None
    ) -> Tensor:
        if cond is None and uncond is None:
            return velocity
        operands: dict = {"velocity": velocity, "cond": cond, "uncond": uncond, "is_guided": is_guided}
        operands |= {"scale": self.scale, "mixing": self.mixing}
        guided_program = _build_guided_program(cond is not None, uncond is not None)
        return run(guided_program, {name: x for name, x in operands.items() if x is not None})[0]

    def start(
        self,
        batch: Batch,
        velocity: Tensor,
        uncond_kwargs: Kwargs,
        is_dropped: Tensor | None,
        indices: Tensor | None,
    ) -> Target:
        """Makes the model calls that precede the JVP of the samples at `indices`, or of all for None."""
        predict_velocity = functools.partial(get_untraced_caller(), _predict_velocity)
        cond, uncond, is_partial = velocity, None, False
        if self.scale is not None and self.scale + self.mixing != 1:
            uncond = predict_velocity(batch.drop_conditions(uncond_kwargs), None)[0]
        if self.mixing or self.improved:
            cond, is_partial = predict_velocity(batch, indices)

        is_guided = True if is_dropped is None else ~is_dropped
        if self.interval is not None:
            is_guided = (batch.t >= self.interval[0]) & (batch.t <= self.interval[1]) & is_guided
        apply_guidance = functools.partial(self._apply_guidance, velocity, uncond, is_guided)
        guided_velocity = apply_guidance(cond if self.mixing else None)

        def finish(prediction: Tensor) -> Tensor:
            if not (self.mixing and is_partial):
                return guided_velocity
            # The other samples have r = t, so their prediction is u_c.
            is_equal = (batch.r == batch.t).view(-1, *[1] * (prediction.ndim - 1))
            return apply_guidance(prediction.detach().where(is_equal, cond))

        return Target(cond if self.improved else guided_velocity, finish)
