"""`GraphSampler`: a whole fixed-step solve, replayed from one CUDA graph for each input signature."""

import functools
import inspect
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmkernels.model.structure import Structure
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.sampling.graphs import runtime as graph_capture
from fmkernels.sampling.graphs.captured_solve import CapturedSolve
from fmkernels.sampling.graphs.signature import Opaque, Signature
from fmkernels.sampling.solve import sample

# A process can run one capture at a time, and a capture locks the default generator against replays too.
_lock = threading.RLock()

_UNSUPPORTED_OPTIONS = {
    "callback": "a Python callback does not run during a replay; use trajectory=True",
    "progress": "a progress bar is a Python callback, which does not run during a replay",
    "noise_sampler": "a Python callback does not run during a replay; use generator=",
    "differentiable": "autograd does not record a replay",
}


class _GraphCache(Opaque):
    """A sampler's mutable state. It is opaque, so that a model may hold its own sampler as an attribute."""

    def __init__(self) -> None:
        self.solves: dict[Hashable, CapturedSolve] = {}  # From least to most recently used.
        self.runtimes: dict[torch.device, graph_capture.GraphRuntime] = {}
        self.state: Signature | None = None

    def __reduce__(self) -> tuple:
        """A copied or unpickled sampler starts with no graphs."""
        return _GraphCache, ()


