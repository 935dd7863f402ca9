"""One eager solve that finds what a graph of it depends on, and raises if it cannot be captured."""

from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fmkernels._torch_compat import set_compiler_stance, simulate_stream_capture
from fmkernels.sampling.graphs.arguments import Arguments
from fmkernels.sampling.graphs.executed_code import ExecutedCode
from fmkernels.sampling.graphs.monitor import SolveMonitor
from fmkernels.sampling.graphs.objects import get_storage_address, is_dense
from fmkernels.sampling.graphs.runtime import isolate_solve
from fmkernels.sampling.graphs.snapshot import Key, Scope, Snapshot, find_difference


class SolveState(NamedTuple):
    """What a solve reads, other than the arguments of a call."""

    scope: Scope
    roots: dict[str, object]
    options: dict[str, object]

    def take_snapshot(self) -> Snapshot:
        return Snapshot(self.scope, self.roots, self.options)


class Inspection(NamedTuple):
    state: SolveState  # Its scope has the code that the solve executed.
    snapshot: Snapshot
    monitor: SolveMonitor
    buffer_addresses: list[int]  # The storages that stood for the regions of the arguments.


def check_unchanged(before: Key, after: Key) -> None:
    if before != after:
        raise RuntimeError(
            f"each solve changes {find_difference(before, after)}, and a replay runs no Python code. If "
            "that attribute does not affect later results, list its name in ignore_attributes=."
        )


def _find_device_addresses(snapshot: Snapshot, state: SolveState, buffers: list[Tensor]) -> Collection[int]:
    """Returns the storages that would be on a GPU: parameters, buffers, and the tensors among the options."""
    tensors = [*buffers, *Arguments(state.options, state.scope.device).tensors]
    for _, value in snapshot.visited.values():
        if issubclass(type(value), nn.Parameter):
            tensors.append(value)  # type: ignore[arg-type]
        elif issubclass(type(value), nn.Module):
            tensors += value.buffers(recurse=False)  # type: ignore[attr-defined]
    return {get_storage_address(tensor) for tensor in tensors if is_dense(tensor)}


def _read_arguments_key(arguments: Arguments) -> Hashable:
    return Arguments(arguments.values, arguments.device).key


def inspect_solve(solve: Callable[..., object], arguments: Arguments, state: SolveState) -> Inspection:
    """Calls `solve` with a copy of `arguments`, and undoes its writes to tensors and generators.

    Compiled models run eagerly, so that their Python code is seen. A first solve may fill a cache, so one
    that has a fault or changes an attribute is repeated, and only the second raises.
    """
    device, snapshot = state.scope.device, state.take_snapshot()
    rng_devices = [device] if device.type == "cuda" else []
    for is_first_solve in (True, False):
        arguments = Arguments(arguments.values, device)
        code, buffers = ExecutedCode(), arguments.create_buffers()
        values = arguments.copy_values(buffers)
        monitor = SolveMonitor(device, _find_device_addresses(snapshot, state, buffers))
        with (
            torch.random.fork_rng(rng_devices),
            set_compiler_stance("force_eager"),
            isolate_solve(),
            simulate_stream_capture(),
            monitor.watch(),
            code.record(monitor.report_fault),
        ):
            solve(**values)
        before = [*snapshot.key, (-1, "an argument", arguments.key)]
        after = [*state.take_snapshot().key, (-1, "an argument", _read_arguments_key(arguments))]
        if not is_first_solve:
            if monitor.fault is not None:
                raise RuntimeError(f"{monitor.fault}, which a CUDA graph cannot do")
            check_unchanged(before, after)
        host_addresses = {address for address, x in monitor.external_tensors.items() if x.is_cpu}
        state = state._replace(scope=state.scope._replace(code=code, host_addresses=host_addresses))
        snapshot = state.take_snapshot()
        # Only a second solve shows whether it advances an extension object, such as a NumPy generator.
        if monitor.fault is None and before == after and not snapshot.has_extension_state:
            break
    return Inspection(state, snapshot, monitor, list(map(get_storage_address, buffers)))
