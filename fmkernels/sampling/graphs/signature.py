"""What a captured solve depends on, as a cache key: Python values, tensor layouts and tensor addresses."""

import dis
import enum
import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmkernels._torch_compat import PLAIN_TENSOR_TYPES
from fmkernels.ops.lazy import LazyNoise

MAX_OBJECT_DEPTH = 3
"""How many levels of plain objects and functions are inspected below a module or an argument."""

MAX_HOST_ELEMENTS = 1 << 14
"""CPU tensors and NumPy arrays up to this size are keyed by value: a graph records what the host read."""

_VALUE_TYPES = (str, bytes, int, type(None), torch.dtype, torch.device, torch.memory_format, enum.Enum, range)
_TENSOR_GETTERS: tuple[Callable, ...] = (
    Tensor.data_ptr,
    operator.attrgetter("dtype"),
    Tensor.size,
    Tensor.stride,
)


class Opaque:
    """A base class for objects whose attributes a signature does not inspect."""


_OPAQUE_TYPES = (type, types.ModuleType, torch.Generator, Opaque)


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class _Entry(NamedTuple):
    name: Hashable
    description: Hashable


def _read_host_data(value: Tensor | np.ndarray) -> Hashable:
    if isinstance(value, Tensor):
        return (
            value.dtype,
            value.shape,
            value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes(),
        )
    return value.dtype, value.shape, value.tobytes()


@functools.lru_cache(maxsize=1024)
def _get_global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")


