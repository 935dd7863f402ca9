"""Binds keyword arguments to the conditional and unconditional models."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.ops import validation

type Model = Callable[..., Any]


def _validate_kwargs(name: str, kwargs: Any) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{name} must be a dict; got {validation.describe_type(kwargs)}")
    return dict(kwargs or {})


def _bind_kwargs(model: Model, kwargs: dict[str, Any]) -> Model:
    return (lambda x, t: model(x, t, **kwargs)) if kwargs else model


def _concatenate_kwargs(
    model_kwargs: dict[str, Any], uncond_kwargs: dict[str, Any], uncond_index: int
) -> dict[str, Any]:
    doubled = dict(model_kwargs)
    for key, uncond in uncond_kwargs.items():
        cond = model_kwargs.get(key)
        if not (
            isinstance(cond, Tensor)
            and isinstance(uncond, Tensor)
            and cond.ndim
            and cond.shape == uncond.shape
        ):
            raise ValueError(
                f"a doubled batch concatenates model_kwargs[{key!r}] and uncond_kwargs[{key!r}], "
                "so they must be tensors of one shape, with a batch dimension"
            )
        doubled[key] = torch.cat([cond, uncond] if uncond_index else [uncond, cond])
    return doubled


class BoundModels(NamedTuple):
    """Functions of (x, t). With guidance, either `uncond` or `uncond_index` is set."""

    model: Model
    uncond: Model | None = None
    uncond_index: int | None = None  # The unconditional half of a doubled batch.


def bind_models(
    model: Model, model_kwargs: Any, uncond: Model | str | None, uncond_kwargs: Any, is_guided: bool
) -> BoundModels:
    """Validates `sample`'s arguments of these names, and binds the keyword arguments."""
    validation.check_callable("model", model)
    kwargs, overrides = (
        _validate_kwargs("model_kwargs", model_kwargs),
        _validate_kwargs("uncond_kwargs", uncond_kwargs),
    )
    if is_guided != (uncond is not None or uncond_kwargs is not None):
        raise ValueError("guidance requires uncond or uncond_kwargs, and each of those requires guidance")
    if not is_guided:
        return BoundModels(_bind_kwargs(model, kwargs))
    if uncond is None and not overrides:
        raise ValueError("uncond_kwargs must override at least one argument, or both calls are conditional")
    if uncond is None or callable(uncond):
        bound_uncond = _bind_kwargs(model if uncond is None else uncond, {**kwargs, **overrides})
        return BoundModels(_bind_kwargs(model, kwargs), bound_uncond)
    validation.check_option("uncond, unless it is a model,", uncond, ("first", "second"))
    uncond_index = int(uncond == "second")
    return BoundModels(
        _bind_kwargs(model, _concatenate_kwargs(kwargs, overrides, uncond_index)), None, uncond_index
    )


def check_batch(x: Any, name: str = "x") -> None:
    validation.check_field(name, x)
    if not x.ndim:
        raise ValueError(f"{name} needs a batch axis; got shape []")


def check_output(output: Any, x: Tensor) -> None:
    validation.check_field("model_output", output)
    if output.shape != x.shape:
        raise ValueError(f"model_output has shape {list(output.shape)}, but its input has {list(x.shape)}")
