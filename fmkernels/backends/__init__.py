"""The three backends that run a program, and the choice between them."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import torch

from fmkernels._torch_compat import PLAIN_TENSOR_TYPES, TRACING_TENSOR_TYPES, mark_constant
from fmkernels.backends.cpu import library
from fmkernels.backends.fallback import warn_of_fallback

BACKEND_NAMES = ("reference", "cpu", "triton")
_CPU = torch.device("cpu")
_DEFAULT_BACKENDS = {"cpu": "cpu", "cuda": "triton"}
_KERNEL_TENSOR_TYPES = PLAIN_TENSOR_TYPES + TRACING_TENSOR_TYPES


class _ForcedBackend(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None  # An instance attribute, since torch.compile guards those.


forced_backend = _ForcedBackend()


def get_forced_backend() -> str | None:
    """The backend that `use_backend` has forced in this thread, if any."""
    return forced_backend.name


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces one backend in this thread.

    Args:
        name: `"reference"`, `"cpu"` or `"triton"`. None restores the automatic choice.

    Returns:
        A context manager, which restores the previous choice on exit.

    Raises:
        ValueError: If `name` is not a backend.
        RuntimeError: If the backend's kernel cannot run the device, dtype, size or tensor type of an op that
            is called inside the context.

    >>> with fm.use_backend("reference"):
    ...     fm.target_velocity(torch.ones(2), torch.full((2,), 5.0), 0.25)
    tensor([4., 4.])
    """
    if name is not None and name not in BACKEND_NAMES:
        raise ValueError(f"name must be one of {', '.join(map(repr, BACKEND_NAMES))}; got {name!r}")
    previous, forced_backend.name = forced_backend.name, name
    try:
        yield
    finally:
        forced_backend.name = previous


@functools.cache
def _load_triton() -> bool:
    """Whether Triton imports and builds its GPU driver. If it does not, this warns once."""
    try:
        import triton

        if not triton.knobs.runtime.interpret:
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # The driver's build raises RuntimeError, CalledProcessError and others.
        fix = "run `pip install triton`, and install a C compiler and the Python headers"
        warn_of_fallback("Triton", "GPU", error, fix)
        return False
    return True


@mark_constant
def _get_unsupported_reason(name: str, device_type: str) -> str | None:
    if name == "cpu":
        if device_type != "cpu":
            return f"{device_type} tensors"
        return None if library.load() else "without its native library"
    if device_type == "cuda" or (device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None if _load_triton() else "without a working Triton"
    return f"{device_type} tensors (CPU tensors need TRITON_INTERPRET=1)"


def is_tensor_subclass(value: object) -> bool:
    """Whether `value` is a tensor such as a DTensor, whose own ops must run in place of a kernel."""
    return isinstance(value, torch.Tensor) and type(value) not in _KERNEL_TENSOR_TYPES


def select_backend(
    device: torch.device,
    *operands: object,
    unsupported_reason: str | None = None,
    kernels: tuple[str, ...] = ("cpu", "triton"),
) -> str:
    """Returns the backend whose kernel runs an op on `device`, or "reference" if torch ops must run it.

    Args:
        device: The device of the op's tensors.
        *operands: The op's arguments. A tensor subclass among them rules out the kernels.
        unsupported_reason: Whatever else rules out the kernels, such as "float64". It completes the sentence
            "the backend cannot run ...".
        kernels: The backends that have a kernel for this op. Any other backend implements it with torch ops.

    Raises:
        RuntimeError: If `use_backend` has forced a backend whose kernel cannot run these operands.
    """
    name = forced_backend.name or _DEFAULT_BACKENDS.get(device.type, "reference")
    if name not in kernels:
        return "reference"
    for operand in operands:
        if is_tensor_subclass(operand):
            unsupported_reason = f"a {type(operand).__name__}"
    if not (reason := unsupported_reason or _get_unsupported_reason(name, device.type)):
        return name
    if forced_backend.name:
        raise RuntimeError(f"the {name!r} backend, forced by use_backend, cannot run {reason}")
    return "reference"


def should_use_triton(tensor: torch.Tensor, unsupported_reason: str | None = None) -> bool:
    """`select_backend` for an op whose only kernel is a Triton kernel that computes in fp32."""
    reason = "float64" if tensor.dtype == torch.float64 else unsupported_reason
    return select_backend(tensor.device, tensor, unsupported_reason=reason, kernels=("triton",)) == "triton"


def should_use_native_library() -> bool:
    """`select_backend` for an op that runs in the native library for tensors of every device."""
    if forced_backend.name == "triton":
        with use_backend("cpu"):
            return should_use_native_library()
    return select_backend(_CPU) == "cpu"