class GraphSampler:
    """Runs `sample` from a CUDA graph, which removes the launch overhead of the model and the solver.

    The first call with a new signature solves eagerly and captures a graph; later ones copy their tensors in
    and replay it. The signature covers shapes, Python arguments, autocast, and the attributes, parameter
    addresses and buffer addresses of every submodule. On other devices, each call runs `sample`.

    Args:
        model: An `nn.Module` or one of its bound methods. Any other callable requires `dependencies`.
        dependencies: The modules, tensors and other objects that `model`, `uncond` and `transform` read, if
            those are functions. They are watched for changes too.
        ignore_attributes: Names of attributes that do not affect the result, such as a call counter.
        max_graphs: The number of graphs to keep. The least recently used one is evicted.
        sample_function: `fm.sample`, or `fm.discrete.sample` for tokens.
        **sample_options: Its keyword arguments. A call may override or add to them.

    Raises:
        TypeError: If a function is given without `dependencies`, or an option is unknown.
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
        model: Callable[..., Any],
        *,
        dependencies: Sequence[Any] | None = None,
        ignore_attributes: Collection[str] = (),
        max_graphs: int = 8,
        sample_function: Callable[..., Any] = sample,
        **sample_options: Any,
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
        self._model, self._dependencies, self._options = model, dependencies, sample_options
        self._check_options({"model": model, **sample_options})
        self._ignored_names = frozenset(ignore_attributes)
        self._max_graphs, self._sample_function = max_graphs, sample_function
        self._cache = _GraphCache()

    def _check_options(self, options: dict[str, Any]) -> None:
        if options.get("method") == "dopri5":
            raise ValueError(
                "GraphSampler requires a fixed-step method: method='dopri5' reads its error on the host to "
                "choose each step"
            )
        for name, reason in _UNSUPPORTED_OPTIONS.items():
            if options.get(name):
                raise ValueError(f"GraphSampler does not support {name}: {reason}")
        validation.check_generator(options.get("generator"))
        for name in ("model", "uncond", "transform") if self._dependencies is None else ():
            function = options.get(name)
            if callable(function) and not isinstance(getattr(function, "__self__", function), nn.Module):
                raise TypeError(
                    f"{name} must be an nn.Module or one of its bound methods, since a function may read "
                    "tensors that GraphSampler cannot see. Or list the modules and tensors that it reads in "
                    "dependencies=, which may be empty."
                )

    def __call__(self, x: Any, **options: Any) -> Any:
        """Returns `sample(model, x, **sample_options | options)`, in new tensors.

        Args:
            x: The initial state, as in `sample`.
            **options: Keyword arguments of `sample` for this call, such as `model_kwargs`, `uncond_kwargs`
                and `generator`. Tensors in them are copied in, so new values need no new graph.

        Raises:
            RuntimeError: If the model synchronizes with the host, or changes an attribute in every solve.
        """
        self._check_options(options)
        first_leaf = x if isinstance(x, Tensor) else Structure(x).flatten("x", x)[0]
        if self._sample_function is sample and isinstance(x, Tensor) and not x.is_floating_point():
            raise TypeError(f"x has dtype {x.dtype}; for tokens, pass sample_function=fm.discrete.sample")
        if not (
            isinstance(first_leaf, (Tensor, LazyNoise))
            and graph_capture.GraphRuntime.can_capture(first_leaf.device)
        ):
            return self._sample_function(self._model, x, **self._options | options)
        device, uses_lazy_noise = first_leaf.device, first_leaf.dtype.is_floating_point
        arguments = {"x": x, **dict(sorted(options.items()))}
        generator = arguments.pop("generator", self._options.get("generator"))
        if isinstance(times := arguments.get("times", self._options.get("times")), Tensor):
            arguments["times"] = tuple(times.tolist())  # The solver reads the grid on the host.
        has_generator = generator is not None and not uses_lazy_noise
        if has_generator and generator.device.type != device.type:
            raise ValueError(f"generator is on device {generator.device}, but x is on {device}")
        settings, cache = (has_generator, graph_capture.read_global_settings(device)), self._cache
        signature = Signature(arguments, device, self._ignored_names, collect_inputs=True)
        with _lock, torch.no_grad():
            if device not in cache.runtimes:
                cache.runtimes[device] = graph_capture.GraphRuntime(device)
            with cache.runtimes[device].acquire():
                key = self._read_state(device).key, signature.key, settings
                if (captured := cache.solves.pop(key, None)) is not None:
                    cache.solves[key] = captured
                    return captured.replay(signature.inputs, generator)
                fixed_options = {name: value for name, value in self._options.items() if name != "generator"}
                solve = functools.partial(self._sample_function, self._model, **fixed_options)
                captured = CapturedSolve(solve, arguments, signature, uses_lazy_noise)
                result = captured.warm_up(signature.inputs, generator)
                # The warm-up may have filled a cache in a module among the arguments.
                signature = Signature(arguments, device, self._ignored_names, collect_inputs=True)
                cache.solves[self._capture(captured, device, has_generator), signature.key, settings] = (
                    captured
                )
                if len(cache.solves) > self._max_graphs:
                    del cache.solves[next(iter(cache.solves))]
                return result

    def _read_state(self, device: torch.device) -> Signature:
        """Returns the signature of everything that a solve reads, other than the call's arguments."""
        state = self._cache.state
        if state is None or state.device != device or not state.is_current():
            root = {"model": self._model, "dependencies": self._dependencies, **self._options}
            root["sample_function"] = getattr(self._sample_function, "__self__", None)
            state = self._cache.state = Signature(root, device, self._ignored_names)
        return state

    def _capture(self, captured: CapturedSolve, device: torch.device, has_generator: bool) -> Hashable:
        """Returns the key of the captured state, which includes any cache that the warm-up filled."""
        state = self._read_state(device)
        try:
            captured.capture(self._cache.runtimes[device], has_generator)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise RuntimeError(
                "the solve ran eagerly, but could not be captured in a CUDA graph. The usual cause is that "
                "the model synchronizes with the host: .item(), .cpu(), .tolist(), `if tensor:`, indexing "
                "with a boolean mask, or a copy from the CPU such as torch.tensor(..., device='cuda'). The "
                "traceback above shows the line. The error was: " + str(error).partition("\n")[0]
            ) from error
        if (new_state := self._read_state(device)).key != state.key:
            raise RuntimeError(
                f"each solve changes {state.find_difference(new_state)}, and a replay runs no Python code. "
                "If that attribute does not affect later results, list its name in ignore_attributes=."
            )
        return state.key

    @property
    def graph_count(self) -> int:
        """The number of graphs in the cache."""
        return len(self._cache.solves)

    def clear(self) -> None:
        """Frees all graphs. Call this after a change that the signature does not cover."""
        with _lock:
            for runtime in self._cache.runtimes.values():
                runtime.wait_until_idle()
            self._cache.solves.clear()
            self._cache.state = None
