"""The CUDA calls behind `GraphSampler`: capture, recovery from a failed capture, and the order of replays."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch

from fmkernels import backends
from fmkernels._torch_compat import release_capture_pool

type _Pool = tuple[int, int]


def read_global_settings(device: torch.device) -> Hashable:
    """Returns the thread's and the process's settings that select which kernels a solve launches."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        device,
        *[torch.is_autocast_enabled(name) and torch.get_autocast_dtype(name) for name in ("cuda", "cpu")],
        backends.get_forced_backend(),
        torch.get_default_dtype(),
        cuda.matmul.fp32_precision,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.allow_fp16_accumulation,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction_split_k,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction_split_k,
        cuda.preferred_blas_library(),
        cuda.preferred_linalg_library(),
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    )


class GraphRuntime:
    """Captures graphs on one device into one memory pool, and keeps them from running concurrently."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last_use = torch.cuda.Event()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @staticmethod
    def can_capture(device: torch.device) -> bool:
        """Inside another capture or a compiled region, the solve becomes part of that graph."""
        if device.type != "cuda" or torch.compiler.is_compiling():
            return False
        return not torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Orders the enclosed work after the previous use of the graphs, which may be on another stream."""
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._last_use)
            try:
                yield
            finally:
                self._last_use.record(stream)

    def wait_until_idle(self) -> None:
        """Blocks until no graph is running, so that its buffers can be freed."""
        self._last_use.synchronize()

    def capture[Result](
        self, solve: Callable[[], Result], generator: torch.Generator | None
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Records `solve` without running its kernels. Returns the graph, and the result that a replay fills.

        `generator` is one that the solve draws from, besides the default generator.
        """
        torch.cuda.synchronize()  # After this no graph is running, so the caller may evict one.
        torch.cuda.empty_cache()  # The graph's pool cannot use or free cached blocks during the capture.
        live_graph = next(iter(self._graphs), None)  # A pool exists only as long as one of its graphs does.
        if (
            live_graph is None
        ):  # cuBLAS allocates a stream's workspace in the pool, so each pool has a stream.
            self._stream, self._pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        pool = self._pool
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), isolate_solve():
            _begin_capture(graph, pool, generator)
            try:
                result = solve()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The solve's own error names the cause.
                    self._end_capture(graph, pool)
                raise
            self._end_capture(graph, pool)
        torch.cuda.current_stream().wait_stream(self._stream)  # It has initialized the generators' offsets.
        self._graphs.add(graph)
        return graph, result

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: _Pool) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            release_capture_pool(self.device.index, pool)
            self._graphs.clear()  # The pool may still be marked as recording, so later graphs get a new one.
            # In torch 2.11 the default generator then rejects eager draws until a capture succeeds.
            recovery_graph = torch.cuda.CUDAGraph()
            _begin_capture(recovery_graph, None, None)
            torch.zeros(1, device=self.device)
            recovery_graph.capture_end()
            raise


def _begin_capture(
    graph: torch.cuda.CUDAGraph, pool: _Pool | None, generator: torch.Generator | None
) -> None:
    # This allocates each generator's offset tensor, which later replays write in and out of inference mode.
    with torch.inference_mode(False):
        if generator is not None and torch.__version__ < "2.12":  # Later versions register it on first use.
            graph.register_generator_state(generator)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]


@contextlib.contextmanager
def isolate_solve() -> Iterator[None]:
    """Pauses the garbage collector, whose finalizers are no part of a solve and could invalidate a capture.

    It also empties autocast's cache of cast weights, so that the solve makes its own casts and shares none.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        if was_enabled:
            gc.enable()
