"""`MeanFlow`: one object for the training step and the sampler, with the published variants."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fmkernels.coupling.conditions import Conditions
from fmkernels.coupling.training import apply_coupling, check_coupling
from fmkernels.mean_flow.batch import Batch, check_sliceable, split_kwargs
from fmkernels.mean_flow.guidance import TargetOptions
from fmkernels.mean_flow.loss import LossOptions, MeanFlowResult, sample_masked_path
from fmkernels.mean_flow.model_jvp import is_capturing, predict_in_one_call, predict_in_separate_calls
from fmkernels.mean_flow.sampling import mean_flow_sample
from fmkernels.mean_flow.times import check_euclidean_path, sample_partition, sort_times
from fmkernels.model import Model, to_batch_times
from fmkernels.model.call import Kwargs, validate_kwargs
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling import Guidance
from fmkernels.training.times import TimeSampler

_DEFAULT_DROP_PROBABILITY = 0.1


class MeanFlow(TimeSampler):
    """Trains a model u(x_t, r, t) of the average velocity from time t to time r, and samples with it.

    Args:
        path: The probability path, including the direction of time.
        distribution, mean, std, scale, concentration, shift: The time distribution, as for `FlowMatching`.
            Each sample gets two independent times, of which r is the one closer to the data.
        equal_probability: The probability that r is set to t. Such a sample needs no JVP.
        weighting, power, reduction: As for `mean_flow_loss`.
        guidance: The scale w, or a `Guidance` with a scale and an interval of t. It replaces the velocity v
            by w v + mixing u_c + (1 - w - mixing) u_u, for the model's detached u(x_t, t, t) with and without
            the condition. The trained model then samples with the guidance scale w / (1 - mixing).
        mixing: In [0, 1). The paper's default is `guidance=1.0, mixing=0.5`.
        drop_probability: The probability that a sample gets `uncond_kwargs`, and is not guided. The default
            is 0.1 if `uncond_kwargs` is passed.
        improved: Whether the JVP is taken along u_c instead of v, as in improved MeanFlow.
        coupling: "independent", or "ot" to pair noise and data by optimal transport, as in `FlowMatching`.

    Raises:
        ValueError, TypeError: If an option is invalid.

    >>> flow = fm.MeanFlow(weighting=None)
    >>> model = lambda x, r, t: 0 * x + 4
    >>> flow.compute_loss(model, torch.full((4, 1), 5.0), noise=torch.ones(4, 1))
    tensor(0.)
    >>> flow.sample(model, torch.ones(1, 1))
    tensor([[5.]])
    """

    def __init__(
        self,
        *,
        path: Path = LINEAR,
        distribution: str | Callable[..., Tensor] = "uniform",
        mean: float | None = None,
        std: float | None = None,
        scale: float | None = None,
        concentration: tuple[float, float] | None = None,
        shift: Tensor | float | None = None,
        equal_probability: float = 0.75,
        weighting: str | None = "adaptive",
        power: float | None = None,
        reduction: str = "mean",
        guidance: Guidance | float | None = None,
        mixing: float = 0.0,
        drop_probability: float | None = None,
        improved: bool = False,
        coupling: str = "independent",
    ) -> None:
        super().__init__(
            path, distribution, shift, mean=mean, std=std, scale=scale, concentration=concentration
        )
        check_euclidean_path(path)
        check_coupling(coupling)
        validation.check_between("equal_probability", equal_probability, 0, 1)
        if drop_probability is not None:
            validation.check_between("drop_probability", drop_probability, 0, 1)
        self._guidance, self.coupling = guidance, coupling
        self.equal_probability, self.drop_probability = equal_probability, drop_probability
        self._loss_options = LossOptions(weighting, power, reduction)
        self._target_options = TargetOptions.create(guidance, mixing, improved)

    def compute_loss(
        self,
        model: Model,
        data: Tensor,
        *,
        model_kwargs: Kwargs | None = None,
        uncond_kwargs: Kwargs | None = None,
        shared_kwargs: Collection[str] = (),
        noise: Tensor | LazyNoise | None = None,
        z: Tensor | LazyNoise | None = None,
        groups: Tensor | None = None,
        conditions: Conditions = None,
        weight: Tensor | float | None = None,
        mask: Tensor | bool | None = None,
        denominator: Tensor | float | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
        return_details: bool = False,
    ) -> Tensor | MeanFlowResult:
        """Runs a training step up to `backward`. Only the samples with r != t get a JVP.

        Args:
            model: As for `mean_flow_loss`. It must accept any batch size.
            data: The batch, [B, ...].
            model_kwargs: The model's conditioning. Each tensor whose first dimension is B is sliced with the
                batch, also inside a dict, list or tuple.
            uncond_kwargs: The entries of `model_kwargs` for an unconditional call, such as a null label. Each
                is a number, or a tensor that broadcasts to the entry that it replaces.
            shared_kwargs: The names of entries of `model_kwargs` that are never sliced.
            noise, z: The source samples, and a path's auxiliary noise. The default is lazy noise.
            groups, conditions: For `coupling="ot"`, as in `FlowMatching.compute_loss`.
            weight, mask, denominator, dtype, return_details: As for `mean_flow_loss`.
            generator: The source of the times, the noise and the dropped conditions. The default is torch's.

        Returns:
            The result of `mean_flow_loss`.

        Raises:
            ValueError, TypeError: As for `mean_flow_loss`, or if guidance lacks `uncond_kwargs`, or an entry
                of `model_kwargs` cannot be sliced.
        """
        validation.check_callable("model", model)
        validation.check_batch("data", data)
        validation.check_generator(generator)
        loss_options = dataclasses.replace(
            self._loss_options,
            weight=weight,
            mask=mask,
            denominator=denominator,
            return_details=return_details,
        )
        kwargs, shared = split_kwargs(validate_kwargs("model_kwargs", model_kwargs), shared_kwargs)
        check_sliceable(kwargs, len(data))
        uncond_kwargs = self._validate_uncond_kwargs(uncond_kwargs)

        batch_size, device = len(data), data.device
        partition, is_unequal = sample_partition(batch_size, self.equal_probability, device, generator)
        r, t = sort_times(self._sample_times(data, generator), self._sample_times(data, generator), self.path)
        r = r.where(is_unequal, t)
        noise = lazy_noise(data, generator=generator) if noise is None else noise
        noise = apply_coupling(
            self.coupling, noise, data, model_kwargs=kwargs, groups=groups, conditions=conditions, mask=mask
        )
        if z is None and self.path.needs_z:
            z = lazy_noise(data, generator=generator)
        x_t, velocity = sample_masked_path(noise, data, t, self.path, z, mask, dtype)
        batch = Batch(model, x_t, r, t, kwargs, shared)

        drop_probability = (
            _DEFAULT_DROP_PROBABILITY if self.drop_probability is None else self.drop_probability
        )
        is_dropped = None
        if uncond_kwargs and drop_probability:
            is_dropped = torch.rand(batch_size, device=device, generator=generator) < drop_probability
            batch = batch.drop_conditions(uncond_kwargs, is_dropped)

        is_one_call = is_capturing(device)
        indices = None if is_one_call else partition.selected
        target = self._target_options.start(batch, velocity, uncond_kwargs, is_dropped, indices)
        if is_one_call:
            prediction = predict_in_one_call(batch, target.jvp_direction)
        else:
            prediction = predict_in_separate_calls(batch, target.jvp_direction, partition)
        return loss_options.compute_result(prediction, target.finish(prediction.value), batch, self.path)

    def sample(self, model: Model, x: Tensor | LazyNoise, steps: int | None = None, **options: Any) -> Tensor:
        """Calls `mean_flow_sample` with this object's path. The guidance of training is in the weights.

        Args:
            model: The model that `compute_loss` trained.
            x: The initial noise.
            steps: The number of steps. The default is 1.
            **options: The other options of `mean_flow_sample`, such as `model_kwargs`.

        Returns:
            The samples in fp32.
        """
        return mean_flow_sample(model, x, steps=steps, path=self.path, **options)

    def _get_options(self) -> dict[str, object]:
        loss, target = self._loss_options, self._target_options
        return super()._get_options() | {
            "equal_probability": self.equal_probability,
            "weighting": loss.weighting,
            "power": loss.power,
            "reduction": loss.reduction,
            "guidance": self._guidance,
            "mixing": target.mixing,
            "drop_probability": self.drop_probability,
            "improved": target.improved,
            "coupling": self.coupling,
        }

    def _sample_times(self, data: Tensor, generator: torch.Generator | None) -> Tensor:
        t = self.sample_time(len(data), device=data.device, generator=generator)
        return to_batch_times("t", t, data)

    def _validate_uncond_kwargs(self, uncond_kwargs: Kwargs | None) -> Kwargs:
        overrides = validate_kwargs("uncond_kwargs", uncond_kwargs)
        if not overrides and (self._target_options.is_guided or self.drop_probability):
            option = "guidance" if self._target_options.is_guided else "drop_probability"
            raise ValueError(
                f"{option} requires uncond_kwargs, which replaces the conditions in model_kwargs"
            )
        return overrides
