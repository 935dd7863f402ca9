"""diffusers' flow schedulers, with each step as one fused pass.

    pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_config(pipe.scheduler.config)

The classes extend diffusers' own, which hold the config and compute the sigmas. The latents belong to the
pipeline, which may edit or replace them between steps; see `fmkernels.sampling.state`.
"""

import functools
import math
from collections.abc import Sequence
from typing import cast

import diffusers
import numpy as np
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteSchedulerOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin, SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from fmkernels._torch_compat import get_version
from fmkernels.model.writes import call_outside_inference_mode
from fmkernels.ops import validation
from fmkernels.paths import LINEAR
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.methods.multistep import Scalar, compute_step_weights
from fmkernels.sampling.runge_kutta import TABLEAUX
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.stage_program import StateSpec
from fmkernels.sampling.state import TensorState

# If a saved pipeline names this module, diffusers looks up the loadable base class here.
__all__ = ["FlowMatchEulerDiscreteScheduler", "SchedulerMixin", "UniPCMultistepScheduler"]

type Timestep = Tensor | float

_EULER_ROWS = TABLEAUX["euler"][0].rows
_PREDICTION_TYPES = {"flow_prediction": "velocity", "epsilon": "noise", "sample": "data"}
_FLOWS = {name: Flow(LINEAR.reversed(), prediction) for name, prediction in _PREDICTION_TYPES.items()}
_CHURN_DEFAULTS = {"s_churn": 0.0, "s_tmin": 0.0, "s_tmax": math.inf, "s_noise": 1.0}
_UNIPC_REQUIRED_CONFIG = {
    "use_flow_sigmas": True,
    "predict_x0": True,
    "thresholding": False,
    "solver_p": None,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
}


def _continue_state(state: TensorState | None, sample: Tensor, dtype: torch.dtype) -> TensorState:
    """Returns `state`, moved to `sample`. If its shape, device or `dtype` differs, returns a new state."""
    if state is not None and state.spec.dtype is dtype:
        if sample is state.model_input:
            return state
        if state.model_input.shape == sample.shape and state.model_input.device == sample.device:
            state.replace_model_input(sample)
            return state
    return TensorState(sample, StateSpec(dtype), is_editable=True)


def _check_step(model_output: Tensor, sample: Tensor, index: int, sigma_count: int) -> None:
    if not (isinstance(model_output, Tensor) and isinstance(sample, Tensor)):
        raise TypeError(
            "model_output and sample must be tensors; "
            f"got {validation.describe_type(model_output)} and {validation.describe_type(sample)}"
        )
    if not (model_output.is_floating_point() and sample.is_floating_point()):
        validation.check_field("model_output", model_output)
        validation.check_field("sample", sample)
    if not 0 <= index < sigma_count - 1:
        raise IndexError(
            f"step {index} is outside the schedule of {sigma_count - 1} steps; call set_timesteps again"
        )


def _add_noise(
    scheduler: SchedulerMixin, sample: Tensor, noise: Tensor | None, timesteps: Timestep
) -> Tensor:
    """Returns sigma noise + (1 - sigma) sample. diffusers first rounds sigma to the sample's dtype."""
    validation.check_field("sample", sample)
    validation.check_field("noise", noise)
    assert noise is not None
    timesteps = torch.as_tensor(timesteps).reshape(-1)
    if scheduler.begin_index is None:
        indices = [scheduler.index_for_timestep(t) for t in timesteps.to(scheduler.timesteps.device)]
        sigma = scheduler.sigmas[indices].to(sample.device)
    else:
        sigma = scheduler.sigmas[
            scheduler.begin_index if scheduler.step_index is None else scheduler.step_index
        ]
        sigma = sigma.item() if sigma.is_cpu else sigma.to(sample.device)
    if sample.shape != noise.shape or len(timesteps) > len(sample):
        batch = sample.new_empty(len(timesteps), *[1] * (sample.ndim - 1))
        sample, noise, _ = torch.broadcast_tensors(sample, noise, batch)
    state = TensorState(sample, StateSpec(torch.promote_types(sample.dtype, noise.dtype)))
    state.apply(
        Stage.of(math.nan, "x", {"point": {"x": 1 - sigma, "output": sigma}}), {"model_output": noise}
    )
    return state.model_input


