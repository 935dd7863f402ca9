"""A model with its inputs, from which some samples can be selected together with their conditions."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeGuard

import torch
from torch import Tensor

from fmkernels._torch_compat import pytree
from fmkernels.model import Model, ModelCall
from fmkernels.model.call import Kwargs
from fmkernels.model.conditioning import find_per_sample_values
from fmkernels.ops import validation


def _is_per_sample(value: object, batch_size: int) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim > 0 and value.size(0) == batch_size


def _contains_per_sample_tensor(value: object, batch_size: int) -> bool:
    return any(_is_per_sample(leaf, batch_size) for leaf in pytree.tree_leaves(value))


def _iterate_leaves(kwargs: Kwargs, is_leaf: Callable[[object], bool]) -> Iterator[tuple[str, object]]:
    """Yields the name and the value of each argument, or of each entry if it is a dict, list or tuple."""
    for key_path, leaf in pytree.tree_leaves_with_path(dict(kwargs), is_leaf):
        yield f"model_kwargs{pytree.keystr(key_path)}", leaf


def check_sliceable(kwargs: Kwargs, batch_size: int) -> None:
    """Rejects arguments that have an entry for each sample, but cannot be indexed with a tensor."""

    def is_per_sample_list(value: object) -> bool:
        has_batch_length = isinstance(value, list) and len(value) == batch_size > 1
        return has_batch_length and not _contains_per_sample_tensor(value, batch_size)

    for name, leaf in _iterate_leaves(kwargs, is_per_sample_list):
        if isinstance(leaf, Tensor):
            if not _is_per_sample(leaf, batch_size) or (leaf.layout == torch.strided and not leaf.is_nested):
                continue
            description = "a sparse or nested tensor"
        elif isinstance(leaf, list):
            description = f"a list of {batch_size} entries"
        elif batch_size > 1 and any(find_per_sample_values(name, leaf, batch_size)):
            description = f"a {type(leaf).__name__} that holds {batch_size} rows"
        else:
            continue
        raise ValueError(
            f"{name} is {description}, which cannot be sliced with the batch. Pass dense tensors of shape "
            f"[{batch_size}, ...], or list the argument in shared_kwargs if it is the same for all samples."
        )


def _expand_condition(name: str, condition: Tensor, uncond: object) -> Tensor:
    if isinstance(uncond, (int, float)):
        return torch.full_like(condition, uncond)
    if not isinstance(uncond, Tensor):
        raise TypeError(
            f"uncond_kwargs{name} must be a tensor or a number; got {validation.describe_type(uncond)}"
        )
    sizes = zip(reversed(uncond.shape), reversed(condition.shape))
    if uncond.ndim > condition.ndim or any(size not in (1, full_size) for size, full_size in sizes):
        raise ValueError(
            f"uncond_kwargs{name} has shape {list(uncond.shape)}, which does not broadcast to "
            f"model_kwargs{name}'s {list(condition.shape)}"
        )
    return uncond.to(condition).expand_as(condition)


def _drop_conditions(
    kwargs: Kwargs, uncond_kwargs: Kwargs, batch_size: int, is_dropped: Tensor | None, prefix: str = ""
) -> Kwargs:
    """Returns `kwargs` with the values of `uncond_kwargs` where `is_dropped` is true, or everywhere."""
    result = dict(kwargs)
    for key, uncond in uncond_kwargs.items():
        name, condition = f"{prefix}[{key!r}]", kwargs.get(key)
        if isinstance(condition, Mapping) and isinstance(uncond, Mapping):
            result[key] = _drop_conditions(condition, uncond, batch_size, is_dropped, name)
        elif not _is_per_sample(condition, batch_size):
            if is_dropped is not None:
                raise ValueError(
                    f"uncond_kwargs{name} replaces the condition of single samples, so model_kwargs{name} "
                    f"must be a tensor of shape [{batch_size}, ...] that is not in shared_kwargs"
                )
            result[key] = uncond
        elif is_dropped is not None:
            selection = is_dropped.to(condition.device).view(-1, *[1] * (condition.ndim - 1))
            result[key] = _expand_condition(name, condition, uncond).where(selection, condition)
        elif uncond is None or (_is_per_sample(uncond, batch_size) and uncond.ndim == condition.ndim):
            result[key] = uncond  # A whole batch may have another shape, such as a shorter prompt.
        else:
            result[key] = _expand_condition(name, condition, uncond)
    return result


def split_kwargs(kwargs: Kwargs, shared_names: Collection[str]) -> tuple[Kwargs, Kwargs]:
    """Returns the arguments that are sliced with the batch, and those that `shared_names` exempts."""
    if isinstance(shared_names, str) or not isinstance(shared_names, Collection):
        raise TypeError(
            f"shared_kwargs must be a list of names; got {validation.describe_type(shared_names)}"
        )
    for name in shared_names:
        if name not in kwargs:
            raise ValueError(f"shared_kwargs has {name!r}, which is not in model_kwargs")
    shared = {name: kwargs[name] for name in shared_names}
    return {name: value for name, value in kwargs.items() if name not in shared}, shared


@dataclasses.dataclass(frozen=True)
class Batch:
    """The call `model(x_t, r, t, **kwargs, **shared_kwargs)`. r and t are [B]."""

    model: Model
    x_t: Tensor
    r: Tensor
    t: Tensor
    kwargs: Kwargs
    shared_kwargs: Kwargs
    unsliced: "Batch | None" = None  # The batch that these samples were selected from.

    def select(self, indices: Tensor | None) -> "Batch":
        """Returns the samples at `indices`, or all for None. The model may write their conditions."""
        batch_size = len(self.x_t)

        def select_rows(value: Tensor) -> Tensor:
            if not _is_per_sample(value, batch_size) or value.layout != torch.strided or value.is_nested:
                return value
            return value.clone() if indices is None else value.index_select(0, indices.to(value.device))

        x_t, r, t = map(select_rows, (self.x_t, self.r, self.t))
        kwargs = pytree.tree_map_only(Tensor, select_rows, self.kwargs)
        return Batch(self.model, x_t, r, t, kwargs, self.shared_kwargs, None if indices is None else self)

    def drop_conditions(self, uncond_kwargs: Kwargs, is_dropped: Tensor | None = None) -> "Batch":
        """Returns the batch with `uncond_kwargs` in the samples where `is_dropped` is true, or in all."""
        kwargs = _drop_conditions(self.kwargs, uncond_kwargs, len(self.x_t), is_dropped)
        return dataclasses.replace(self, kwargs=kwargs)

    def call_model(self, x_t: Tensor | None = None, t: Tensor | None = None) -> tuple[Tensor, tuple]:
        """Returns the prediction and the other entries of a tuple output. x_t and t replace the batch's."""
        x_t, t = self.x_t if x_t is None else x_t, self.t if t is None else t
        model_call = ModelCall(self.model, x_t, {**self.shared_kwargs, **self.kwargs}, name="x_t")
        try:
            prediction, output = model_call.call_with_extras(x_t, self.r, t)
        except (torch.OutOfMemoryError, NotImplementedError):
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            if self.unsliced is None or len(self.unsliced.x_t) == len(x_t):
                raise
            failure = f"the model failed on {len(x_t)} of {len(self.unsliced.x_t)} samples"
            if not (arguments := self.unsliced._describe_unsliced_tensors()):
                error.add_note(
                    f"In MeanFlow, {failure}. Only the tensors in model_kwargs are sliced with the batch, so "
                    "pass each per-sample tensor there, and not in a closure, an attribute or shared_kwargs."
                )
                raise
            raise ValueError(
                f"{failure}, and these tensors were not sliced, since their first dimension is not the "
                f"batch: {arguments}. The error: {error}"
            ) from error
        return prediction, tuple(output[1:]) if isinstance(output, (tuple, list)) else ()

    def _describe_unsliced_tensors(self) -> str:
        return ", ".join(
            f"{name} of shape {list(leaf.shape)}"
            for name, leaf in _iterate_leaves(self.kwargs, lambda _: False)
            if isinstance(leaf, Tensor) and leaf.ndim and leaf.size(0) not in (1, len(self.x_t))
        )
