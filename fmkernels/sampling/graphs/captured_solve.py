"""One captured solve: its graph, and the buffers through which it reads inputs and seeds."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels._torch_compat import get_version
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.sampling.graphs.runtime import GraphRuntime
from fmkernels.sampling.graphs.signature import Signature


def _clone_result(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: _clone_result(value) for key, value in result.items()}
    if isinstance(result, (tuple, list)):
        items = [_clone_result(value) for value in result]
        return type(result)(items) if type(result) in (tuple, list) else type(result)(*items)
    return result.clone()


def _materialize(value: Tensor | LazyNoise) -> Tensor:
    return value.tensor() if isinstance(value, LazyNoise) else value


class CapturedSolve:
    """Call `warm_up`, then `capture`, then `replay` any number of times, all without autograd.

    Args:
        solve: Called with `arguments` as keywords, and with one keyword for its source of randomness.
        arguments: The arguments of the first call.
        signature: The signature of `arguments`, with its inputs collected.
        uses_lazy_noise: Whether `solve` takes `noise_sampler=`. Otherwise it draws from `generator=`.
    """

    def __init__(
        self,
        solve: Callable[..., Any],
        arguments: dict[str, Any],
        signature: Signature,
        uses_lazy_noise: bool,
    ) -> None:
        self._device, self._uses_lazy_noise = signature.device, uses_lazy_noise
        self._first_call: Any = solve, arguments, signature
        self._buffers: list[Tensor] = []
        self._written_indices: list[int] = []
        self._seed_count = 0
        self._generator: torch.Generator | None = None

    def _bind_new_buffers(self) -> Callable[..., Any]:
        """Returns `solve`, bound to a copy of the arguments that holds new buffers for their tensors.

        The warm-up and the capture each get a copy, since a model may cache results in or by its arguments.
        """
        solve, arguments, signature = self._first_call
        with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
            self._buffers = [_materialize(value).detach().clone() for value in signature.inputs]
        replacements = {id(value): value for value in signature.shared}
        replacements |= {id(value): buffer for value, buffer in zip(signature.inputs, self._buffers)}
        return functools.partial(solve, **copy.deepcopy(arguments, replacements))

    def _copy_written_inputs(self, inputs: list[Any]) -> None:
        """A model's in-place write to an argument, such as a preallocated cache, must reach the caller."""
        for index in self._written_indices:
            inputs[index].copy_(self._buffers[index])

    def warm_up(self, inputs: list[Any], generator: torch.Generator | None) -> Any:
        """Solves eagerly and returns the result. This compiles the kernels, which a capture cannot do."""

        def draw_noise(like: Tensor) -> LazyNoise:
            self._seed_count += 1
            return lazy_noise(like, generator=generator)

        solve = self._bind_new_buffers()
        versions = list(map(get_version, self._buffers))
        result = solve(noise_sampler=draw_noise) if self._uses_lazy_noise else solve(generator=generator)
        self._written_indices = [
            i for i, buffer in enumerate(self._buffers) if get_version(buffer) != versions[i]
        ]
        self._copy_written_inputs(inputs)
        return _clone_result(result)

    def capture(self, runtime: GraphRuntime, has_generator: bool) -> None:
        solve, self._first_call = self._bind_new_buffers(), None
        with torch.inference_mode(False):
            # The second column keeps each seed 16-byte aligned, as the seeds of the warm-up were.
            self._seeds = torch.zeros(self._seed_count, 2, dtype=torch.int64, device=self._device)[:, 0]
        seeds = iter(self._seeds)
        if self._uses_lazy_noise:
            random: dict[str, Any] = {"noise_sampler": lambda like: LazyNoise(next(seeds), like.shape)}
        else:
            self._generator = torch.Generator(self._device) if has_generator else None
            random = {"generator": self._generator}
        self._graph, self._result = runtime.capture(lambda: solve(**random), self._generator)

    def replay(self, inputs: list[Any], generator: torch.Generator | None) -> Any:
        """Consumes `generator`, or the default generator, exactly as an eager solve does."""
        for buffer, value in zip(self._buffers, inputs):
            buffer.copy_(_materialize(value))
        if self._seed_count:
            seeds = [lazy_noise(self._seeds, generator=generator).seed for _ in range(self._seed_count)]
            self._seeds.copy_(torch.stack(seeds), non_blocking=True)
        if self._generator is not None and generator is not None:
            self._generator.set_state(generator.get_state())
            self._graph.replay()
            generator.set_state(self._generator.get_state())
        else:
            self._graph.replay()
        self._copy_written_inputs(inputs)
        return _clone_result(self._result)
