"""Computes a model's prediction with gradients, and the detached JVP of the same function along the flow."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fmkernels._torch_compat import is_functorch_active
from fmkernels.attention.mode import ATTENTION_REPLACEMENTS, ReplacementMode, enable_attention_jvp
from fmkernels.mean_flow.auxiliary_calls import AuxiliaryCalls, EagerCalls, RandomState, preserve_buffers
from fmkernels.mean_flow.batch import Batch
from fmkernels.mean_flow.tangent_rules import REPLACEMENTS
from fmkernels.model.writes import call_outside_inference_mode


class Prediction(NamedTuple):
    value: Tensor  # u(x_t, r, t).
    tangent: Tensor  # du/dt, which is detached. It is 0 for a sample whose JVP was skipped.
    extras: tuple  # The other entries of a tuple that the model returned.


class Partition(NamedTuple):
    """The indices of the samples whose JVP is computed, and of the others, which all have r = t."""

    selected: Tensor
    remaining: Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. The state of a generator then cannot be read or restored."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def get_untraced_caller() -> Callable:
    """Returns a function that calls its first argument outside torch.compile and inference mode.

    It is created on first use, because `torch.compiler.disable` imports the compiler.
    """
    return torch.compiler.disable(call_outside_inference_mode)


def _compute_jvp(batch: Batch, direction: Tensor) -> Prediction:
    """Differentiates one model call along (direction, 0, 1)."""
    primals, tangents = (batch.x_t, batch.t), (direction.to(batch.x_t.dtype), torch.ones_like(batch.t))
    if is_functorch_active():
        value, tangent, *auxiliary = torch.func.jvp(batch.call_model, primals, tangents, has_aux=True)
        (extras,) = auxiliary
    else:
        # Unlike torch.func.jvp, dual tensors allow distributed wrappers and in-place buffer updates.
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.clone(), d_x.clone()) for x, d_x in zip(primals, tangents)]
            output, extras = batch.call_model(*duals)
            value, tangent = forward_ad.unpack_dual(output)
    if tangent is None:
        raise ValueError("the model's output has no tangent: it must be a differentiable function of x or t")
    return Prediction(value, tangent.detach(), extras)


def _predict_in_one_eager_call(batch: Batch, direction: Tensor) -> Prediction:
    with EagerCalls(), ReplacementMode(ATTENTION_REPLACEMENTS | REPLACEMENTS):
        return _compute_jvp(batch, direction)


def predict_in_one_call(batch: Batch, direction: Tensor) -> Prediction:
    """Gets the prediction and the JVP of all samples from one call. It can be traced or captured."""
    if torch.compiler.is_compiling():
        with enable_attention_jvp():
            return _compute_jvp(batch, direction)
    return get_untraced_caller()(_predict_in_one_eager_call, batch, direction)


def _predict_eagerly(batch: Batch, random_state: RandomState, updates_buffers: bool) -> tuple[Tensor, tuple]:
    """Repeats the random draws that the model made from `random_state`."""
    random_state.restore()
    with EagerCalls(), contextlib.nullcontext() if updates_buffers else preserve_buffers():
        return batch.call_model()


class _Tangent(NamedTuple):
    value: Tensor
    random_state: RandomState | None  # The state before the JVP, if the model drew random numbers.
    partition: Partition | None  # None if the JVP of all samples was computed.


def _compute_tangent(batch: Batch, direction: Tensor, partition: Partition | None) -> _Tangent:
    indices = None if partition is None else partition.selected
    random_state = RandomState(batch.x_t.device)
    with AuxiliaryCalls(indices is not None) as calls:
        result = _compute_jvp(batch.select(indices), direction if indices is None else direction[indices])
    is_stochastic = random_state.has_advanced()
    # A stochastic model gets two calls with gradients. Their extra outputs could not be merged, and DDP
    # would reject the second backward pass of a reentrant checkpoint.
    cannot_split = is_stochastic and (result.extras or calls.has_reentrant_checkpoint)
    if indices is not None and (calls.needs_whole_batch or cannot_split):
        return _compute_tangent(batch, direction, None)
    if indices is None:
        tangent = result.tangent.clone()  # The model may reuse its output buffer.
    else:
        tangent = result.tangent.new_zeros(batch.x_t.shape).index_copy_(0, indices, result.tangent)
    return _Tangent(tangent, random_state if is_stochastic else None, partition)


def predict_in_separate_calls(batch: Batch, direction: Tensor, partition: Partition | None) -> Prediction:
    """Computes the JVP of the selected samples without gradients, and then calls the model as usual.

    If the model drew random numbers, the selected samples get an eager call of their own, which repeats
    the draws. With `partition` None, all samples are selected.
    """
    call_untraced = get_untraced_caller()
    if partition is not None and not len(partition.selected):
        value, extras = batch.call_model()
        return Prediction(value, torch.zeros_like(value), extras)
    if partition is not None and not len(partition.remaining):
        partition = None
    tangent, random_state, partition = call_untraced(_compute_tangent, batch, direction, partition)
    if random_state is None:
        value, extras = batch.call_model()
    elif partition is None:
        value, extras = call_untraced(_predict_eagerly, batch, random_state, True)
    else:
        selected, extras = call_untraced(
            _predict_eagerly, batch.select(partition.selected), random_state, False
        )
        value = selected.new_empty(batch.x_t.shape).index_copy_(0, partition.selected, selected)
        # A draw for the whole batch, such as which layers to skip, must be the same in both calls.
        call_untraced(random_state.restore)
        remaining = batch.select(partition.remaining).call_model()[0]
        value.index_copy_(0, partition.remaining, remaining)
    return Prediction(value, tangent, extras)
