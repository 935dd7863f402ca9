"""One captured solve: its graph, the state that it was captured with, and the buffers of its inputs."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fmkernels._torch_compat import get_version, set_compiler_stance
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import draw_seed
from fmkernels.sampling.graphs import inspection
from fmkernels.sampling.graphs.arguments import Arguments
from fmkernels.sampling.graphs.objects import get_storage_address, is_dense
from fmkernels.sampling.graphs.runtime import GraphRuntime
from fmkernels.sampling.graphs.snapshot import Snapshot


def _clone_result(result: object) -> object:
    if isinstance(result, dict):
        return {key: _clone_result(value) for key, value in result.items()}
    if isinstance(result, (tuple, list)):
        items = [_clone_result(value) for value in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    return result.clone() if isinstance(result, Tensor) else result


class DefaultNoise:
    """The source of a captured solve's noise. A graph advances the default generator by itself."""

    graph_generator: torch.Generator | None = None

    def get_options(self, is_captured: bool) -> dict[str, object]:
        """Returns the keyword arguments that make the inspected or the captured solve draw from this."""
        return {}

    def replay(self, graph: torch.cuda.CUDAGraph, generator: torch.Generator) -> None:
        """Replays `graph`, and consumes `generator` exactly as an eager solve does."""
        graph.replay()


class DeviceGeneratorNoise(DefaultNoise):
    """A graph is bound to one generator, which takes the state of the caller's for each replay."""

    graph_generator: torch.Generator

    def __init__(self, device: torch.device) -> None:
        self.graph_generator = torch.Generator(device)

    def get_options(self, is_captured: bool) -> dict[str, object]:
        return {"generator": self.graph_generator}

    def replay(self, graph: torch.cuda.CUDAGraph, generator: torch.Generator) -> None:
        self.graph_generator.set_state(generator.get_state())
        graph.replay()
        generator.set_state(self.graph_generator.get_state())


