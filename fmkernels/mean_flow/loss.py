"""MeanFlow: trains a model u(x_t, r, t) of the average velocity from time t to time r.

By definition x_r = x_t + (r - t) u. Differentiating in t along the flow gives the regression target
v + (r - t) du/dt, in either direction of time. Here r is always at least as close to the data as t.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, less, program, reduce_sum, time
from fmkernels.mean_flow.model_jvp import compute_model_jvp
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.scalars import nan_where
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.model_calls import check_batch, check_output
from fmkernels.training.interpolation import sample_path

_ADAPTIVE_OFFSETS = {"adaptive": 0.01, "adaptive_mean": 0.001}


@formula
def _build_error_program(is_reversed: bool) -> Program:
    """Each sample's sum of squared errors over a divisor. It is NaN if r and t are in the wrong order."""
    r, t = time("r"), time("t")
    interval = r - t + nan_where(less(t, r) if is_reversed else less(r, t))
    residual = field("pred") - (field("velocity") + interval * field("d_pred"))
    errors = reduce_sum(residual * residual, per_sample=True, divisor=coefficient("divisor"))
    return program(errors, name="mean_flow_loss")


def check_model_arguments(model: Any, path: Any, model_kwargs: Any, name: str, x: Any) -> None:
    validation.check_callable("model", model)
    check_path(path)
    if path.manifold is not None:
        raise ValueError(f"path must be in Euclidean space, where velocities can be averaged; got {path}")
    if model_kwargs is not None and not isinstance(model_kwargs, Mapping):
        raise TypeError(f"model_kwargs must be a dict; got {validation.describe_type(model_kwargs)}")
    check_batch(x, name)


def _to_batch_times(name: str, value: Any, data: Tensor) -> Tensor:
    """`value` as a contiguous [B] tensor in the compute dtype."""
    validation.check_time_type(name, value)
    dtype = torch.promote_types(data.dtype, torch.float32)
    if not isinstance(value, Tensor):
        return torch.full(data.shape[:1], value, dtype=dtype, device=data.device)
    if value.shape not in ((), (1,), data.shape[:1]):
        raise ValueError(
            f"{name} must have shape [] or [{len(data)}], one per sample; got {list(value.shape)}"
        )
    if value.ndim and value.device != data.device:
        raise ValueError(f"{name} is on device {value.device}, but data is on {data.device}")
    return value.to(data.device, dtype).expand(data.shape[:1]).contiguous()


def _check_time_order(r: Any, t: Any, path: Path) -> None:
    """Checks only numbers and CPU tensors, since reading any other tensor would synchronize."""
    if not can_read_values(r, t):
        return
    for name, value in (("r", r), ("t", t)):
        if isinstance(value, Tensor):
            validation.check_time_range(name, value)
    is_misordered = r > t if path.is_reversed else r < t
    if is_misordered.any() if isinstance(is_misordered, Tensor) else is_misordered:
        raise ValueError(
            f"r must be at least as close to the data as t, so {path} requires "
            f"{'r <= t' if path.is_reversed else 'r >= t'}. Swap r and t, or pass path.reversed()."
        )


def mean_flow_loss(
    model: Callable[..., Tensor],
    noise: Tensor | LazyNoise,
    data: Tensor,
    r: Tensor | float,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    weighting: str | None = "adaptive",
    power: float | None = None,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
    separate_jvp: bool = False,
) -> Tensor:
    """Computes MeanFlow's loss: the weighted squared error of u(x_t, r, t) against v + (r - t) du/dt.

    The target is detached. du/dt is the model's JVP along (v, 0, 1), under `enable_attention_jvp`.

    Args:
        model: Called as `model(x_t, r, t, **model_kwargs)`, with [B] fp32 times. It returns x_t's shape.
        noise: The source samples, with data's shape: a tensor or lazy noise.
        data: The target samples, [B, ...].
        r: The end of the interval: a float or [B], in [0, 1]. It must be at least as close to the data as
            `t`, so r >= t by default, and r <= t on a reversed path.
        t: The time of x_t: a float or [B], in [0, 1].
        path: The path from noise to data. The MeanFlow paper uses `LinearPath().reversed()`.
        z: The auxiliary noise of a path that has one.
        model_kwargs: Keyword arguments for the model, such as class labels.
        weighting: For a sample's sum S and mean M of squared errors, its loss is "adaptive"
            S / (S + 0.01)^power, "adaptive_mean" M / (M + 0.001)^power, or None M. The denominators
            are detached.
        power: The exponent of the adaptive weight. The default is 1.
        reduction: "mean" over the batch, or "sample".
        dtype: The dtype of x_t, such as that of a bf16 model. The default is data's.
        separate_jvp: Whether to compute the JVP in a call of its own without gradients, with the same random
            state. That costs one more forward pass, takes less memory, and allows activation checkpointing.

    Returns:
        The loss in fp32: [] for "mean", or [B] for "sample". On a GPU it is NaN if a tensor `r` or `t` is out
        of range or out of order.

    Raises:
        ValueError: If a shape or device differs, an option is invalid, the model's output has no tangent, or
            numbers or CPU tensors `r` and `t` are out of range or out of order.
        TypeError: If an argument or the model's output has the wrong type.

    >>> model = lambda x, r, t: x * (r - t)[:, None]
    >>> fm.mean_flow_loss(model, torch.zeros(1, 2), torch.ones(1, 2), 1.0, 0.5, weighting=None)
    tensor(0.5625)
    """
    check_model_arguments(model, path, model_kwargs, "data", data)
    validation.check_option("reduction", reduction, ("mean", "sample"))
    if weighting is not None:
        validation.check_option("weighting", weighting, _ADAPTIVE_OFFSETS)
    elif power is not None:
        raise ValueError("power requires weighting='adaptive' or 'adaptive_mean'; got weighting=None")
    exponent = 1.0 if power is None else validation.validate_number("power", power, 0)
    batch_r, batch_t = _to_batch_times("r", r, data), _to_batch_times("t", t, data)
    _check_time_order(r, t, path)

    def predict(x: Tensor, times: Tensor) -> Tensor:
        output = model(x, batch_r, times, **(model_kwargs or {}))
        check_output(output, x)
        return output

    x_t, velocity = sample_path(noise, data, batch_t, path=path, z=z, dtype=dtype)
    velocity = velocity.detach()
    pred, d_pred = compute_model_jvp(
        predict, (x_t, batch_t), (velocity.to(x_t.dtype), torch.ones_like(batch_t)), separate_jvp
    )

    divisor = 1 if weighting == "adaptive" else data.shape[1:].numel()
    operands = {"pred": pred, "velocity": velocity, "d_pred": d_pred, "divisor": divisor}
    operands.update(r=batch_r.detach(), t=batch_t.detach())
    (losses,) = run(_build_error_program(path.is_reversed), operands)
    if weighting is not None:
        denominators = losses.detach() + _ADAPTIVE_OFFSETS[weighting]
        losses = losses / (denominators if exponent == 1 else denominators**exponent)
    return losses if reduction == "sample" else losses.mean() if len(losses) else losses.sum()