def _save_as_base_class(scheduler: SchedulerMixin) -> None:
    """Makes a saved pipeline name diffusers' class, since diffusers imports no other library to load one.

    A pipeline reads `__module__` from the instance, and pickle from the class.
    """
    if type(scheduler).__module__ == __name__:
        scheduler.__module__ = getattr(diffusers, type(scheduler).__name__).__module__


class _FlowSchedulerMixin:
    """The corrections that both schedulers share."""

    timesteps: Tensor
    _state: TensorState | None = None
    _step_index: int

    def index_for_timestep(self, timestep: Timestep, schedule_timesteps: Tensor | None = None) -> int:
        """Among equal timesteps, returns the one that `timestep` is a view of, or else the first.

        diffusers takes the second, and so skips a step.
        """
        schedule = self.timesteps if schedule_timesteps is None else schedule_timesteps
        indices = (schedule == timestep).nonzero().flatten().tolist()
        if not indices:
            return super().index_for_timestep(timestep, schedule_timesteps)  # type: ignore[misc]
        if len(indices) > 1 and isinstance(timestep, Tensor):
            indices = [
                index for index in indices if schedule[index].data_ptr() == timestep.data_ptr()
            ] or indices
        return indices[0]

    def stretch_shift_to_terminal(self, t: np.ndarray) -> np.ndarray:
        """One step from pure noise cannot be stretched: diffusers divides 0 by 0."""
        return t if abs(1 - t[-1]) < 1e-6 else super().stretch_shift_to_terminal(t)  # type: ignore[misc]


