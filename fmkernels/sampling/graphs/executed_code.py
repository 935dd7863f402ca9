"""Records which Python code a solve executes, and so which variables and attributes it can read."""

import contextlib
import dis
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple

import torch

type Namespace = dict[str, object]

# The globals of these packages are caches and tables, and settings that `read_global_settings` covers.
_LIBRARY_PACKAGES = frozenset(
    {"fmkernels", "torch", "triton", "numpy", "sympy", "typing_extensions", *sys.stdlib_module_names}
)
# These modules have global hooks, the switch of the transformer fast path, and the environment variables.
_WATCHED_LIBRARY_MODULES = ("torch.nn.", "torch.backends.mha.", "os.")

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter)
_FORBIDDEN_CALLS: dict[int, str] = {
    **dict.fromkeys(map(id, _CLOCKS), "reads the clock"),
    **dict.fromkeys(map(id, (open, os.urandom)), "reads or writes a file"),
    **dict.fromkeys(
        map(id, (torch.cuda.synchronize, torch.accelerator.synchronize)), "synchronizes with the host"
    ),
}


def is_library(namespace: Namespace) -> bool:
    """Whether `namespace` holds the globals of torch, fmkernels or the standard library, not a model's."""
    return str(namespace.get("__name__")).partition(".")[0] in _LIBRARY_PACKAGES


class _References(NamedTuple):
    global_names: tuple[str, ...]
    imported_names: tuple[str, ...]
    attribute_names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _find_references(code: CodeType) -> _References:
    """A string constant counts as an attribute name, since it may be an argument of getattr."""
    strings = [value for value in code.co_consts if isinstance(value, str) and value.isidentifier()]
    instructions = list(dis.get_instructions(code))
    global_names = [step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return _References(
        tuple(global_names),
        tuple(step.argval for step in instructions if step.opname == "IMPORT_NAME"),
        frozenset([*code.co_names, *code.co_freevars, *strings]),
    )


class ExecutedCode:
    """The code objects that a solve executed, and the names in them. A new instance is empty.

    Attributes:
        global_variables: The namespace of each global that the code can load, by its id and the name.
        attribute_names: The attributes that the code can load, other than by a computed name.
        cache_entries: The entries that each `functools.lru_cache` had when a snapshot first reached it.
    """

    def __init__(self) -> None:
        self._code_objects: dict[int, CodeType] = {}
        self.global_variables: dict[tuple[int, str], Namespace] = {}
        self.attribute_names: set[str] = set()
        self.cache_entries: dict[object, list[object]] = {}

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self._code_objects

    def _add_code(self, code: CodeType, namespace: Namespace) -> None:
        self._code_objects[id(code)] = code
        if is_library(namespace) and not f"{namespace['__name__']}.".startswith(_WATCHED_LIBRARY_MODULES):
            return
        references = _find_references(code)
        self.attribute_names |= references.attribute_names
        names = references.global_names
        if "globals" in names and not is_library(namespace):  # The code may compute a name.
            names += tuple(name for name in namespace if not name.startswith("__"))
        self.global_variables |= {(id(namespace), name): namespace for name in names}
        for name in references.imported_names:  # An import inside a function loads from sys.modules.
            package = namespace.get("__package__")
            for module_name in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                self.global_variables[id(sys.modules), module_name] = sys.modules  # type: ignore[assignment]

    @contextlib.contextmanager
    def record(self, report_fault: Callable[[str], None]) -> Iterator[None]:
        """Records the current thread. `report_fault` receives what a call does that a replay cannot do."""
        monitoring, thread_id = sys.monitoring, threading.get_ident()

        def handle_start(code: CodeType, offset: int) -> object:
            if threading.get_ident() != thread_id:
                return None
            self._add_code(code, sys._getframe(1).f_globals)
            return monitoring.DISABLE

        def handle_call(code: CodeType, offset: int, function: object, argument: object) -> object:
            if threading.get_ident() != thread_id:
                return None
            if id(function) in _FORBIDDEN_CALLS and not is_library(sys._getframe(1).f_globals):
                report_fault(_FORBIDDEN_CALLS[id(function)])
            return monitoring.DISABLE

        # Python reserves the other tool ids for debuggers, coverage, profilers and optimizers.
        tool_id = 4 if monitoring.get_tool(4) is None else 3
        handlers = {monitoring.events.PY_START: handle_start, monitoring.events.CALL: handle_call}
        monitoring.use_tool_id(tool_id, "fmkernels")
        try:
            for event, handler in handlers.items():
                monitoring.register_callback(tool_id, event, handler)  # type: ignore[arg-type]
            monitoring.restart_events()
            monitoring.set_events(tool_id, sum(handlers))
            yield
        finally:
            monitoring.set_events(tool_id, 0)
            for event in handlers:
                monitoring.register_callback(tool_id, event, None)
            monitoring.free_tool_id(tool_id)