class HostGeneratorNoise(DefaultNoise):
    """A CPU generator draws the seeds of a solve's lazy noise before each replay."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seed_count = device, 0

    def _count_seed(self, like: Tensor) -> LazyNoise:
        self._seed_count += 1
        return LazyNoise(torch.zeros((), dtype=torch.int64, device=self._device), like.shape)

    def get_options(self, is_captured: bool) -> dict[str, object]:
        if not is_captured:
            self._seed_count = 0
            return {"noise_sampler": self._count_seed}
        with torch.inference_mode(False):
            # The second column keeps each seed 16-byte aligned, as the seeds of the warm-up were.
            self._seeds = torch.zeros(self._seed_count, 2, dtype=torch.int64, device=self._device)[:, 0]
        seeds = iter(self._seeds)
        return {"noise_sampler": lambda like: LazyNoise(next(seeds), like.shape)}

    def replay(self, graph: torch.cuda.CUDAGraph, generator: torch.Generator) -> None:
        if seeds := [draw_seed(generator.device, generator) for _ in range(self._seed_count)]:
            self._seeds.copy_(torch.stack(seeds), non_blocking=True)
        graph.replay()


class CapturedSolve:
    """Call `capture` once, and then `replay` with any arguments that `matches`, all without autograd.

    Attributes:
        call_key: The key of the arguments and the settings that it was captured with.
        state_key: The key of the snapshot that it was captured with.
        last_state_key: That of the latest snapshot.
    """

    def __init__(self, runtime: GraphRuntime, noise: DefaultNoise, settings: Hashable) -> None:
        self._runtime, self._noise, self._settings = runtime, noise, settings
        self._snapshot: Snapshot | None = None
        self.replay_count = 0

    def capture(
        self,
        solve: Callable[..., object],
        arguments: Arguments,
        state: inspection.SolveState,
        generator: torch.Generator | None,
    ) -> object:
        """Returns the result of an eager solve, which also compiles the kernels, as a capture cannot.

        Each solve gets a new copy of the arguments, since a model may cache results in or by its arguments.
        """
        first_regions, first_buffers = arguments.regions, arguments.create_buffers()
        versions = list(map(get_version, first_buffers))
        generator_option = {} if generator is None else {"generator": generator}
        result = solve(**arguments.copy_values(first_buffers), **generator_option)

        arguments = Arguments(arguments.values, arguments.device)  # The solve may have set an attribute.
        inspected = inspection.inspect_solve(
            lambda **values: solve(**values, **self._noise.get_options(False)), arguments, state
        )
        self._record_memory_use(inspected)
        self._check_aliases(arguments)
        written_addresses = {arguments.regions[index].data_ptr() for index in self._written_indices}
        for region, buffer, version in zip(first_regions, first_buffers, versions):
            if get_version(buffer) != version or region.data_ptr() in written_addresses:
                region.copy_(buffer)

        self._buffers = arguments.create_buffers()
        values = arguments.copy_values(self._buffers) | self._noise.get_options(True)
        self._capture_graph(functools.partial(solve, **values))
        self._state = inspected.state
        self.state_key = self.last_state_key = inspected.snapshot.key
        self._snapshot = self._state.take_snapshot()
        inspection.check_unchanged(self.state_key, self._snapshot.key)
        self.call_key = self._settings, arguments.key
        self._aliases = self._find_aliases(self._snapshot, arguments)
        return result

    def _record_memory_use(self, inspected: inspection.Inspection) -> None:
        monitor, buffer_addresses = inspected.monitor, inspected.buffer_addresses
        self._constants = monitor.constants
        self._written_indices = [i for i, x in enumerate(buffer_addresses) if x in monitor.written_addresses]
        self._used_addresses = monitor.external_tensors.keys() - buffer_addresses
        self._written_addresses = monitor.written_addresses.difference(buffer_addresses)
        # The graph also reads tensors that no snapshot reaches, such as those in a library's cache.
        watched = {get_storage_address(x) for x in inspected.snapshot.watchlist.tensors if is_dense(x)}
        self._unwatched_tensors = [monitor.external_tensors[x] for x in self._used_addresses - watched]

    def _capture_graph(self, solve: Callable[[], object]) -> None:
        def run_solve() -> object:
            with self._constants.substitute():
                return solve()

        try:
            with set_compiler_stance("eager_on_recompile"):  # A capture cannot compile.
                self._graph, self._result = self._runtime.capture(run_solve, self._noise.graph_generator)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                "the solve ran eagerly, but could not be captured in a CUDA graph. The usual cause is an op "
                "that synchronizes with the host, and the traceback above shows its line. The error was: "
                + str(error).partition("\n")[0]
            ) from error

    @staticmethod
    def _find_aliases(snapshot: Snapshot, arguments: Arguments) -> list[int | None]:
        """Returns the index in `snapshot` of each object in `arguments`, since a model may test identity."""
        return [snapshot.visited.get(id(value), (None,))[0] for value in arguments.containers]

    def _check_aliases(self, arguments: Arguments) -> None:
        """A graph reads a copy of each argument, so it would not see a write through another reference."""
        if not (self._written_indices or self._written_addresses):
            return
        for index, region in enumerate(arguments.regions):
            conflicts = self._used_addresses if index in self._written_indices else self._written_addresses
            if get_storage_address(region) in conflicts:
                raise RuntimeError(
                    f"an argument of shape {list(region.shape)} shares memory with a tensor of the model, "
                    "and the solve writes that memory. Pass a copy, or let the model use only its own tensor."
                )

    def matches(self, arguments: Arguments) -> bool:
        """Whether the state is as it was in the capture. The caller has compared `call_key`."""
        if self._snapshot is None or not self._snapshot.is_current():
            snapshot = self._state.take_snapshot()
            self._snapshot = snapshot if snapshot.key == self.state_key else None
            self.last_state_key = snapshot.key
        return self._snapshot is not None and self._find_aliases(self._snapshot, arguments) == self._aliases

    def release_stale_snapshot(self) -> None:
        """A snapshot keeps what it watches alive, such as weights that have been replaced."""
        if self._snapshot is not None and not self._snapshot.is_current():
            self._snapshot = None

    def replay(self, arguments: Arguments, generator: torch.Generator | None) -> object:
        self._check_aliases(arguments)
        self.replay_count += 1
        for buffer, region in zip(self._buffers, arguments.regions):
            buffer.copy_(region)
        self._noise.replay(self._graph, generator)  # type: ignore[arg-type]
        for index in self._written_indices:  # A write to an argument, such as a cache, must reach the caller.
            arguments.regions[index].copy_(self._buffers[index])
        return _clone_result(self._result)
