"""A CPU stand-in for CUDA graphs. Like them, a replay reruns recorded ops on fixed memory, with no Python."""

import contextlib

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class MockGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        output = op(*args, **kwargs or {})
        # An alias keeps the memory that the op saw, even if the tensor's `data` is replaced later.
        self.calls.append(
            (op, *pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, output)))
        )
        return output

    def replay(self):
        with torch.inference_mode():
            for op, args, kwargs, output in self.calls:
                results = op(*args, **kwargs)
                for buffer, result in zip(pytree.tree_leaves(output), pytree.tree_leaves(results)):
                    if isinstance(buffer, torch.Tensor) and buffer.data_ptr() != result.data_ptr():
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
        torch.clear_autocast_cache()
        with torch.random.fork_rng([]), MockGraph() as graph:
            return graph, solve()
