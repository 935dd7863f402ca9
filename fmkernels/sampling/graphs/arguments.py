"""The arguments of one call: their cache key, their device tensors, and copies that hold other tensors."""

import collections
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmkernels._torch_compat import disable_torch_function
from fmkernels.sampling.graphs import objects
from fmkernels.sampling.graphs.snapshot import Scope, Snapshot

_SEQUENCE_BASES: tuple[Any, ...] = (tuple, list, collections.deque)
_DICT_BASES: tuple[Any, ...] = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINER_BASES = frozenset({object, types.SimpleNamespace, *_SEQUENCE_BASES, *_DICT_BASES})


def _get_byte_range(tensor: Tensor) -> tuple[int, int]:
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last_index + 1) * tensor.itemsize


def _view_bytes(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Returns the bytes of the storage of `tensor` between two addresses."""
    offset = start - objects.get_storage_address(tensor)
    return tensor.new_empty(0, dtype=torch.uint8).set_(
        tensor.untyped_storage(), offset, (stop - start,), (1,)
    )


def _get_items(value: object, base: Any) -> list[tuple[object, object]]:
    if base in _DICT_BASES:
        return list(base.items(value))
    return list(enumerate(base.__iter__(value))) if base in _SEQUENCE_BASES else []


class Arguments:
    """Finds the device tensors in containers and plain objects, without running their copy or pickle hooks.

    Attributes:
        key: It is equal for calls that differ only in the values and addresses of those tensors.
        tensors: Those tensors.
        regions: What a replay copies: each tensor, or one range of bytes for tensors that overlap.
        shared: The modules, classes and extension objects, which the solve uses in place.
        containers: The other objects that were searched.
    """

    def __init__(self, values: dict[str, object], device: torch.device) -> None:
        self.values, self.device = values, device
        self.tensors: list[Tensor] = []
        self.shared: list[object] = []
        self.containers: list[object] = []
        self._key: list[Hashable] = []
        self._positions: dict[int, int] = {}
        self._copied_ids: set[int] = set()
        self._views: dict[int, tuple[int, int]] = {}  # The region's index and the byte offset, by tensor id.
        with disable_torch_function():
            self._visit(values)
            self.regions = self._find_regions()
        self.key = *self._key, *self._views.values()

    def _visit(self, value: Any) -> bool:
        """Appends the description of `value` to the key. Returns whether a solve gets a copy of it."""
        if (description := objects.describe_scalar(value)) is not None:
            self._key.append(description)
            return False
        if type(value) is not tuple:
            if id(value) in self._positions:
                self._key.append(self._positions[id(value)])
                return id(value) in self._copied_ids
            self._positions[id(value)] = len(self._key)
        cls: type = type(value)
        base = objects.find_native_base(cls)
        if isinstance(value, Tensor) and value.device == self.device and objects.is_dense(value):
            self.tensors.append(value)
            self._key.append((value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()))
        elif base not in _CONTAINER_BASES or self._is_used_in_place(value):
            snapshot = Snapshot(Scope(self.device), {}, {"an argument": value})
            self._key.append(tuple(snapshot.key))
            self.shared += snapshot.uninspected
            return False
        else:
            self.containers.append(value)
        if cls is not base and cls is not Tensor:
            self.shared.append(cls)
        items, attributes = _get_items(value, base), self._get_attributes(value)
        self._key.append((cls, len(items), *attributes, value.maxlen if base is collections.deque else None))
        is_copied = base not in (object, tuple)
        if is_copied:
            self._copied_ids.add(id(value))
        for name, item in items:
            if base in _DICT_BASES:
                self._key.append(objects.describe_scalar(name) or name)
            is_copied |= self._visit(item)
        for item in attributes.values():
            is_copied |= self._visit(item)
        # An object that holds only immutable values may be a constant that the model compares by identity.
        if is_copied:
            self._copied_ids.add(id(value))
        return is_copied

    @staticmethod
    def _is_used_in_place(value: object) -> bool:
        cls = type(value)
        return cls is object or isinstance(value, nn.Module) or objects.is_infrastructure(cls.__module__)

    @staticmethod
    def _get_attributes(value: object) -> dict[str, object]:
        return objects.read_slots(value) | (objects.get_instance_dict(value) or {})

    def _find_regions(self) -> list[Tensor]:
        """A write to one argument must show in the others that overlap it, so they share a buffer."""
        if len(set(map(objects.get_storage_address, self.tensors))) == len(self.tensors):
            return self.tensors
        groups: list[list[Tensor]] = []
        stop = 0
        for tensor in sorted(self.tensors, key=Tensor.data_ptr):
            if not tensor.data_ptr() or not tensor.numel():
                continue
            if tensor.data_ptr() >= stop:
                groups.append([])
            groups[-1].append(tensor)
            stop = max(stop, _get_byte_range(tensor)[1])
        overlapping = {id(tensor): group for group in groups if len(group) > 1 for tensor in group}
        regions: list[Tensor] = []
        region_indices: dict[int, int] = {}
        for tensor in self.tensors:
            if (group := overlapping.get(id(tensor))) is None:
                regions.append(tensor)
                continue
            start = group[0].data_ptr() & -max(member.itemsize for member in group)
            if region_indices.setdefault(start, len(regions)) == len(regions):
                regions.append(_view_bytes(tensor, start, max(_get_byte_range(x)[1] for x in group)))
            self._views[id(tensor)] = region_indices[start], tensor.data_ptr() - start
            self._key.append(self._positions[id(tensor)])
        return regions

    def create_buffers(self) -> list[Tensor]:
        """Returns a copy of each region. An inference tensor could not be written outside that mode."""
        with torch.inference_mode(False), disable_torch_function():
            return [region.detach().clone() for region in self.regions]

    def copy_values(self, buffers: Sequence[Tensor]) -> dict[str, object]:
        """Returns a copy of the arguments whose tensors are `buffers`, or views of them."""
        buffer_by_id = {id(region): buffer for region, buffer in zip(self.regions, buffers)}
        copies: dict[int, object] = {}

        def create_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) in self._views:
                index, offset = self._views[id(tensor)]
                values = buffers[index][offset : offset + _get_byte_range(tensor)[1] - tensor.data_ptr()]
                buffer = values.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            else:
                buffer = buffer_by_id[id(tensor)]
            return buffer if type(tensor) is Tensor else buffer.as_subclass(type(tensor))

        def copy_value(value: Any) -> object:
            if id(value) in copies or id(value) not in self._copied_ids:
                return copies.get(id(value), value)
            cls: Any = type(value)
            base: Any = objects.find_native_base(cls)
            items = _get_items(value, base)
            result: object
            if isinstance(value, Tensor):
                with torch.inference_mode(False), disable_torch_function():
                    result = create_tensor(value)
            elif base is tuple:
                result = tuple.__new__(cls, [copy_value(item) for _, item in items])
            else:
                result = base.__new__(cls)
            copies[id(value)] = result
            if base in _DICT_BASES:
                for name, item in items:
                    base.__setitem__(result, name, copy_value(item))
            elif base in (list, collections.deque):
                options = {} if base is list else {"maxlen": value.maxlen}
                base.__init__(result, [copy_value(item) for _, item in items], **options)
            for name, item in objects.read_slots(value).items():
                objects.find_slots(cls)[name].__set__(result, copy_value(item))
            for name, item in (objects.get_instance_dict(value) or {}).items():
                objects.get_instance_dict(result)[name] = copy_value(item)  # type: ignore[index]
            return result

        return copy_value(self.values)  # type: ignore[return-value]
