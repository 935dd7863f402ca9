"""Loads the native CPU library, and connects it to torch's intra-op thread pool."""

import functools
import importlib
import os
from typing import Any

import torch

from fmkernels._torch_compat import find_parallel_for
from fmkernels.backends.fallback import warn_of_fallback

_ALL_INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
_WIDEST_INDEX = {"AVX512": 2, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)

INSTRUCTION_SETS = _ALL_INSTRUCTION_SETS[: _WIDEST_INDEX + 1]
"""Those that this processor supports, narrowest first. As in torch, ATEN_CPU_CAPABILITY limits them."""

instruction_set = INSTRUCTION_SETS[-1]

_is_forked_child = False


@functools.cache
def load() -> Any:
    """Returns the native module. If it cannot be imported, this warns once and returns None."""
    try:
        native = importlib.import_module("fmkernels._native")
        parallel_for_address = find_parallel_for()
    except (ImportError, OSError, AttributeError) as error:
        fix = "install g++ or clang, and reinstall fmkernels with `pip install --force-reinstall --no-deps`"
        warn_of_fallback("its CPU kernels", "CPU", error, fix)
        return None
    if not _is_forked_child:
        native.set_thread_pool(parallel_for_address)
    return native


def _disable_thread_pool() -> None:
    """A forked child inherits the pool without its threads, so using it would deadlock."""
    global _is_forked_child
    _is_forked_child = True
    if load.cache_info().currsize and load():
        load().set_thread_pool(0)


if os.name == "posix":
    os.register_at_fork(after_in_child=_disable_thread_pool)
