"""`GraphSampler`: a whole fixed-step solve, replayed from one CUDA graph for each input signature."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.model.structure import Structure
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.sampling.graphs import captured_solve, runtime
from fmkernels.sampling.graphs.arguments import Arguments
from fmkernels.sampling.graphs.captured_solve import CapturedSolve
from fmkernels.sampling.graphs.executed_code import ExecutedCode
from fmkernels.sampling.graphs.inspection import SolveState, inspect_solve
from fmkernels.sampling.graphs.snapshot import Scope, find_difference
from fmkernels.sampling.solve import sample

# A process can run one capture at a time, and a capture locks the default generator against replays too.
_lock = threading.RLock()

_UNUSED_GRAPH_WARNING_COUNT = 4
_UNSUPPORTED_OPTIONS = {
    "callback": "a Python callback does not run during a replay; use trajectory=True",
    "progress": "a progress bar is a Python callback, which does not run during a replay",
    "noise_sampler": "a Python callback does not run during a replay; use generator=",
    "differentiable": "autograd does not record a replay",
}


def _check_options(options: dict[str, Any]) -> None:
    if options.get("method") == "dopri5":
        raise ValueError(
            "GraphSampler requires a fixed-step method: method='dopri5' reads its error on the host to "
            "choose each step"
        )
    for name, reason in _UNSUPPORTED_OPTIONS.items():
        if options.get(name):
            raise ValueError(f"GraphSampler does not support {name}: {reason}")
    validation.check_generator(options.get("generator"))


def _find_device(x: object) -> torch.device | None:
    first_leaf = x if isinstance(x, (Tensor, LazyNoise)) else Structure(x).flatten("x", x)[0]
    return first_leaf.device if isinstance(first_leaf, (Tensor, LazyNoise)) else None


class GraphSampler:
    """Runs `sample` from a CUDA graph, which removes the launch overhead of the model and the solver.

    The first call with a new signature solves eagerly and captures a graph. Later calls copy their tensors in
    and replay it. The signature covers the arguments, torch's settings, and every attribute and variable that
    the model can reach. On other devices, each call runs `sample`.

    Args:
        model: A module or any other callable, as in `sample`.
        dependencies: More objects to watch for changes, such as tensors that only a C extension reads.
        ignore_attributes: Names of attributes and variables that do not affect the result, such as a counter.
        max_graphs: The number of graphs to keep. The least recently used one is evicted.
        sample_function: `fm.sample`, `fm.discrete.sample`, `fm.mean_flow_sample`, or the `sample` method of
            a `FlowMatching` or a `MeanFlow`.
        **sample_options: Its keyword arguments. A call may override or add to them.

    Raises:
        TypeError: If an argument has the wrong type, or an option is unknown.
        ValueError: If an option cannot be captured: dopri5, `callback`, `progress`, `noise_sampler` or
            `differentiable`.

    >>> class Velocity(torch.nn.Module):
    ...     def forward(self, x, t, target):
    ...         return (target - x) / (1 - t[:, None])
    >>> sampler = fm.GraphSampler(Velocity(), steps=4)
    >>> sampler(torch.zeros(1, 2), model_kwargs={"target": torch.tensor([[1.0, 2.0]])})
    tensor([[1., 2.]])
    """

    def __init__(
        self,
        model: Callable[..., object],
        *,
        dependencies: Sequence[object] | None = None,
        ignore_attributes: Collection[str] = (),
        max_graphs: int = 8,
        sample_function: Callable[..., object] = sample,
        **sample_options: object,
    ) -> None:
        validation.check_callable("model", model)
        validation.check_callable("sample_function", sample_function)
        validation.check_count("max_graphs", max_graphs, 1)
        if dependencies is not None and not isinstance(dependencies, (list, tuple)):
            raise TypeError(
                f"dependencies must be a list or a tuple; got {validation.describe_type(dependencies)}"
            )
        if isinstance(ignore_attributes, str) or not isinstance(ignore_attributes, Collection):
            raise TypeError(f"ignore_attributes must be a list of names; got {ignore_attributes!r}")
        inspect.signature(sample_function).bind_partial(model, None, **sample_options)
        _check_options(sample_options)
        self._model, self._dependencies, self._options = model, dependencies, sample_options
        self._ignored_names = frozenset(ignore_attributes)
        self._max_graphs, self._sample_function = max_graphs, sample_function
        self._solves: list[CapturedSolve] = []  # From most to least recently used.
        self._runtimes: dict[torch.device, runtime.GraphRuntime] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copied or unpickled sampler starts with no graphs."""
        return vars(self) | {"_solves": [], "_runtimes": {}}

    def __call__(self, x: Any, **options: object) -> Any:
        """Returns `sample(model, x, **sample_options | options)`, in new tensors.

        Args:
            x: The initial state, as in `sample`.
            **options: Keyword arguments of `sample` for this call, such as `model_kwargs`, `uncond_kwargs`
                and `generator`. Tensors in them are copied in, so new values need no new graph.

        Raises:
            RuntimeError: If the solve cannot be captured, as in `check`.
        """
        self._check_call(x, options)
        device = _find_device(x)
        if device is None or not runtime.GraphRuntime.can_capture(device):
            return self._sample_function(self._model, x, **self._options | options)
        arguments, generator = self._collect_arguments(x, options, device)
        settings = generator is not None and generator.device.type, runtime.read_global_settings(device)
        with _lock, torch.no_grad():
            if device not in self._runtimes:
                self._runtimes[device] = runtime.GraphRuntime(device)
            with self._runtimes[device].acquire():
                candidates = [solve for solve in self._solves if solve.call_key == (settings, arguments.key)]
                for captured in candidates:
                    if captured.matches(arguments):
                        self._solves.remove(captured)
                        self._solves.insert(0, captured)
                        return captured.replay(arguments, generator)
                self._warn_of_unused_graphs(candidates)
                noise = self._select_noise(device, generator, self._options | options)
                captured = CapturedSolve(self._runtimes[device], noise, settings)
                result = captured.capture(
                    self._bind_options(), arguments, self._get_state(arguments), generator
                )
                self._solves = [captured, *self._solves[: self._max_graphs - 1]]
                for solve in self._solves:
                    solve.release_stale_snapshot()
                return result

    def check(self, x: object, **options: object) -> None:
        """Runs one solve on any device, and raises if a CUDA graph could not capture it.

        On the CPU, it assumes that the parameters, buffers and arguments would be on a GPU. A solve that has
        a fault or sets an attribute is run once more, since it may only have filled a cache.

        Args:
            x: The initial state, as in a call.
            **options: Keyword arguments of `sample`, as in a call.

        Raises:
            RuntimeError: If the model synchronizes with the host or draws random numbers there, with the
                file and line. Or if it changes an attribute in each solve, or uses an object whose changes
                cannot be detected, with the attribute's name.
        """
        self._check_call(x, options)
        if (device := _find_device(x)) is None:
            raise TypeError(
                f"x must be a tensor or a container of tensors; got {validation.describe_type(x)}"
            )
        arguments, _ = self._collect_arguments(x, options, device)
        with _lock, torch.no_grad():
            inspect_solve(self._bind_options(), arguments, self._get_state(arguments))

    def _check_call(self, x: object, options: dict[str, object]) -> None:
        _check_options(options)
        if self._sample_function is sample and isinstance(x, Tensor) and not x.is_floating_point():
            raise TypeError(f"x has dtype {x.dtype}; for tokens, pass sample_function=fm.discrete.sample")

    def _collect_arguments(
        self, x: object, options: dict[str, object], device: torch.device
    ) -> tuple[Arguments, torch.Generator | None]:
        values = {"x": x, **dict(sorted(options.items()))}
        generator = values.pop("generator", self._options.get("generator"))
        if isinstance(times := values.get("times", self._options.get("times")), Tensor):
            values["times"] = tuple(times.tolist())  # The solver reads the grid on the host.
        return Arguments(values, device), generator if isinstance(generator, torch.Generator) else None

    def _get_fixed_options(self) -> dict[str, object]:
        return {name: value for name, value in self._options.items() if name != "generator"}

    def _bind_options(self) -> Callable[..., object]:
        solve = functools.partial(self._sample_function, self._model)
        return lambda x, **options: solve(x, **self._get_fixed_options() | options)

    def _get_state(self, arguments: Arguments) -> SolveState:
        scope = Scope(arguments.device, ExecutedCode(), (), self._ignored_names)
        roots: dict[str, object] = {"model": self._model, "dependencies": self._dependencies}
        options = {"sample_function": self._sample_function, "an argument": tuple(arguments.shared)}
        return SolveState(scope, roots, options | self._get_fixed_options())

    def _select_noise(
        self, device: torch.device, generator: torch.Generator | None, options: dict[str, object]
    ) -> captured_solve.DefaultNoise:
        if generator is None:
            return captured_solve.DefaultNoise()
        is_continuous = self._sample_function is sample or not options.keys().isdisjoint(("eta", "diffusion"))
        if is_continuous and generator.device.type == "cpu":
            return captured_solve.HostGeneratorNoise(device)
        if generator.device.type != device.type:
            raise ValueError(f"generator is on device {generator.device}, but x is on {device}")
        return captured_solve.DeviceGeneratorNoise(device)

    @staticmethod
    def _warn_of_unused_graphs(stale_solves: list[CapturedSolve]) -> None:
        recent = stale_solves[:_UNUSED_GRAPH_WARNING_COUNT]
        if sum(solve.replay_count == 0 for solve in recent) == _UNUSED_GRAPH_WARNING_COUNT:
            name = find_difference(recent[0].state_key, recent[0].last_state_key)
            warnings.warn(
                f"GraphSampler captures a new graph for each call, because {name} changes. Pass it as a "
                "tensor argument, or list its name in ignore_attributes= if it does not affect the result.",
                stacklevel=3,
            )

    @property
    def graph_count(self) -> int:
        """The number of graphs in the cache."""
        return len(self._solves)

    def clear(self) -> None:
        """Frees all graphs."""
        with _lock:
            for graph_runtime in self._runtimes.values():
                graph_runtime.wait_until_idle()
            self._solves.clear()
