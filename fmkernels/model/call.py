"""`ModelCall`: a user's model, bound to its keyword arguments and to the structure of its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from fmkernels._torch_compat import get_version
from fmkernels.model.structure import OUTPUT_ATTRIBUTES, State, Structure, check_leaf
from fmkernels.model.times import TimeTensors, get_time_dtype
from fmkernels.model.writes import check_versions, is_traced
from fmkernels.ops import validation

type Model = Callable[..., object]
type Kwargs = Mapping[str, object]
type Times = Sequence[Tensor | float]

type OutputCheck = Callable[[str, Tensor, str, Tensor], None]
"""Validates an output, given the output's name, the output, the input's name and the input."""

_WRITE_EXPLANATION = "by the model, but it is the solver's state; use an out-of-place op, or clone x first"


def validate_kwargs(name: str, kwargs: Kwargs | None) -> dict[str, object]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{name} must be a dict; got {validation.describe_type(kwargs)}")
    return dict(kwargs or {})


def _concatenate_kwargs(model_kwargs: Kwargs, uncond_kwargs: Kwargs, uncond_index: int) -> dict[str, object]:
    doubled = dict(model_kwargs)
    for key, uncond in uncond_kwargs.items():
        cond = model_kwargs.get(key)
        are_tensors = isinstance(cond, Tensor) and isinstance(uncond, Tensor)
        if not (are_tensors and cond.ndim and cond.shape == uncond.shape):
            raise ValueError(
                f"a doubled batch concatenates model_kwargs[{key!r}] and uncond_kwargs[{key!r}], "
                "so they must be tensors of one shape, with a batch dimension"
            )
        doubled[key] = torch.cat([cond, uncond] if uncond_index else [uncond, cond])
    return doubled


class ModelCall:
    """Calls `model(x, *times, **model_kwargs)`, and returns its prediction with the structure of x.

    The model gets its own tensor for each time, so it may write those. A number becomes [B] in fp32 or
    better, and a tensor is copied. A prediction is valid only until the next call, since a model may reuse
    its output buffer. The grad mode and the active transforms must not change after construction.

    Args:
        model: The user's model.
        x: An input, which gives the structure, batch size, device and time dtype of all calls.
        model_kwargs: Keyword arguments for every call.
        guided: Whether the caller passed `guidance`, which requires `uncond` or `uncond_kwargs`.
        uncond, uncond_kwargs: As in `sample`.
        on_write: What happens if the model writes x. `"copy"` passes it a copy. `"raise"` saves that copy
            and raises after the write, so x must not be the user's tensor. `"allow"` is for an x that is not
            read again.
        check_output: Validates each tensor of a prediction. The default requires the shape and device of
            the input. None leaves the validation to the caller.
        output_attributes: The attributes of an output object that may hold the prediction, by priority.
        scalar_time: Whether a number becomes a tensor of shape [] instead of [B].
        name: The name of x in error messages.

    Raises:
        TypeError, ValueError: If an argument is invalid. The message names it as `sample` does.

    >>> from fmkernels.model import ModelCall
    >>> x = torch.zeros(2)
    >>> ModelCall(lambda x, t, gain: (x + gain * t,), x, {"gain": 4.0})(x, 0.25)
    tensor([1., 1.])
    """

    def __init__(
        self,
        model: Model,
        x: State,
        model_kwargs: Kwargs | None = None,
        *,
        guided: bool = False,
        uncond: Model | str | None = None,
        uncond_kwargs: Kwargs | None = None,
        on_write: Literal["copy", "raise", "allow"] = "copy",
        check_output: OutputCheck | None = check_leaf,
        output_attributes: Sequence[str] = OUTPUT_ATTRIBUTES,
        scalar_time: bool = False,
        name: str = "x",
    ) -> None:
        validation.check_callable("model", model)
        self._model, self._kwargs = model, validate_kwargs("model_kwargs", model_kwargs)
        self._uncond: tuple[Model, Kwargs] | None = None
        self._uncond_index: int | None = None  # The unconditional half of a doubled batch.
        if guided != (uncond is not None or uncond_kwargs is not None):
            raise ValueError("guidance requires uncond or uncond_kwargs, and each of those requires guidance")
        if guided:
            self._bind_uncond(uncond, validate_kwargs("uncond_kwargs", uncond_kwargs))

        self.structure = Structure(x, name, output_attributes)
        leaves = self.structure.flatten(name, x)
        copy_count = 1 if self._uncond_index is None else 2
        time_shape = () if scalar_time else (copy_count * leaves[0].shape[0],)
        self._time_tensors = TimeTensors(time_shape, get_time_dtype(leaves), leaves[0].device)
        self._check_output = check_output

        is_eager = not is_traced()
        if on_write == "raise" and not (is_eager and not any(leaf.is_inference() for leaf in leaves)):
            on_write = "copy"  # The input has no version counter that can be read.
        self._on_write = "allow" if copy_count == 2 else on_write  # A doubled batch is a copy.
        self._can_reuse_copies = is_eager and not torch.is_grad_enabled()
        self._output_copies: list[Tensor | None] = [None] * len(leaves)

    def _bind_uncond(self, uncond: Model | str | None, overrides: Kwargs) -> None:
        if uncond is None and not overrides:
            raise ValueError(
                "uncond_kwargs must override at least one argument, or both calls are equal"
            )
        if uncond is None or callable(uncond):
            self._uncond = self._model if uncond is None else uncond, {**self._kwargs, **overrides}
        else:
            validation.check_option("uncond, unless it is a model,", uncond, ("first", "second"))
            self._uncond_index = int(uncond == "second")
            self._kwargs = _concatenate_kwargs(self._kwargs, overrides, self._uncond_index)

    def plan_times(self, call_times: Sequence[Sequence[float]]) -> None:
        """Declares the times of the coming calls in order, so that their tensors are made in batches."""
        calls = range(1 if self._uncond is None else 2)
        self._time_tensors.plan([t for times in call_times for _ in calls for t in times])

    def __call__(self, x: State, *times: Tensor | float) -> State:
        """Returns the conditional prediction."""
        return self.structure.pack(self.evaluate(self.structure.flatten("x", x), times, False)[0])

    def call_guided(self, x: State, *times: Tensor | float) -> tuple[State, State]:
        """Returns the conditional and the unconditional prediction."""
        outputs, unconds = self.evaluate(self.structure.flatten("x", x), times, True)
        assert unconds is not None, "call_guided requires guided=True"
        return self.structure.pack(outputs), self.structure.pack(unconds)

    def call_with_extras(self, x: Tensor, *times: Tensor | float) -> tuple[Tensor, object]:
        """Returns the prediction and the model's whole output, which may be a tuple that starts with it."""
        output = self._call_model(self._model, self._kwargs, [x], times)
        first = output[0] if isinstance(output, (tuple, list)) and output else output
        return self._unwrap("model_output", first, [x])[0], output

    def evaluate(
        self, inputs: Sequence[Tensor], times: Times, guided: bool
    ) -> tuple[Sequence[Tensor], Sequence[Tensor] | None]:
        """Returns the leaves of the conditional prediction and, if `guided`, of the unconditional one."""
        if self._uncond_index is not None:
            outputs, unconds = self._evaluate_doubled(inputs, times, self._uncond_index)
            return outputs, unconds if guided else None
        outputs = self._unwrap(
            "model_output", self._call_model(self._model, self._kwargs, inputs, times), inputs
        )
        if not guided or self._uncond is None:
            return outputs, None
        outputs = [self._copy_output(index, output) for index, output in enumerate(outputs)]
        return outputs, self._unwrap("uncond_output", self._call_model(*self._uncond, inputs, times), inputs)

    def _call_model(self, model: Model, kwargs: Kwargs, inputs: Sequence[Tensor], times: Times) -> object:
        time_tensors = map(self._time_tensors.make, times)
        if self._on_write != "raise":
            inputs = inputs if self._on_write == "allow" else [leaf.clone() for leaf in inputs]
            return model(self.structure.pack(inputs), *time_tensors, **kwargs)
        versions = [get_version(leaf) for leaf in inputs]
        output = model(self.structure.pack(inputs), *time_tensors, **kwargs)
        if [get_version(leaf) for leaf in inputs] != versions:
            check_versions(self.structure.get_leaf_names(), inputs, versions, _WRITE_EXPLANATION)
        return output

    def _unwrap(self, name: str, output: object, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        structure = self.structure
        outputs = structure.flatten_output(name, output)
        if self._check_output is not None:
            for arguments in zip(structure.get_leaf_names(name), outputs, structure.get_leaf_names(), inputs):
                self._check_output(*arguments)
        return outputs

    def _copy_output(self, index: int, output: Tensor) -> Tensor:
        """Copies the first output of two. The second call may overwrite it, as CUDA graphs share memory."""
        if not isinstance(output, Tensor):
            return output  # The caller's validation rejects it.
        copy = self._output_copies[index]
        if copy is not None and copy.dtype is output.dtype and copy.shape == output.shape:
            return copy.copy_(output)
        copy = output.clone()
        self._output_copies[index] = copy if self._can_reuse_copies else None
        return copy

    def _evaluate_doubled(
        self, inputs: Sequence[Tensor], times: Times, uncond_index: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The batch is doubled even where guidance is off, since the model's conditioning is doubled."""
        inputs = [torch.cat([leaf, leaf]) for leaf in inputs]
        times = [torch.cat([t, t]) if isinstance(t, Tensor) and t.ndim else t for t in times]
        outputs = self._unwrap(
            "model_output", self._call_model(self._model, self._kwargs, inputs, times), inputs
        )
        halves = []
        for index, (doubled, output) in enumerate(zip(inputs, outputs)):
            if not isinstance(output, Tensor) or output.shape[:1] != doubled.shape[:1]:
                suffix = self.structure.get_leaf_names("")[index]
                check_leaf(f"model_output{suffix}", output, f"the doubled x{suffix}", doubled)
            halves.append(output.tensor_split(2))
        return [pair[1 - uncond_index] for pair in halves], [pair[uncond_index] for pair in halves]
