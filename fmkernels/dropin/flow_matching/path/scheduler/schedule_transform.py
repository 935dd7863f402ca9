"""Changes the scheduler of a trained velocity model."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.dropin.flow_matching.path.scheduler.scheduler import Scheduler, get_path
from fmkernels.dropin.flow_matching.utils.model_wrapper import ModelWrapper, bind_extras
from fmkernels.dropin.promotion import promote_dtype
from fmkernels.formula import Program, coefficient, field, formula, program, store
from fmkernels.model import ModelCall
from fmkernels.ops import run
from fmkernels.ops.operands import align_left
from fmkernels.paths.base import Schedule, UnitSchedule
from fmkernels.paths.conversion import compute_conversion_weights


@formula
def _build_program(is_unit_schedule: bool, dtype: torch.dtype) -> Program:
    """The program computes the new velocity from the data and noise that the old velocity and point imply."""
    schedule = (UnitSchedule if is_unit_schedule else Schedule)(*map(coefficient, Schedule._fields))
    to_data, to_noise = (
        compute_conversion_weights(schedule, "velocity", endpoint) for endpoint in ("data", "noise")
    )
    output_weight, x_weight = (
        coefficient("new_d_alpha") * data + coefficient("new_d_beta") * noise
        for data, noise in zip(to_data, to_noise)
    )
    return program(
        store(
            output_weight * field("model_output") + x_weight * coefficient("scale") * field("x"),
            field("x"),
            dtype,
        ),
        name="transform_schedule",
    )


class ScheduleTransformedModel(ModelWrapper):
    """A velocity model trained with `original_scheduler`, converted to `new_scheduler`."""

    def __init__(
        self, velocity_model: Callable[..., Tensor], original_scheduler: Scheduler, new_scheduler: Scheduler
    ) -> None:
        super().__init__(velocity_model)
        for name, scheduler in (("original_scheduler", original_scheduler), ("new_scheduler", new_scheduler)):
            if not callable(scheduler) or not hasattr(scheduler, "snr_inverse"):
                raise TypeError(f"{name} must be a Scheduler; got {type(scheduler).__name__}")
        self.original_scheduler, self.new_scheduler = original_scheduler, new_scheduler

    def forward(self, x: Tensor, t: Tensor, **extras: object) -> Tensor:
        new = get_path(self.new_scheduler).compute_schedule(t)
        old_t = self.original_scheduler.snr_inverse((new.alpha / new.beta).abs())
        old = get_path(self.original_scheduler).compute_schedule(old_t)
        # Both pairs of coefficients have the same ratio. Their sums are never 0, though one of a pair may be.
        scale = (old.alpha + old.beta) / (new.alpha + new.beta)
        old_x = (x * (align_left(scale, x) if scale.ndim else scale)).to(x.dtype)
        model = bind_extras(self.model, extras)
        output = ModelCall(model, old_x, on_write="allow", check_output=None, scalar_time=True)(old_x, old_t)
        operands = {"x": x, "scale": scale, "model_output": output}
        operands.update(new_d_alpha=new.d_alpha, new_d_beta=new.d_beta)
        operands.update(zip(Schedule._fields, old))
        return run(_build_program(isinstance(old, UnitSchedule), promote_dtype(x, output, t)), operands)[0]
