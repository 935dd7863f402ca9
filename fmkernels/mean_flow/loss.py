"""MeanFlow's loss, which trains a model u(x_t, r, t) of the average velocity from time t to time r.

By definition x_r = x_t + (r - t) u. Differentiating in t along the flow gives the regression target
v + (r - t) du/dt, in either direction of time. Here r is always at least as close to the data as t.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._torch_compat import is_functorch_active
from fmkernels.formula import Program, field, formula, less, program, store, time, where
from fmkernels.mean_flow.batch import Batch
from fmkernels.mean_flow.model_jvp import (
    Prediction,
    is_capturing,
    predict_in_one_call,
    predict_in_separate_calls,
)
from fmkernels.mean_flow.times import check_euclidean_path, validate_time_pair
from fmkernels.model import Model, check_leaf
from fmkernels.model.call import Kwargs, validate_kwargs
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.reduction import build_reduction, check_reduction, compute_denominator
from fmkernels.ops.scalars import nan_where
from fmkernels.paths import LINEAR, Path
from fmkernels.training.interpolation import sample_path
from fmkernels.training.losses import regression_loss
from fmkernels.training.padding import replace_padding
from fmkernels.training.weighting import ADAPTIVE_OFFSET

_ADAPTIVE_OFFSETS = {"adaptive": ADAPTIVE_OFFSET, "adaptive_mean": 0.001}


class MeanFlowResult(NamedTuple):
    """The result of a MeanFlow loss with `return_details=True`.

    Attributes:
        loss: The weighted and reduced loss.
        error: [B], the detached mean squared error of each sample, without any weight.
        extras: The entries after the first of a tuple that the model returned. They have gradients.
        velocity: The detached v of the target, after guidance. It is the target of a second output head.
        r, t: [B], the times of each sample.
    """

    loss: Tensor
    error: Tensor
    extras: tuple
    velocity: Tensor
    r: Tensor
    t: Tensor


@formula
def _build_target_program(is_reversed: bool) -> Program:
    """The target is NaN if r and t are in the wrong order. Where r = t, an infinite tangent is ignored."""
    r, t, velocity = time("r"), time("t"), field("velocity")
    start, end = (r, t) if is_reversed else (t, r)
    tangent = where(less(start, end), field("tangent"))
    target = velocity + (r - t + nan_where(less(end, start))) * tangent
    return program(store(target, velocity), name="mean_flow_target")


@formula
def _build_mean_program(has_tensor_denominator: bool) -> Program:
    losses = field("losses")
    return program(build_reduction(losses, [], losses, "mean", has_tensor_denominator), name="mean_flow_loss")


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """The options of `mean_flow_loss` that turn errors into a loss. Construction validates them."""

    weighting: str | None
    power: float | None
    reduction: str
    weight: Tensor | float | None = None
    mask: Tensor | bool | None = None
    denominator: Tensor | float | None = None
    return_details: bool = False

    def __post_init__(self) -> None:
        validation.check_option("reduction", self.reduction, ("mean", "sample"))
        check_reduction(self.reduction, self.denominator)
        if self.weighting is not None:
            validation.check_option("weighting", self.weighting, _ADAPTIVE_OFFSETS)
        elif self.power is not None:
            raise ValueError("power requires weighting='adaptive' or 'adaptive_mean'; got weighting=None")
        if self.power is not None:
            validation.validate_number("power", self.power, 0)

    def _compute_errors(self, pred: Tensor, target: Tensor) -> Tensor:
        return regression_loss(pred.detach(), target, mask=self.mask, reduction="sample")

    def _compute_adaptive_loss(self, pred: Tensor, target: Tensor, offset: float) -> tuple[Tensor, Tensor]:
        """Returns the loss and the unweighted errors. `weight` would cancel if the denominators had it."""
        losses = regression_loss(pred, target, weight=self.weight, mask=self.mask, reduction="sample")
        errors = losses.detach() if self.weight is None else self._compute_errors(pred, target)
        counts = compute_denominator("data", pred, self.mask, "sample", None)
        assert counts is not None
        scale = counts if self.weighting == "adaptive" else 1
        denominators = errors * scale + offset
        losses = losses * (scale / (denominators if self.power is None else denominators**self.power))
        if self.reduction == "sample":
            return losses, errors
        denominator = compute_denominator("losses", losses, counts > 0, "mean", self.denominator)
        mean_program = _build_mean_program(isinstance(self.denominator, Tensor))
        return run(mean_program, {"losses": losses, "denominator": denominator})[0], errors

    def compute_result(
        self, prediction: Prediction, velocity: Tensor, batch: Batch, path: Path
    ) -> Tensor | MeanFlowResult:
        """Regresses the prediction on velocity + (r - t) du/dt."""
        pred, r, t = prediction.value, batch.r.detach(), batch.t.detach()
        if prediction.extras and not self.return_details:
            raise TypeError(
                f"model_output must be a tensor; got a tuple of length {len(prediction.extras) + 1}. "
                "Pass return_details=True to get the entries after the prediction."
            )
        operands = {"velocity": velocity, "tangent": prediction.tangent, "r": r, "t": t}
        (target,) = run(_build_target_program(path.is_reversed), operands)
        if self.weighting is not None:
            loss, errors = self._compute_adaptive_loss(pred, target, _ADAPTIVE_OFFSETS[self.weighting])
        else:
            loss = regression_loss(
                pred,
                target,
                weight=self.weight,
                mask=self.mask,
                reduction=self.reduction,
                denominator=self.denominator,
            )
            errors = self._compute_errors(pred, target) if self.return_details else loss
        return (
            MeanFlowResult(loss, errors, prediction.extras, velocity, r, t) if self.return_details else loss
        )


def sample_masked_path(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor,
    path: Path,
    z: Tensor | LazyNoise | None,
    mask: Tensor | bool | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """Returns x_t and the detached velocity. Neither has a non-finite value where `mask` is false."""
    data, noise = replace_padding("data", data, mask), replace_padding("noise", noise, mask)
    x_t, velocity = sample_path(noise, data, t, path=path, z=replace_padding("z", z, mask), dtype=dtype)
    return x_t, velocity.detach()


def _validate_velocity(
    name: str, value: Tensor | None, default: Tensor, mask: Tensor | bool | None
) -> Tensor:
    if value is None:
        return default
    check_leaf(name, value, "data", default)
    return replace_padding(name, value.detach(), mask)


def mean_flow_loss(
    model: Model,
    noise: Tensor | LazyNoise,
    data: Tensor,
    r: Tensor | float,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    model_kwargs: Kwargs | None = None,
    velocity: Tensor | None = None,
    jvp_direction: Tensor | None = None,
    weighting: str | None = "adaptive",
    power: float | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | bool | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    separate_jvp: bool | None = None,
    return_details: bool = False,
) -> Tensor | MeanFlowResult:
    """Computes MeanFlow's loss: the weighted squared error of u(x_t, r, t) against v + (r - t) du/dt.

    The target is detached. du/dt is the model's JVP along (v, 0, 1), which is computed for every sample.
    `MeanFlow.compute_loss` is faster, since it skips the samples with r = t.

    Args:
        model: Called as `model(x_t, r, t, **model_kwargs)`, with [B] fp32 times. It returns a tensor of
            x_t's shape, an object with that as its `sample` attribute, or a tuple that starts with it.
        noise: The source samples, with data's shape: a tensor or lazy noise.
        data: The target samples, [B, ...].
        r: The end of the interval: a float or [B], in [0, 1]. It must be at least as close to the data as
            `t`, so r >= t by default, and r <= t on a reversed path.
        t: The time of x_t: a float or [B], in [0, 1].
        path: The path from noise to data. The MeanFlow paper uses `LinearPath().reversed()`.
        z: The auxiliary noise of a path that has one.
        model_kwargs: Keyword arguments for the model, such as class labels.
        velocity: Replaces v in the target and in the JVP, for example by a teacher's prediction at x_t.
        jvp_direction: Replaces v in the JVP only.
        weighting: For a sample's sum S and mean M of squared errors, its loss is "adaptive"
            S / (S + 0.01)^power, "adaptive_mean" M / (M + 0.001)^power, or None M. The denominators
            are detached.
        power: The exponent of the adaptive weight. The default is 1.
        weight: Scales the squared errors, but not the adaptive denominators. It is aligned from the left.
        mask: Boolean, and aligned from the left. It selects the elements that the loss counts.
        reduction: "sample", or "mean". That is over the selected elements if `weighting` is None, and
            otherwise over the samples that have one.
        denominator: The divisor of "mean", in place of that count.
        dtype: The dtype of x_t, such as that of a bf16 model. The default is data's.
        separate_jvp: Whether to compute the JVP in a call of its own, without gradients. That halves the
            memory, and supports compiled, checkpointed and sharded models. The default is True, except
            without gradients, under torch.compile or torch.func, and in a CUDA graph.
        return_details: Whether to return a `MeanFlowResult`.

    Returns:
        The loss in fp32: [] for "mean", or [B] for "sample". On a GPU it is NaN if a tensor `r` or `t` is out
        of range or out of order. With `return_details`, a named tuple of the `loss`, each sample's unweighted
        `error`, the model's other outputs `extras`, the `velocity` v, `r` and `t`.

    Raises:
        ValueError: If a shape or device differs, an option is invalid, the model's output has no tangent, or
            numbers or CPU tensors `r` and `t` are out of range or out of order.
        TypeError: If an argument or the model's output has the wrong type.

    >>> model = lambda x, r, t: x * (r - t)[:, None]
    >>> fm.mean_flow_loss(model, torch.zeros(1, 2), torch.ones(1, 2), 1.0, 0.5, weighting=None)
    tensor(0.5625)
    """
    validation.check_callable("model", model)
    check_euclidean_path(path)
    validation.check_batch("data", data)
    options = LossOptions(weighting, power, reduction, weight, mask, denominator, return_details)
    r, t = validate_time_pair(r, t, data, path)
    x_t, path_velocity = sample_masked_path(noise, data, t, path, z, mask, dtype)
    velocity = _validate_velocity("velocity", velocity, path_velocity, mask)
    direction = _validate_velocity("jvp_direction", jvp_direction, velocity, mask)

    batch = Batch(model, x_t, r, t, validate_kwargs("model_kwargs", model_kwargs), {})
    if separate_jvp is None:
        is_traced = torch.compiler.is_compiling() or is_functorch_active()
        separate_jvp = torch.is_grad_enabled() and not (is_traced or is_capturing(data.device))
    if separate_jvp:
        prediction = predict_in_separate_calls(batch, direction, None)
    else:
        prediction = predict_in_one_call(batch, direction)
    return options.compute_result(prediction, velocity, batch, path)
