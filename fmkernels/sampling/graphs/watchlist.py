"""Detects a change to any of thousands of objects with a few loops that run in C."""

import gc
import itertools
import operator
from collections.abc import Callable, Collection, Hashable

from torch import Tensor

TENSOR_GETTERS: tuple[Callable[[Tensor], Hashable], ...] = (
    Tensor.data_ptr,
    Tensor.stride,
    operator.attrgetter("shape", "dtype", "requires_grad"),
)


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
        self._empty = [value for value in (*self.dicts, *self.sequences) if _is_empty(value)]
        self.dicts, self.sequences = (
            list(itertools.filterfalse(_is_empty, values)) for values in (self.dicts, self.sequences)
        )
        self.objects += [*self.dicts, *self.sequences]
        self.sized += [*self.dicts, *self.sequences]
        self._references, self._values = self._read_references(), self._read_values()

    def has_changed(self) -> bool:
        references = self._read_references()
        return (
            any(self._empty)
            or len(references) != len(self._references)
            or any(map(operator.is_not, references, self._references))
            or self._read_values() != self._values
        )

    def _read_references(self) -> list[object]:
        references = gc.get_referents(*self.objects)
        references += map(dict.get, self.namespaces, self.names)
        for read in self.reference_readers:
            references += read()
        return references

    def _read_values(self) -> list[list[object]]:
        return [
            list(map(len, self.sized)),
            list(map(list, self.dicts)),  # The referents of a dict do not include its string keys.
            list(map(operator.call, self.value_readers)),
            *[list(map(getter, self.tensors)) for getter in TENSOR_GETTERS],
        ]


def _is_empty(value: Collection[object]) -> bool:
    return len(value) == 0
