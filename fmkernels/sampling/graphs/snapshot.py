"""Everything that a solve can read, as a cache key: Python values, tensor layouts and tensor addresses."""

import collections
import functools
import gc
import inspect
import pickle
import sys
import types
from collections.abc import Buffer, Callable, Collection, Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmkernels._torch_compat import disable_torch_function, get_version
from fmkernels.sampling.graphs import objects
from fmkernels.sampling.graphs.executed_code import ExecutedCode, is_library
from fmkernels.sampling.graphs.objects import Identity
from fmkernels.sampling.graphs.watchlist import Watchlist

_SMALL_HOST_BYTES = 1 << 16  # Host data up to this size is compared even if the solve is not seen to read it.
_CACHED_FUNCTION_TYPE = type(functools.cache(len))
_MODULE_DICT_NAMES = ("_modules", "_parameters", "_buffers", "__dict__")

type Key = list[tuple[int, Hashable, Hashable]]


class Scope(NamedTuple):
    """How to inspect objects for one solve."""

    device: torch.device
    code: ExecutedCode | None = None  # Without it, modules and classes are listed and not inspected.
    host_addresses: Collection[int] = ()  # The storages of the CPU tensors that the solve reads.
    ignored_names: Collection[str] = ()


class _Edge(NamedTuple):
    parent: int  # The index in the key of the object that holds `value`.
    name: Hashable
    value: object
    is_named: bool  # Whether the executed code names each attribute on the way to `value`.
    can_ignore: bool  # Whether `ignored_names` applies to the attributes of `value`.


def _get_path(key: Key, index: int) -> str:
    """Returns the dotted name of the object at `index` of `key`."""
    names = []
    while index >= 0:
        index, name, _ = key[index]
        names.append(str(name))
    return ".".join(name for name in reversed(names) if name and name not in _MODULE_DICT_NAMES)


def find_difference(first: Key, second: Key) -> str:
    """Returns the dotted name of an object that differs between two keys."""
    first_entries, second_entries = (
        {_get_path(key, index): entry[2] for index, entry in enumerate(key) if type(entry[2]) is not int}
        for key in (first, second)
    )
    paths = first_entries | second_entries
    return next(
        (path for path in paths if first_entries.get(path) != second_entries.get(path)), "a reference"
    )