def _read_variables(function: types.FunctionType) -> dict[str, Any]:
    """Returns a function's defaults, its closure's values, and the globals that it loads."""
    variables = {name: function.__globals__.get(name) for name in _get_global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The enclosing scope has not assigned this variable.
            continue
    return variables | {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def _read_slots(value: object) -> dict[str, Any]:
    members = (x for base in type(value).__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(value, name, None) for name in names}


class Signature:
    """A snapshot of `root`. Solves whose signatures have equal keys can replay the same graph.

    A tensor on `device` is keyed by layout and address, since a graph reads its current values. With
    `collect_inputs`, one outside any module or function is keyed by layout alone and listed in `inputs`, to
    be copied into the graph's own buffer. `shared` then lists what a deep copy of `root` must not copy.
    Attributes, variables and dict entries named in `ignored_names` are skipped, unless they are parameters.
    """

    def __init__(
        self, root: Any, device: torch.device, ignored_names: Collection[str], collect_inputs: bool = False
    ) -> None:
        self.device, self.ignored_names = device, ignored_names
        self.inputs: list[Any] = []
        self.shared: list[Any] = []
        self._visited: dict[tuple[int, bool], tuple[int, Any]] = {}
        self._dicts: list[dict] = []
        self._collections: list[Collection] = []
        self._readers: list[Callable[[], dict]] = []
        self._tensors: list[Tensor] = []
        self._host_data: list[Any] = []
        # A frozenset caches its hash, which a tuple would recompute over the whole model on each lookup.
        self.key = frozenset([self._describe(root, 0, collect_inputs)])
        if not collect_inputs:
            self._references, self._values = self._read_references(), self._read_values()

    def is_current(self) -> bool:
        """Whether nothing inspected has changed. Its loops run in C, so it is much faster than a new key."""
        references = self._read_references()
        return (
            len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and self._read_values() == self._values
        )

    def find_difference(self, other: "Signature") -> str:
        """Returns the dotted name of the first attribute that differs from `other`'s."""
        names: list[str] = []
        first: Any
        second: Any
        (first,), (second,) = self.key, other.key
        while isinstance(first, tuple) and isinstance(second, tuple):
            if isinstance(first, _Entry) and first.name not in ("_modules", "_parameters", "_buffers"):
                names.append(str(first.name))
            pairs = itertools.zip_longest(first, second)
            first, second = next((a or b, b if a else None) for a, b in pairs if a != b)
        return ".".join([*names, str(first.name)] if isinstance(first, _Entry) else names)

    def _read_references(self) -> list[Any]:
        dicts = [*filter(None, self._dicts), *map(operator.call, self._readers)]
        return list(itertools.chain(*dicts, *map(dict.values, dicts), *filter(None, self._collections)))

    def _read_values(self) -> list[list[Any]]:
        layouts = [list(map(getter, self._tensors)) for getter in _TENSOR_GETTERS]
        return [*layouts, list(map(len, self._collections)), list(map(_read_host_data, self._host_data))]

    def _describe(self, value: Any, depth: int, collect: bool) -> Any:
        if isinstance(value, _VALUE_TYPES):
            return type(value), value
        if isinstance(value, (float, complex, np.generic)):
            return type(value), repr(value)  # Unlike ==, this matches NaN and distinguishes -0.0.
        if isinstance(value, tuple):
            return type(value), *[self._describe(item, depth, collect) for item in value]
        if (id(value), collect) in self._visited:
            return "alias", self._visited[id(value), collect][0]
        self._visited[id(value), collect] = len(self._visited), value
        if isinstance(value, dict):
            self._dicts.append(value)
            return type(value), *self._describe_entries(value, depth, collect)
        if isinstance(value, (list, set, frozenset, deque)):
            self._collections.append(value)
            return type(value), *[self._describe(item, depth, collect) for item in value]
        if collect and isinstance(value, (Tensor, LazyNoise)) and value.device == self.device:
            self.inputs.append(value)
            if isinstance(value, LazyNoise):
                return LazyNoise, value.shape
            return type(value), value.dtype, value.shape, value.stride()
        # The attributes of an instance of a pure Python class are its whole state.
        is_plain = type(value).__new__ is object.__new__ or type(value) is types.SimpleNamespace
        if (
            is_plain
            and depth < MAX_OBJECT_DEPTH
            and type(value) is not object
            and not isinstance(value, (nn.Module, Opaque))
        ):
            return type(value), *self._describe_attributes(value, depth + 1, collect)
        if collect:
            self.shared.append(value)
        return self._describe_shared(value, depth)

    def _describe_entries(self, entries: dict, depth: int, collect: bool) -> list[_Entry]:
        self.shared += [entries[name] for name in self.ignored_names if collect and name in entries]
        return [
            _Entry(name, self._describe(value, depth, collect))
            for name, value in dict.items(entries)
            if name not in self.ignored_names or isinstance(value, nn.Parameter)
        ]

    def _describe_attributes(self, value: Any, depth: int, collect: bool) -> list[Hashable]:
        description = [self._describe(getattr(value, "__dict__", None), depth, collect)]
        if hasattr(type(value), "__slots__"):
            self._readers.append(functools.partial(_read_slots, value))
            description += self._describe_entries(_read_slots(value), depth, collect)
        return description

    def _describe_shared(self, value: Any, depth: int) -> Any:
        """Describes an object that the solve uses in place, so tensors inside it are keyed by address."""
        if isinstance(value, Tensor):
            return self._describe_tensor(value)
        if isinstance(value, np.ndarray) and value.size <= MAX_HOST_ELEMENTS:
            self._host_data.append(value)
            return _read_host_data(value)
        if isinstance(value, nn.Module):
            return type(value), self._describe(vars(value), 0, False)
        if isinstance(value, types.MethodType):
            return _Identity(value.__func__), self._describe(value.__self__, depth, False)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords), depth, False)
        if depth >= MAX_OBJECT_DEPTH or isinstance(value, _OPAQUE_TYPES):
            return _Identity(value)
        if isinstance(value, types.FunctionType):
            self._readers.append(functools.partial(_read_variables, value))
            return value.__code__, *self._describe_entries(_read_variables(value), depth + 1, False)
        return _Identity(value), *self._describe_attributes(value, depth + 1, False)

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
            return _Identity(tensor), self._describe(
                vars(tensor), 0, False
            )  # A wrapper holds its data there.
        if tensor.is_cpu and tensor.device != self.device and tensor.numel() <= MAX_HOST_ELEMENTS:
            self._host_data.append(tensor)
            return _read_host_data(tensor)
        self._tensors.append(tensor)
        attributes = None if type(tensor) in PLAIN_TENSOR_TYPES else self._describe(vars(tensor), 1, False)
        return *[getter(tensor) for getter in _TENSOR_GETTERS], attributes
