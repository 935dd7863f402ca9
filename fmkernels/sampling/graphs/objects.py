"""Classifies Python objects by where they keep their state, and reads that state without running hooks."""

import collections
import contextvars
import functools
import threading
import types
import weakref
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from fmkernels._torch_compat import has_storage

MAX_HOST_BYTES = 64 << 20
"""The size limit of a CPU tensor or a NumPy array that a solve reads, since each call compares its values."""

SCALAR_TYPES = frozenset({str, bytes, int, bool, type(None), torch.dtype, torch.device, torch.Size, range})
SEQUENCE_TYPES = (list, tuple, set, frozenset, collections.deque)

WRAPPER_TYPES: tuple[type, ...] = (
    functools.partial,
    types.MethodType,
    types.CellType,
    types.MappingProxyType,
    property,
    staticmethod,
    classmethod,
    slice,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
"""Built-in types whose state is a few references, which `gc.get_referents` lists."""

REFERENCE_GETTERS = {
    weakref.ReferenceType: lambda reference: reference(),
    contextvars.ContextVar: lambda variable: variable.get(None),
    threading.local: vars,
}
"""Built-in types that hold one reference, which the garbage collector does not list."""

# The objects of these modules change all the time, and do not affect the values that a model computes.
_INFRASTRUCTURE_MODULES = (
    *("logging.", "threading.", "queue.", "asyncio.", "concurrent.", "multiprocessing.", "sys.", "warnings."),
    *(
        "typing.",
        "_abc.",
        "triton.",
    ),
    *("torch.cuda.", "torch.distributed.distributed_c10d.", "torch.distributed.device_mesh."),
    "fmkernels.sampling.graphs.",
)

_IMMUTABLE_TYPE_FLAG = 1 << 8


def is_infrastructure(module_name: object) -> bool:
    """The private subpackages of torch, such as its compiler, are infrastructure too."""
    package, _, submodule = str(module_name).partition(".")
    is_torch_internal = package == "torch" and submodule.startswith("_")
    return is_torch_internal or f"{module_name}.".startswith(_INFRASTRUCTURE_MODULES)


@functools.lru_cache(maxsize=4096)
def find_native_base(cls: type) -> type:
    """Returns the first base of `cls` that is written in C. It is `object` for a pure Python class."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE_FLAG
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        or "_pybind11_conduit_v1_" in vars(base)
    )


@functools.lru_cache(maxsize=4096)
def find_slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    """Returns the descriptors of the attributes that instances of `cls` keep outside their `__dict__`."""
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base) or base is collections.defaultdict]
    members = (member for base in bases for member in vars(base).values())
    return {member.__name__: member for member in members if type(member) is types.MemberDescriptorType}


def read_slots(value: object) -> dict[str, object]:
    cls: type = type(value)
    slots = {}
    for name, member in find_slots(cls).items():
        try:
            slots[name] = member.__get__(value)
        except AttributeError:  # The slot is not assigned.
            continue
    return slots


def get_instance_dict(value: object) -> dict[str, object] | None:
    """Returns the `__dict__` of `value`, if it has one. A class's `__getattr__` does not run."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def describe_scalar(value: object) -> Hashable | None:
    """Returns a key for an immutable value that holds no reference, and None for any other value."""
    cls: type = type(value)
    if cls in SCALAR_TYPES:
        return cls, value
    if cls in (float, complex) or issubclass(cls, np.generic):
        return cls.__name__, repr(value)  # Unlike ==, this matches NaN and distinguishes -0.0.
    return None


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is an address, a shape and strides. Sparse, nested and wrapper tensors are not."""
    return has_storage(tensor) and not (tensor.is_nested or hasattr(tensor, "__tensor_flatten__"))


def get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def describe_host_tensor(tensor: Tensor) -> Hashable:
    """Returns a key for the layout and the values of a dense CPU tensor."""
    values = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.dtype, tensor.shape, tensor.stride(), values.view(torch.uint8).numpy().tobytes()


class Identity:
    """A key that compares by identity. It keeps the object alive, so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value
