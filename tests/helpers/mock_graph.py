"""A stand-in for CUDA graphs. Like them, a replay reruns recorded ops on fixed memory, with no Python.

It captures on the CPU, and on the meta device, where it also rejects a copy from the host.
"""

import contextlib

import torch
from torch.utils import _pytree as pytree

from fmkernels._torch_compat import OperatorMode, get_written_operands, simulate_stream_capture
from fmkernels.sampling.graphs.runtime import isolate_solve

aten = torch.ops.aten


def find_tensors(values):
    return [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]


def copies_from_host(op, args, output):
    """Most ops take a CPU scalar by value, as does `x[mask] = number`."""
    host_operands = [tensor for tensor in find_tensors(args) if tensor.is_cpu]
    if not any(tensor.is_meta for tensor in find_tensors(output)):
        return False
    if op is aten.index_put_.default and args[1][0] is not None and args[1][0].dtype == torch.bool:
        return any(tensor.ndim for tensor in host_operands)
    is_copy = op in (aten._to_copy.default, aten.copy_.default, aten.index_put_.default)
    return any(is_copy or tensor.ndim for tensor in host_operands)


class MockGraph(OperatorMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten_values = [], []

    def run_operator(self, op, args, kwargs):
        if op is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in find_tensors(get_written_operands(op, args, kwargs)):
            self.overwritten_values.append((tensor.detach(), tensor.clone()))
        output = op(*args, **kwargs)
        if copies_from_host(op, args, output):
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        # An alias keeps the memory that the op saw, even if the tensor's `data` is replaced later.
        self.calls.append(
            (op, *pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, output)))
        )
        return output

    @torch.inference_mode()
    def undo_writes(self):
        """A real capture runs no kernel."""
        for tensor, values in reversed(self.overwritten_values):
            tensor.copy_(values)

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, output in self.calls:
            if torch.Tag.inplace_view in op.tags:
                continue
            for buffer, result in zip(find_tensors(output), find_tensors(op(*args, **kwargs))):
                if buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)


class MockGraphRuntime:
    """Replaces `fmkernels.sampling.graphs.runtime.GraphRuntime`."""

    def __init__(self, device):
        self.acquire = contextlib.nullcontext

    @staticmethod
    def can_capture(device):
        return True

    def wait_until_idle(self):
        pass

    def capture(self, solve, generator):
        with torch.random.fork_rng([]), isolate_solve(), simulate_stream_capture(), MockGraph() as graph:
            result = solve()
        graph.undo_writes()
        return graph, result
