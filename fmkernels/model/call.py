"""`ModelCall`: a user's model, bound to its keyword arguments and to the structure of its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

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


def _bind_kwargs(model: Model, kwargs: Kwargs) -> Model:
    return (lambda *arguments: model(*arguments, **kwargs)) if kwargs else model


def _concatenate_kwargs(model_kwargs: Kwargs, uncond_kwargs: Kwargs, uncond_index: int) -> dict[str, object]:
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
        kwargs = validate_kwargs("model_kwargs", model_kwargs)
        overrides = validate_kwargs("uncond_kwargs", uncond_kwargs)
        if guided != (uncond is not None or uncond_kwargs is not None):
            raise ValueError("guidance requires uncond or uncond_kwargs, and each of those requires guidance")
        if guided and uncond is None and not overrides:
            raise ValueError("uncond_kwargs must override at least one argument, or both calls are equal")
        self._uncond: Model | None = None
        self._uncond_index: int | None = None  # It selects the unconditional half of a doubled batch.
        if guided and (uncond is None or callable(uncond)):
            self._uncond = _bind_kwargs(model if uncond is None else uncond, {**kwargs, **overrides})
        elif guided:
            validation.check_option("uncond, unless it is a model,", uncond, ("first", "second"))
            self._uncond_index = int(uncond == "second")
            kwargs = _concatenate_kwargs(kwargs, overrides, self._uncond_index)
        self._model = _bind_kwargs(model, kwargs)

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
        self._output_copies: list[Any] = [None] * len(leaves)

    def plan_times(self, call_times: Sequence[Sequence[float]]) -> None:
        """Declares the times of the coming calls in order, so that their tensors are made in batches."""
        calls = range(1 if self._uncond is None else 2)
        self._time_tensors.plan([t for times in call_times for _ in calls for t in times])

    def __call__(self, x: State, *times: Tensor | float) -> State:
        """Returns the conditional prediction."""
        return self.structure.pack(self.evaluate(self.structure.flatten("x", x), times, False)[0])

    def call_with_extras(self, x: Tensor, *times: Tensor | float) -> tuple[Tensor, object]:
        """Returns the prediction and the model's whole output, which may be a tuple that starts with it."""
        outputs: list[object] = []

        def record_output(*arguments: Tensor) -> object:
            outputs.append(output := self._model(*arguments))
            return output[0] if isinstance(output, (tuple, list)) and output else output

        return self._predict("model_output", record_output, [x], times)[0], outputs[0]

    def evaluate(
        self, inputs: Sequence[Tensor], times: Times, guided: bool
    ) -> tuple[Sequence[Tensor], Sequence[Tensor] | None]:
        """Returns the leaves of the conditional prediction and, if `guided`, of the unconditional one."""
        if self._uncond_index is not None:
            outputs, unconds = self._evaluate_doubled(inputs, times, self._uncond_index)
            return outputs, unconds if guided else None
        outputs = self._predict("model_output", self._model, inputs, times)
        if not guided or self._uncond is None:
            return outputs, None
        outputs = self._copy_outputs(outputs)
        return outputs, self._predict("uncond_output", self._uncond, inputs, times)

    def _predict(self, name: str, model: Model, inputs: Sequence[Tensor], times: Times) -> Sequence[Tensor]:
        """Calls `model`, and returns the leaves of its prediction, which error messages call `name`."""
        structure, detects_writes = self.structure, self._on_write == "raise"
        if detects_writes and structure.is_tensor and self._check_output is None and len(times) == 1:
            # This is a step of `sample` on one tensor, where the lists below would add a sixth to its time.
            x = inputs[0]
            version = get_version(x)
            output = model(x, self._time_tensors.make(times[0]))
            if get_version(x) != version:
                check_versions(structure.get_leaf_names(), inputs, [version], _WRITE_EXPLANATION)
            return (output,) if type(output) is Tensor else structure.flatten_output(name, output)
        versions = [get_version(leaf) for leaf in inputs] if detects_writes else []
        x = structure.pack([leaf.clone() for leaf in inputs] if self._on_write == "copy" else inputs)
        output = model(x, *[self._time_tensors.make(t) for t in times])
        if detects_writes and [get_version(leaf) for leaf in inputs] != versions:
            check_versions(structure.get_leaf_names(), inputs, versions, _WRITE_EXPLANATION)
        outputs = structure.flatten_output(name, output)
        if self._check_output is not None:
            for arguments in zip(structure.get_leaf_names(name), outputs, structure.get_leaf_names(), inputs):
                self._check_output(*arguments)
        return outputs

    def _copy_outputs(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Copies the first prediction of two. The second call may overwrite it, as in CUDA graphs."""
        copies: list[Any] = self._output_copies if self._can_reuse_copies else [None] * len(outputs)
        for index in range(len(outputs)):
            output, copy = outputs[index], copies[index]
            if (
                type(output) is type(copy) is Tensor
                and copy.dtype is output.dtype
                and copy.shape == output.shape
            ):
                copy.copy_(output)
            else:  # The caller's validation rejects an output that is not a tensor.
                copies[index] = output.clone() if isinstance(output, Tensor) else output
        return copies

    def _evaluate_doubled(
        self, inputs: Sequence[Tensor], times: Times, uncond_index: int
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The batch is doubled even where guidance is off, since the model's conditioning is doubled."""
        inputs = [torch.cat([leaf, leaf]) for leaf in inputs]
        times = [torch.cat([t, t]) if isinstance(t, Tensor) and t.ndim else t for t in times]
        outputs = self._predict("model_output", self._model, inputs, times)
        halves = []
        for index, (doubled, output) in enumerate(zip(inputs, outputs)):
            if not isinstance(output, Tensor) or output.shape[:1] != doubled.shape[:1]:
                suffix = self.structure.get_leaf_names("")[index]
                check_leaf(f"model_output{suffix}", output, f"the doubled x{suffix}", doubled)
            halves.append(output.tensor_split(2))
        return [pair[1 - uncond_index] for pair in halves], [pair[uncond_index] for pair in halves]
