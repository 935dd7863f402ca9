"""Runs the model calls that only compute a target, so that they leave no trace in the model's state."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmkernels._torch_compat import get_buffers, global_state_lock, hook_all_modules, intercept_checkpoints
from fmkernels.attention.mode import ATTENTION_REPLACEMENTS, ReplacementMode
from fmkernels.mean_flow.tangent_rules import REPLACEMENTS
from fmkernels.ops.validation import FLOAT_DTYPES

_MAX_COUNTER_SIZE = 2**16  # A larger integer buffer is taken for a quantized weight, and is not copied.


class RandomState:
    """The present state of torch's default generators for the CPU and for `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = self._read_states()

    def _read_states(self) -> list[Tensor]:
        if self._device.type in ("cpu", "meta"):
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def has_advanced(self) -> bool:
        return not all(map(torch.equal, self._states, self._read_states()))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)


@contextlib.contextmanager
def preserve_buffers() -> Iterator[None]:
    """Gives each module that this thread calls copies of its buffers, and restores the originals on exit.

    A hook finds the modules, since the model may be any function. The other attributes of such a module are
    restored too, since they may describe a buffer, as the length of a cache does.
    """
    thread, snapshots = threading.get_ident(), {}

    def copy_buffers(module: nn.Module, _: object) -> None:
        buffers = get_buffers(module)
        if buffers and module not in snapshots and threading.get_ident() == thread:
            if any(map(nn.parameter.is_lazy, buffers.values())):
                return  # The module initializes itself in this call.
            snapshots[module] = dict(buffers), dict(vars(module))
            for name, buffer in buffers.items():
                if buffer is not None and (
                    buffer.dtype in FLOAT_DTYPES or buffer.numel() <= _MAX_COUNTER_SIZE
                ):
                    buffers[name] = buffer.clone()

    try:
        with hook_all_modules(copy_buffers):
            yield
    finally:
        for module, snapshot in snapshots.items():
            for current, original in zip((get_buffers(module), vars(module)), snapshot):
                current.clear()
                current.update(original)


def _call_eagerly(function: Callable, /, *args: object, **kwargs: object) -> object:
    with torch.compiler.set_stance("force_eager"):
        return function(*args, **kwargs)


class EagerCalls(contextlib.ExitStack):
    """A context in which compiled modules run eagerly, also when a checkpoint recomputes them later.

    Compiled code has no forward-mode derivative, and draws other random numbers than eager code.
    """

    has_reentrant_checkpoint = False

    def __enter__(self) -> "EagerCalls":
        self.enter_context(global_state_lock)
        self.enter_context(torch.compiler.set_stance("force_eager"))
        self.enter_context(intercept_checkpoints(self._wrap_checkpointed))
        return self

    def _wrap_checkpointed(self, function: Callable, is_reentrant: bool) -> Callable:
        self.has_reentrant_checkpoint |= is_reentrant
        return functools.partial(_call_eagerly, function)


class AuxiliaryCalls(EagerCalls):
    """A context for eager model calls without gradients or buffer updates, which support forward-mode AD.

    Args:
        is_partial_batch: Whether the calls get only some samples of the batch.

    Attributes:
        needs_whole_batch: Whether such a call reached a batch norm in training mode. Its result is then
            invalid, since the statistics depend on the other samples.
    """

    def __init__(self, is_partial_batch: bool) -> None:
        super().__init__()
        self._is_partial_batch, self.needs_whole_batch = is_partial_batch, False

    def __enter__(self) -> "AuxiliaryCalls":
        super().__enter__()
        self.enter_context(torch.no_grad())
        # Autocast would reuse these casts of the weights, which have no grad_fn, in the call with gradients.
        self.callback(torch.clear_autocast_cache)
        self.enter_context(preserve_buffers())
        replacements = ATTENTION_REPLACEMENTS | REPLACEMENTS | {F.batch_norm: self._run_batch_norm}
        self.enter_context(ReplacementMode(replacements))
        return self

    def _run_batch_norm(self, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        if self._is_partial_batch and kwargs["training"]:
            # The call continues, since an exception would leave a sharded model in an inconsistent state.
            self.needs_whole_batch = True
            return input.clone()
        return REPLACEMENTS[F.batch_norm](input, *args, **kwargs)
