"""Detects a change to any of thousands of objects with a few loops that run in C."""

import ctypes
import gc
import operator
from collections.abc import Callable, Collection, Hashable

import torch
from torch import Tensor

from fmkernels._torch_compat import make_tensor_guard


def _read_addresses(values: tuple[object, ...]) -> bytes:
    """Returns the ids of `values`. Comparing them is several times as fast as a loop of `is`."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, tuple.__itemsize__ * len(values))


class Watchlist:
    """Fill the lists, call `record_state`, and then call `has_changed` any number of times."""

    def __init__(self) -> None:
        self.objects: list[object] = []  # What each references must stay the same.
        self.dicts: list[dict] = []
        self.sequences: list[Collection[object]] = []
        self.namespaces: list[dict] = []  # Only the entry of each that is in `names` is watched.
        self.names: list[str] = []
        self.sized: list[Collection[object]] = []  # Only the length of each is watched.
        self.tensors: list[Tensor] = []
        self.reference_readers: list[Callable[[], list[object]]] = []
        self.value_readers: list[Callable[[], Hashable]] = []

    def record_state(self) -> None:
        self._empty = [value for value in (*self.dicts, *self.sequences) if not len(value)]
        self.dicts, self.sequences = list(filter(len, self.dicts)), list(filter(len, self.sequences))
        self.objects += [*self.dicts, *self.sequences]
        self.sized += [*self.dicts, *self.sequences]
        self._references = self._read_references()  # They stay alive, so no other object can take their ids.
        self._addresses, self._values = _read_addresses(self._references), self._read_values()
        with torch.inference_mode(False):  # The guard also compares the thread's dispatch keys.
            self._check_tensors = make_tensor_guard(*self.tensors)

    def has_changed(self) -> bool:
        if any(self._empty) or _read_addresses(self._read_references()) != self._addresses:
            return True
        with torch.inference_mode(False):
            return not self._check_tensors(*self.tensors) or self._read_values() != self._values

    def _read_references(self) -> tuple[object, ...]:
        references = gc.get_referents(*self.objects)
        references += map(dict.get, self.namespaces, self.names)
        for keys in self.dicts:  # The referents of a dict do not include its string keys.
            references += keys
        for read in self.reference_readers:
            references += read()
        return tuple(references)

    def _read_values(self) -> list[Hashable]:
        return [
            *map(len, self.sized),
            *map(Tensor.data_ptr, self.tensors),
            *map(operator.call, self.value_readers),
        ]