class FlowMatchEulerDiscreteScheduler(_FlowSchedulerMixin, diffusers.FlowMatchEulerDiscreteScheduler):
    """diffusers' class of this name: x + (sigma_next - sigma) v, with an fp32 state for 16-bit latents.

    >>> from fmkernels.dropin.diffusers import FlowMatchEulerDiscreteScheduler
    >>> scheduler = FlowMatchEulerDiscreteScheduler()
    >>> scheduler.set_timesteps(sigmas=[1.0, 0.75])
    >>> scheduler.step(torch.full((1, 2), -4.0), scheduler.timesteps[0], torch.ones(1, 2)).prev_sample
    tensor([[2., 2.]])
    """

    # The sigmas that `set_timesteps` placed on a GPU, with their version and values at that time.
    _host_sigmas: tuple[Tensor | None, int, Sequence[float]] = None, 0, ()

    # diffusers inspects the signatures of both methods.
    @functools.wraps(diffusers.FlowMatchEulerDiscreteScheduler.__init__)  # type: ignore[misc]
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options)
        _save_as_base_class(self)

    @functools.wraps(diffusers.FlowMatchEulerDiscreteScheduler.set_timesteps)
    def set_timesteps(self, *args: object, **options: object) -> None:
        self._state = None
        # `_get_sigmas` reads the version counter of the sigmas, which an inference tensor lacks.
        call_outside_inference_mode(functools.partial(super().set_timesteps, *args, **options))
        if not (self.sigmas.is_cpu or self.sigmas.is_meta or torch.compiler.is_compiling()):
            self._host_sigmas = self.sigmas, get_version(self.sigmas), self.sigmas.tolist()

    def _get_sigmas(self) -> Tensor | Sequence[float]:
        """Returns the sigmas as numbers, unless they were edited on a GPU, where a read synchronizes."""
        sigmas = self.sigmas
        if torch.compiler.is_compiling():
            return sigmas
        if sigmas.is_cpu:
            return sigmas.tolist()
        original, version, values = self._host_sigmas
        is_unchanged = not sigmas.is_inference() and get_version(sigmas) == version and sigmas is original
        return values if is_unchanged else sigmas

    def scale_model_input(self, sample: Tensor, *args: object, **options: object) -> Tensor:
        """Returns `sample`. `BriaPipeline` calls this on every subclass of diffusers' scheduler."""
        return sample

    def scale_noise(self, sample: Tensor, timestep: Timestep, noise: Tensor | None = None) -> Tensor:
        return _add_noise(self, sample, noise, timestep)

    def _get_token_sigmas(self, timesteps: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's sigma, and the schedule's next sigma below it."""
        if timesteps.ndim != sample.ndim - 1:
            raise ValueError(
                f"per_token_timesteps must have all of sample's dimensions but the last, "
                f"{list(sample.shape[:-1])}; got {list(timesteps.shape)}"
            )
        sigma, schedule = timesteps / self.config.num_train_timesteps, self.sigmas.to(timesteps.device)
        return sigma, torch.where(schedule < sigma[..., None] - 1e-6, schedule, 0).amax(-1)

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = math.inf,
        s_noise: float = 1.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
    ) -> FlowMatchEulerDiscreteSchedulerOutput | tuple[Tensor]:
        if s_churn or s_tmin or s_tmax != math.inf or s_noise != 1:
            arguments = zip(_CHURN_DEFAULTS.items(), (s_churn, s_tmin, s_tmax, s_noise))
            names = ", ".join(name for (name, default), value in arguments if value != default)
            raise ValueError(
                f"{names} would have no effect; for noise, set stochastic_sampling in the config"
            )
        if isinstance(timestep, int) or (isinstance(timestep, Tensor) and not timestep.is_floating_point()):
            raise ValueError("timestep must be one of scheduler.timesteps, not an integer index")
        if self._step_index is None:
            self._init_step_index(timestep)
        index, sigmas = self._step_index, self._get_sigmas()
        _check_step(model_output, sample, index, len(sigmas) if per_token_timesteps is None else index + 2)
        if per_token_timesteps is None:
            sigma, sigma_next = sigmas[index], sigmas[index + 1]
            dt, dtype = sigma_next - sigma, model_output.dtype
        else:
            sigma, sigma_next = self._get_token_sigmas(per_token_timesteps, sample)
            # diffusers reverses the sign here, and its pipelines negate the model's output to match.
            dt, dtype = sigma - sigma_next, torch.promote_types(model_output.dtype, torch.float32)

        state = _continue_state(self._state, sample, dtype)
        if self.config.stochastic_sampling:
            state.registers["noise"] = randn_tensor(sample.shape, generator, sample.device, torch.float32)
            alpha_next = 1 - sigma_next
            stage = Stage.of(
                math.nan, "x", {"x": {"x": alpha_next, "slope": -alpha_next * sigma, "noise": sigma_next}}
            )
        else:
            stage = Stage(math.nan, "x", _EULER_ROWS, {"w0": dt})
        state.apply(stage, {"model_output": model_output})
        self._step_index, self._state = index + 1, state if index + 2 < len(sigmas) else None
        return (
            FlowMatchEulerDiscreteSchedulerOutput(prev_sample=state.model_input)
            if return_dict
            else (state.model_input,)
        )


def _list_register_names(step_count: int, history_length: int) -> tuple[str, ...]:
    """Names the predictions by their age in steps. The names are a ring, so a new one replaces the oldest."""
    return tuple(
        [f"model_outputs_{(step_count - age) % history_length}" for age in range(history_length + 1)]
    )


def _build_unipc_stage(
    sigmas: tuple[float, ...],
    index: int,
    corrector_order: int,
    predictor_order: int,
    register_names: tuple[str, ...],
    solver_type: str,
    prediction_type: str,
) -> Stage:
    """Returns the stage that corrects the last step, unless `corrector_order` is 0, and takes the next."""
    if not 0 <= min(sigmas) <= max(sigmas) <= 1:
        raise ValueError(f"flow sigmas must lie in [0, 1]; got {min(sigmas):g} to {max(sigmas):g}")
    scales = [(1 - sigma, sigma) for sigma in sigmas]

    def build_terms(start_name: str, step_index: int, order: int) -> dict[str, Scalar]:
        decay, weights = compute_step_weights(
            scales, step_index, order, is_corrector=step_index < index, linear_in_h=solver_type == "bh1"
        )
        names = ["slope" if i == index else register_names[index - i] for i in weights]
        return {start_name: decay, **dict(zip(names, weights.values()))}

    rows = {
        "_start": build_terms("last_sample", index - 1, corrector_order) if corrector_order else {"x": 1},
        "last_sample": {"_start": 1},
        register_names[0]: {"slope": 1},
        "x": build_terms("_start", index, predictor_order),
    }
    conversion = _FLOWS[prediction_type].get_conversion_weights(sigmas[index], "data")
    return Stage.of(math.nan, "x", rows).with_conversion(conversion)


# The key holds the values that a pipeline may edit between steps, so an edit selects another stage.
_build_cached_unipc_stage = functools.lru_cache(maxsize=256)(_build_unipc_stage)


def _expose_history(name: str) -> property:
    """Returns a property for the attribute `name`. Using it stops `step` from overwriting earlier results."""

    def get_value(scheduler: "UniPCMultistepScheduler") -> object:
        scheduler._is_history_shared = True
        return getattr(scheduler, name)

    def set_value(scheduler: "UniPCMultistepScheduler", value: object) -> None:
        scheduler._is_history_shared = True
        setattr(scheduler, name, value)

    return property(get_value, set_value)


class UniPCMultistepScheduler(_FlowSchedulerMixin, diffusers.UniPCMultistepScheduler):
    """diffusers' class of this name, for flow sigmas: corrector and predictor in one pass, in fp32.

    >>> from fmkernels.dropin.diffusers import UniPCMultistepScheduler
    >>> scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    >>> scheduler.set_timesteps(1)
    >>> scheduler.step(torch.full((1, 2), -4.0), scheduler.timesteps[0], torch.ones(1, 2)).prev_sample
    tensor([[5.0000, 5.0000]])
    """

    # The history is in diffusers' own attributes, which a pipeline may read, slice or reset between steps.
    model_outputs, last_sample = _expose_history("_model_outputs"), _expose_history("_last_sample")
    _model_outputs: list[Tensor | None]
    _last_sample: Tensor | None
    _is_history_shared: bool
    _step_count = 0
    timestep_list: list[Timestep | None]
    lower_order_nums: int
    this_order: int

    @functools.wraps(diffusers.UniPCMultistepScheduler.__init__)  # type: ignore[misc]
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options)
        for name, required in _UNIPC_REQUIRED_CONFIG.items():
            if bool(self.config[name]) != bool(required):
                raise ValueError(
                    f"{name} must be {required}; use diffusers' own class for {self.config[name]!r}"
                )
        validation.check_option("prediction_type", self.config.prediction_type, _PREDICTION_TYPES)
        validation.check_count("solver_order", self.config.solver_order, 1)
        _save_as_base_class(self)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        sigmas: Sequence[float] | np.ndarray | None = None,
        mu: float | None = None,
    ) -> None:
        """diffusers documents `sigmas` as a list but accepts only an array. This accepts both."""
        self._state = None
        if sigmas is not None and not isinstance(sigmas, np.ndarray):
            sigmas = np.array([float(sigma) for sigma in sigmas])
        super().set_timesteps(num_inference_steps, device, sigmas, mu)
        self._is_history_shared, self._step_count = False, 0

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return _add_noise(self, original_samples, noise, timesteps)

    def _get_stage(self, index: int, order: int, register_names: tuple[str, ...]) -> Stage:
        config = self.config
        is_corrected = index > 0 and index - 1 not in self.disable_corrector and self._last_sample is not None
        build = _build_unipc_stage if torch.compiler.is_compiling() else _build_cached_unipc_stage
        orders = self.this_order if is_corrected else 0, order
        sigmas = tuple(self.sigmas.tolist())
        return build(sigmas, index, *orders, register_names, config["solver_type"], config["prediction_type"])

    def step(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        if self.num_inference_steps is None:
            raise ValueError("call set_timesteps before step")
        if self._step_index is None:
            self._init_step_index(timestep)
        index, sigma_count, max_order = self._step_index, self.sigmas.shape[0], self.config.solver_order
        _check_step(model_output, sample, index, sigma_count)
        remaining_count = sigma_count - 1 - index if self.config.lower_order_final else max_order
        order = min(max_order, self.lower_order_nums + 1, remaining_count)

        names = _list_register_names(self._step_count, len(self._model_outputs))
        stage, state = (
            self._get_stage(index, order, names),
            _continue_state(self._state, sample, sample.dtype),
        )
        history = dict(zip(names[1:], reversed(self._model_outputs)))
        history["last_sample"] = self._last_sample
        state.registers.update(cast("dict[str, Tensor]", history))  # A stage that reads a None raises.
        for name in history if self._is_history_shared else ():
            state.export_register(name)
        state.apply(stage, {"model_output": model_output})

        self._last_sample = state.registers["last_sample"]
        self._model_outputs[:] = *self._model_outputs[1:], state.registers[names[0]]
        self._step_count += 1
        self.timestep_list[:] = *self.timestep_list[1:], timestep
        self.this_order, self.lower_order_nums = order, min(self.lower_order_nums + 1, max_order)
        self._step_index, self._state = index + 1, state if index + 2 < sigma_count else None
        return SchedulerOutput(prev_sample=state.model_input) if return_dict else (state.model_input,)
