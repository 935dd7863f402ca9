"""Paths that the user writes as functions, differentiated in t by forward-mode autodiff."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fmkernels._torch_compat import is_forward_ad_active, is_functorch_active
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.operands import align_left, to_compute_dtype, to_saveable
from fmkernels.paths.base import Coefficient, Path, ScheduledPath
from fmkernels.paths.masking import replace_masked_times, to_mask_tensor
from fmkernels.paths.spec import LoweredPath, PathSpec

_ENDPOINT_OFFSET = 2.0**-24


def evaluate_with_derivative[Value](function: Callable[[Tensor], Value], t: Tensor) -> tuple[Value, Value]:
    """Returns function(t), and its Jacobian-vector product with a tangent of ones."""
    t = to_saveable(t).contiguous()
    if not (torch.compiler.is_compiling() or is_functorch_active()):
        if torch.is_inference_mode_enabled():  # There, torch 2.11 silently returns derivatives of zero.
            with torch.inference_mode(False), torch.no_grad():
                return evaluate_with_derivative(function, t.clone())
        if is_forward_ad_active():  # Dual levels do not nest.
            return torch.autograd.functional.jvp(function, t, torch.ones_like(t), create_graph=True)
    return torch.func.jvp(function, (t,), (torch.ones_like(t),))[:2]


def _to_time_tensor(t: Tensor | float, like: Tensor) -> Tensor:
    """User-defined functions take their times as a tensor in the compute dtype of `like`."""
    validation.check_time_type("t", t)
    validation.check_field("data", like)
    dtype = torch.promote_types(like.dtype, torch.float32)
    if isinstance(t, Tensor):
        return t.to(like.device if t.ndim == 0 else t.device, dtype)
    return torch.ones((), dtype=dtype, device=like.device) * t


def _validate_coefficient(name: str, value: object, t: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(
            f"{name}(t) must return a floating-point tensor; got {validation.describe_type(value)}"
        )
    if value.shape != t.shape:
        raise ValueError(f"{name}(t) must have t's shape {list(t.shape)}; got {list(value.shape)}")
    return value


class AffinePath(ScheduledPath):
    """x_t = alpha(t) data + beta(t) noise, for two user-defined functions.

    Their derivatives come from autodiff, and any parameters that they use get gradients.

    Args:
        alpha: The coefficient of data: an elementwise function or module from a tensor t to t's shape.
        beta: The coefficient of noise, likewise.

    Raises:
        TypeError: If `alpha` or `beta` is not callable.

    >>> path = fm.AffinePath(lambda t: t**2, lambda t: 1 - t)
    >>> fm.sample_path(torch.tensor([1.0]), torch.tensor([4.0]), 0.5, path=path)
    (tensor([1.5000]), tensor([3.]))
    """

    _arguments = ("alpha", "beta")

    def __init__(self, alpha: Callable[[Tensor], Tensor], beta: Callable[[Tensor], Tensor]) -> None:
        validation.check_callable("alpha", alpha)
        validation.check_callable("beta", beta)
        self.alpha, self.beta = alpha, beta

    def prepare_time(self, t: Tensor | float, like: Tensor) -> Tensor | float:
        return _to_time_tensor(t, like)

    def _call_functions(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return _validate_coefficient("alpha", self.alpha(t), t), _validate_coefficient(
            "beta", self.beta(t), t
        )

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        if isinstance(progress, Tensor):
            # Autocast would run a learned schedule in 16 bits.
            with torch.autocast(progress.device.type, enabled=False):
                values, derivatives = evaluate_with_derivative(self._call_functions, progress)
            return *values, *derivatives
        modules = [function for function in (self.alpha, self.beta) if isinstance(function, torch.nn.Module)]
        device = next((parameter.device for module in modules for parameter in module.parameters()), "cpu")
        try:
            coefficients = self._schedule(torch.tensor(progress, dtype=torch.float64, device=device), None)
        except RuntimeError:  # Layers with fp32 weights reject float64 inputs.
            coefficients = self._schedule(torch.tensor(progress, dtype=torch.float32, device=device), None)
        return tuple(coefficient.item() for coefficient in coefficients)


class CurvePath(Path):
    """x_t = gamma(t, noise, data), or gamma(t, noise, data, z). The target is gamma's derivative in t.

    Args:
        gamma: A differentiable function or module that returns data's shape. It receives fp32 or float64
            tensors, and t with trailing dimensions appended so that it broadcasts.

    Raises:
        TypeError: If `gamma` is not callable with three or four positional arguments.

    >>> path = fm.CurvePath(lambda t, noise, data: noise ** (1 - t) * data**t)
    >>> fm.interpolate(torch.tensor([1.0]), torch.tensor([4.0]), 0.5, path=path)
    tensor([2.])
    """

    _arguments = ("gamma",)

    def __init__(self, gamma: Callable[..., Tensor]) -> None:
        validation.check_callable("gamma", gamma)
        self.gamma = gamma
        signature = inspect.signature(gamma.forward if isinstance(gamma, torch.nn.Module) else gamma)
        self.needs_z = not _accepts_arguments(signature, 3)
        if self.needs_z and not _accepts_arguments(signature, 4):
            raise TypeError(f"gamma must take (t, noise, data) or (t, noise, data, z); it takes {signature}")

    def check_prediction(self, prediction: str, t: Tensor | float) -> None:
        super().check_prediction(prediction, t)
        if prediction == "score":
            raise ValueError(
                "prediction='score' needs a path with a known Gaussian term; a CurvePath has none"
            )

    def lower(
        self,
        noise: Tensor | LazyNoise,
        data: Tensor,
        t: Tensor | float,
        z: Tensor | LazyNoise | None,
        mask: Tensor | bool | None,
        needs_x_t: bool,
        needs_velocity: bool,
    ) -> LoweredPath:
        if not (needs_x_t or needs_velocity):
            return self._lower_endpoints(noise, data, t, z)
        time = _to_time_tensor(t, data)
        self.check_z(z, noise)
        named_inputs = {"noise": noise, "data": data} if z is None else {"noise": noise, "data": data, "z": z}
        _check_inputs(named_inputs, time)
        inputs = to_compute_dtype(*map(to_saveable, named_inputs.values()))
        if mask is not None:
            # gamma may mix elements, so a masked value changes only where it would give a NaN gradient.
            is_selected = to_mask_tensor(mask, data)
            inputs = [torch.where(is_selected | x.isfinite(), x, 0) for x in inputs]
            interior_time = time.detach().clamp(_ENDPOINT_OFFSET, 1 - _ENDPOINT_OFFSET)
            time = replace_masked_times(time, mask, data, interior_time)
        time = align_left(to_saveable(time), data).to(inputs[0].dtype)
        operands = {"data": data, "t": t}
        if needs_velocity:
            operands["x_t"], operands["velocity"] = evaluate_with_derivative(
                lambda time: self.compute_x_t(time, *inputs), time
            )
        else:
            operands["x_t"] = self.compute_x_t(time, *inputs)
        return PathSpec("precomputed", is_loss_only=mask is not None), {**operands, "noise": noise}

    def compute_x_t(self, t: Tensor, *inputs: Tensor) -> Tensor:
        """Calls gamma on noise, data and z if it takes z, for a `t` that broadcasts with them."""
        with torch.autocast(t.device.type, enabled=False):
            x_t = self.gamma(1 - t if self.is_reversed else t, *inputs)
        validation.check_field("gamma's result", x_t)
        if x_t.shape != inputs[0].shape:
            raise ValueError(f"gamma must return data's shape {list(inputs[0].shape)}; got {list(x_t.shape)}")
        return x_t


def _check_inputs(named_inputs: Mapping[str, Tensor | LazyNoise], t: Tensor | float) -> None:
    """Checks that each input has the shape and device of "data", and that `t` aligns with it."""
    data = named_inputs["data"]
    for name, value in named_inputs.items():
        validation.check_field(name, value)
        if value.shape != data.shape:
            raise ValueError(f"{name} has shape {list(value.shape)}, but data has {list(data.shape)}")
    if isinstance(t, Tensor):
        validation.check_alignment("t", t.shape, "data", data.shape)
        named_inputs = {**named_inputs, "t": t}
    for name, value in named_inputs.items():
        if value.device != data.device:
            raise ValueError(f"{name} is on device {value.device}, but data is on {data.device}")


def _accepts_arguments(signature: inspect.Signature, argument_count: int) -> bool:
    try:
        signature.bind(*range(argument_count))
    except TypeError:
        return False
    return True