class Snapshot:
    """A description of all that is reachable from `roots` and from the globals of the executed code.

    Solves whose snapshots have equal keys can replay the same graph. A tensor on the device is described by
    its layout and address, since a graph reads its current values. `options` are further roots, in which
    `ignored_names` apply only inside modules.

    Attributes:
        key: For each object, the index of its parent, its name there, and its description.
        visited: The index in `key` and the object, by the object's id.
        uninspected: The modules, classes and extension objects, if the scope has no code.
        has_extension_state: Whether the executed code names a mutable object that is written in C.

    Raises:
        RuntimeError: If the executed code names an object whose state cannot be read.
    """

    def __init__(self, scope: Scope, roots: dict[str, object], options: dict[str, object]) -> None:
        self._scope, self._code = scope, scope.code
        self.key: Key = []
        self.visited: dict[int, tuple[int, object]] = {}
        self.uninspected: list[object] = []
        self.has_extension_state = False
        self.watchlist = Watchlist()
        self._named_edges = collections.deque(
            _Edge(-1, name, value, True, values is roots)
            for values in (options, roots)
            for name, value in values.items()
        )
        self._unnamed_edges: collections.deque[_Edge] = collections.deque()
        self._edge = _Edge(-1, "", None, True, True)
        with disable_torch_function():
            self._visit_queued_edges()
            for (_, name), namespace in self._code.global_variables.items() if self._code else ():
                self._add_variable(namespace, name)
            self._visit_queued_edges(include_unnamed=True)
            self.watchlist.record_state()

    def is_current(self) -> bool:
        """Whether nothing that was inspected has changed. This is far faster than a new snapshot."""
        with disable_torch_function():
            return not self.watchlist.has_changed()

    def _visit_queued_edges(self, include_unnamed: bool = False) -> None:
        """Named edges come first, so an object is unnamed only if each path to it is."""
        while queue := self._named_edges or (self._unnamed_edges if include_unnamed else None):
            self._edge = edge = queue.popleft()
            self.key.append((edge.parent, edge.name, None))
            self.key[-1] = edge.parent, edge.name, self._describe(edge.value)
        self._edge = _Edge(-2, "", None, True, True)

    def _add_child(self, name: Hashable, value: object, is_named: bool = True) -> None:
        edge, parent = self._edge, len(self.key) - 1 if self._edge.parent >= -1 else -1
        is_named = is_named and edge.is_named
        queue = self._named_edges if is_named else self._unnamed_edges
        queue.append(_Edge(parent, name, value, is_named, edge.can_ignore))

    def _add_children(self, values: Iterable[object]) -> None:
        for index, value in enumerate(values):
            self._add_child(index, value)

    def _is_ignored(self, name: str) -> bool:
        return self._edge.can_ignore and name in self._scope.ignored_names

    def _add_attributes(self, attributes: dict[str, object]) -> None:
        names = self._code.attribute_names if self._code else attributes
        for name, value in attributes.items():
            if not self._is_ignored(name):
                self._add_child(name, value, name in names or name.startswith("__"))

    def _add_variable(self, namespace: dict[str, object], name: str, is_named: bool = True) -> None:
        if not self._is_ignored(name):
            self.watchlist.namespaces.append(namespace)
            self.watchlist.names.append(name)
            if name in namespace:
                self._add_child(name, namespace[name], is_named)

    def _describe(self, value: object) -> Hashable:
        if (description := objects.describe_scalar(value)) is not None:
            return description
        cls: type = type(value)
        if cls is tuple:  # Equal tuples may or may not be one object, so they are not recorded as visited.
            self._add_children(value)  # type: ignore[arg-type]
            return cls
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        self.visited[id(value)] = len(self.key) - 1, value
        if issubclass(cls, nn.Module):
            self._edge = self._edge._replace(can_ignore=True)
        elif objects.is_infrastructure(cls.__module__):
            return Identity(value)
        if self._code is None and issubclass(cls, (nn.Module, type, types.ModuleType)):
            self.uninspected.append(value)
            return Identity(value)
        if issubclass(cls, type):
            return self._describe_class(value)  # type: ignore[arg-type]
        if issubclass(cls, types.ModuleType):
            return self._describe_python_module(value)  # type: ignore[arg-type]
        self._add_instance_state(value, cls)
        base = objects.find_native_base(cls)  # type: ignore[arg-type]
        return Identity(cls), self._describe_native_state(value, cls, base)

    def _add_instance_state(self, value: object, cls: type) -> None:
        """Adds the class, the slots and the `__dict__` of `value`."""
        if cls is not objects.find_native_base(cls) and cls not in (Tensor, nn.Parameter):
            self.watchlist.objects.append(value)
            self._add_child("__class__", cls)
            self._add_attributes(objects.read_slots(value))
        if (attributes := objects.get_instance_dict(value)) is not None:
            self._add_attribute_dict(attributes)

    def _add_attribute_dict(self, attributes: dict[str, object]) -> None:
        if any(map(self._is_ignored, attributes)):
            self.watchlist.sized.append(attributes)
            watched_names = [name for name in attributes if not self._is_ignored(name)]
            self.watchlist.namespaces += [attributes] * len(watched_names)
            self.watchlist.names += watched_names
        else:
            self.watchlist.dicts.append(attributes)
        self._add_attributes(attributes)

    def _describe_native_state(self, value: object, cls: type, base: type) -> Hashable:
        """Describes what the C base class of `value` holds."""
        if base in (object, types.SimpleNamespace):
            is_sentinel = not (objects.get_instance_dict(value) or objects.find_slots(cls))
            return Identity(value) if is_sentinel and not cls.__module__.startswith("fmkernels") else None
        if isinstance(value, Tensor):
            return self._describe_tensor(value)
        if isinstance(value, dict) and self._edge.name == "_buffers":  # A module's buffers are attributes.
            self._add_attribute_dict(value)
        elif isinstance(value, dict):
            self.watchlist.dicts.append(value)
            for key, item in base.items(value):  # type: ignore[attr-defined]
                if type(key) in (str, int):
                    self._add_child(key, item)
                else:
                    self._add_child("", (key, item))
        elif isinstance(value, objects.SEQUENCE_TYPES):
            self.watchlist.sequences.append(value)
            self._add_children(base.__iter__(value))  # type: ignore[attr-defined]
        elif isinstance(value, types.FunctionType):
            return self._describe_function(value)
        elif base in objects.WRAPPER_TYPES:
            self.watchlist.objects.append(value)
            self._add_children(gc.get_referents(value))
        elif base in objects.REFERENCE_GETTERS:
            self._add_reader(lambda: [objects.REFERENCE_GETTERS[base](value)])
        elif base is _CACHED_FUNCTION_TYPE and self._code:
            self._add_cache_entries(value, self._code.cache_entries)
        else:
            return self._describe_extension_object(value, base)
        return None

    def _add_reader(self, read_references: Callable[[], list[object]]) -> None:
        self.watchlist.reference_readers.append(read_references)
        self._add_children(read_references())

    def _add_cache_entries(self, function: object, cache_entries: dict[object, list[object]]) -> None:
        """A solve depends on the entries that a cache had when it was inspected, and not on later ones."""

        def read_entries() -> dict[int, object]:
            referents = gc.get_referents(function)
            cache = next(x for x in referents if type(x) is dict and x is not vars(function))
            is_bounded = function.cache_parameters()["maxsize"] is not None  # type: ignore[attr-defined]
            values = [x for x in referents if x is not cache and not isinstance(x, type)]
            return {id(x): x for x in (values if is_bounded else cache.values())}

        entries = cache_entries.setdefault(function, list(read_entries().values()))
        self._add_reader(lambda: list(map(read_entries().get, map(id, entries))))

    def _describe_function(self, function: types.FunctionType) -> Hashable:
        if self._code is None or function.__code__ in self._code:
            self._edge = self._edge._replace(is_named=True)
            self.watchlist.objects.append(function)
            self._add_attributes(dict(zip(function.__code__.co_freevars, function.__closure__ or ())))
            self._add_children([function.__defaults__, function.__kwdefaults__])
        return Identity(function.__code__), Identity(function.__globals__)

    def _describe_class(self, cls: type) -> Hashable:
        is_fixed = cls is objects.find_native_base(cls) or cls.__module__.startswith("fmkernels.")
        if not (is_fixed or cls is Tensor or objects.is_infrastructure(cls.__module__)):
            (attributes,) = gc.get_referents(vars(cls))
            self.watchlist.dicts.append(attributes)
            # Python adds special attributes such as __slotnames__ and __annotations__ on their first use.
            self._add_attributes({k: v for k, v in attributes.items() if callable(v) or k[:2] != "__"})
            self._add_children([*cls.__bases__, type(cls)])
        return Identity(cls)

    def _describe_python_module(self, module: types.ModuleType) -> Hashable:
        namespace = vars(module)
        if self._code and not objects.is_infrastructure(namespace.get("__name__")):
            self.watchlist.sized.append(namespace)  # A new variable may be one that the code names.
            for name, value in list(namespace.items()):
                is_named = name in self._code.attribute_names
                # The code may compute a name. Following imports too would reach every loaded package.
                is_data = not (is_library(namespace) or issubclass(type(value), (type, types.ModuleType)))
                if (is_named or is_data) and not name.startswith("__"):
                    self._add_variable(namespace, name, is_named)
        return Identity(module)

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        if tensor.layout != torch.strided and not tensor.is_inference():
            self.watchlist.value_readers.append(functools.partial(get_version, tensor))
            return Identity(tensor), get_version(tensor)  # A write to a sparse tensor may move its values.
        if not objects.is_dense(tensor):  # A wrapper's attributes hold its data.
            return Identity(tensor)
        if tensor.is_cpu and tensor.device != self._scope.device:
            is_read = self._code is None or objects.get_storage_address(tensor) in self._scope.host_addresses
            if is_read or tensor.nbytes <= _SMALL_HOST_BYTES:
                return self._read_host_data(objects.describe_host_tensor, tensor)
        self.watchlist.tensors.append(tensor)
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad

    def _describe_extension_object(self, value: object, base: type) -> Hashable:
        """An object that is written in C is compared by its pickle, unless it is immutable."""
        if isinstance(value, types.BuiltinMethodType):
            if value.__module__ is None:  # It is a bound method, and not a function of a module.
                self._add_child("__self__", value.__self__)
            return value
        is_torch_object = base.__module__.partition(".")[0] == "torch" and base is not torch.ScriptModule
        is_code = inspect.isroutine(value) or inspect.isdatadescriptor(value) or isinstance(value, np.ufunc)
        if is_torch_object or is_code or base.__module__ == "_thread":
            return Identity(value)
        if base.__hash__ not in (None, object.__hash__) and not isinstance(value, Buffer):
            return value  # By convention, a value that hashes by its contents is immutable.
        if self._code is None and not isinstance(value, np.ndarray):
            self.uninspected.append(value)
            return Identity(value)
        self.has_extension_state |= self._edge.is_named and not isinstance(value, np.ndarray)
        is_small = isinstance(value, Buffer) and _get_byte_count(value) <= _SMALL_HOST_BYTES
        return (
            self._read_host_data(pickle.dumps, value) if self._edge.is_named or is_small else Identity(value)
        )

    def _read_host_data[Data](self, read: Callable[[Data], Hashable], value: Data) -> Hashable:
        try:
            if (byte_count := _get_byte_count(value)) > objects.MAX_HOST_BYTES:
                raise ValueError(f"it has {byte_count} host bytes; the limit is {objects.MAX_HOST_BYTES}")
            description = read(value)
        except Exception as error:
            if not self._edge.is_named:
                return Identity(value)
            raise RuntimeError(
                f"GraphSampler cannot detect changes to {_get_path(self.key, len(self.key) - 1)}: {error}. "
                "If that attribute does not change between calls, list its name in ignore_attributes=."
            ) from error
        self.watchlist.value_readers.append(functools.partial(read, value))
        return description


def _get_byte_count(value: object) -> int:
    return value.nbytes if isinstance(value, (Tensor, np.ndarray)) else sys.getsizeof(value)
