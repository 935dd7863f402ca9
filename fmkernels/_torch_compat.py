"""Every private torch API that fmkernels uses, each with the reason that no public one serves."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import _autograd, _functorch
from torch._C._dynamo import guards
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# A dispatch mode must see each op, so a kernel launch has to go through the dispatcher while one is active.
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack

# FakeTensorMode's C++ implementation is not on that stack, and its tensors pass the guards of real ones.
_FAKE_KEY: Any = torch._C._parse_dispatch_key("Fake")
is_cpp_fake_mode_active = functools.partial(torch._C._dispatch_tls_is_dispatch_key_included, _FAKE_KEY)

# torch.func has no public test for an active transform, or for a tensor that one has wrapped.
is_functorch_active = torch._C._are_functorch_transforms_active
is_functorch_wrapper = _functorch.is_functorch_wrapped_tensor

# Batched gradients are plain tensors that have no storage, and data_ptr() raises on them.
has_storage = torch._C._has_storage

# A fake tensor has no memory. It may be wrapped, or implemented in C++, so isinstance does not detect it.
is_fake = fake_tensor.is_fake

# For a tensor of a plain type, these two take a tenth of is_fake's time. torch 2.11 has no C++ fake tensors.
is_cpp_fake = getattr(torch._C, "_is_fake_tensor", lambda tensor: False)
is_functional = torch._is_functional_tensor

PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# The tensor types that torch.compile and torch.export trace a plain tensor with.
TRACING_TENSOR_TYPES = (fake_tensor.FakeTensor, functional_tensor.FunctionalTensor)

# The type of a registered op has no public name.
OpOverload = torch._ops.OpOverload

# No public function fails a device-side assertion without synchronizing.
assert_async = torch._assert_async

# torch has no public module that traverses nested containers.
pytree = _pytree

# This computes P * (T - sum(P * T)) from (T, P, dim, dtype) in one pass, where public ops take three.
apply_softmax_jacobian = torch._softmax_backward_data

# Beta.sample and Gamma.sample take no generator.
sample_dirichlet = torch._sample_dirichlet


def is_forward_ad_active() -> bool:
    """Whether a dual level is open. The public unpack_dual tests one tensor, and takes a microsecond."""
    return forward_ad._current_level >= 0


def is_transform_active() -> bool:
    """Whether torch.func, forward-mode AD or torch.jit.trace is active. None can see into a kernel."""
    return is_functorch_active() or is_forward_ad_active() or torch.jit.is_tracing()


def is_tracing() -> bool:
    """Whether make_fx, torch.jit or a C++ fake mode is active. get_proxy_mode would import the compiler."""
    if get_dispatch_mode_count() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return True
    return torch.jit.is_tracing() or is_cpp_fake_mode_active()


def has_saved_tensors_hooks() -> bool:
    """Whether checkpointing or offloading is active. torch can push these hooks but not query them."""
    return _autograd._top_saved_tensors_default_hooks(False) is not None


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is autograd's all-zero gradient, which has a null data pointer."""
    return tensor._is_zerotensor()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs hooks of its own. torch can register them but not list them."""
    forward_hooks = module._forward_pre_hooks or module._forward_hooks
    return bool(forward_hooks or module._backward_pre_hooks or module._backward_hooks)


def get_version(tensor: Tensor) -> int:
    """The counter that in-place ops increment. torch can increment it publicly, but not read it."""
    return tensor._version


def unwrap_functorch(tensor: Tensor) -> Tensor:
    """The tensor inside all torch.func wrappers. The public debug_unwrap is documented for debuggers only."""
    while is_functorch_wrapper(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def make_tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Returns a predicate for distinct tensors with the same type, layout, dtype, requires_grad and keys.

    The dispatch keys include the thread's own, so it also fails under a transform or a tracer. One C call
    replaces six attribute reads for each tensor.
    """
    tensor_guards: Any = guards.TensorGuards  # torch's stub has the wrong signature.
    return tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def get_allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Inductor's empty_strided for the CPU or the current GPU, at a third of the public one's host time."""
    return getattr(guards, f"_empty_strided_{device.type}")


def mark_constant[Function: Callable](function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would import the compiler and so take a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def find_parallel_for() -> int | None:
    """The address of torch's stable C function `torch_parallel_for`, which has no Python binding."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def run_cpu_flash_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """(output, log-sum-exp). The public scaled_dot_product_attention discards the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)


def release_capture_pool(device_index: int, pool: tuple[int, int]) -> None:
    """Stops routing allocations to the pool of a failed CUDA graph capture, which torch 2.11 omits to do."""
    if torch.__version__ < "2.12":
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


# Reading the name of a pybind11 enum takes 10 microseconds.
_TRANSFORM_NAMES = {kind: name for name, kind in _functorch.TransformType.__members__.items()}


@mark_constant
def get_transform_names() -> tuple[str, ...]:
    """The active torch.func transforms, outermost first, such as "Jvp". No public API lists them."""
    return tuple([_TRANSFORM_NAMES[layer.key()] for layer in _functorch.get_interpreter_stack() or ()])


# Under a default device, each read of a tensor's attribute would otherwise call a Python function mode.
disable_torch_function = torch._C.DisableTorchFunction

type Operator = torch._ops.OpOverload


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that sees the same ops in and out of inference mode."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler.

    def run_operator(self, op: Operator, args: tuple, kwargs: dict) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: Operator, types: tuple[type, ...], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, key = kwargs or {}, torch.DispatchKey.CompositeImplicitAutograd
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if any(
            cls is not Tensor for cls in types
        ):  # A tensor subclass turns the op into ops on plain tensors.
            return NotImplemented
        if _is_composite(op):  # Autograd decomposes these ops, and inference mode bypasses autograd.
            with self:
                return op._op_dk(key, *args, **kwargs)
        return self.run_operator(op, args, kwargs)


@functools.cache
def _is_composite(op: Operator) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    keys = ("CPU", "CUDA", "CompositeExplicitAutograd")
    is_registered = torch._C._dispatch_has_kernel(op.name())
    return is_registered and has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, keys))


def get_written_operands(op: Operator, args: tuple, kwargs: dict) -> list[object]:
    """Returns the arguments whose elements `op` writes. Batch norm's schema omits its running statistics."""
    if torch.Tag.inplace_view in op.tags:
        return []
    parameters = op._schema.arguments
    values = dict(zip([parameter.name for parameter in parameters], args)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.is_write]
    if values.get("training"):
        names += ["running_mean", "running_var"]
    return [values.get(name) for name in names]


@contextlib.contextmanager
def dispatch_tensor_literals() -> Iterator[None]:
    """Makes torch.tensor(..., device=) and index lists copy to the device by an op that a mode can see."""
    was_enabled = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(was_enabled)


def set_compiler_stance(
    stance: Literal["force_eager", "eager_on_recompile"],
) -> contextlib.AbstractContextManager[object]:
    """torch.compiler.set_stance, which would import the compiler into a process that does not use it."""
    return torch.compiler.set_stance(stance) if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def simulate_stream_capture() -> contextlib.AbstractContextManager[None]:
    """Makes torch.cuda.is_current_stream_capturing true in this thread, as code may branch on it."""
    thread_id, name = threading.get_ident(), "_cuda_isCurrentStreamCapturing"
    is_capturing = getattr(torch.cuda.graphs, name)
    return _replace_attribute(
        torch.cuda.graphs, name, lambda: threading.get_ident() == thread_id or is_capturing()
    )


def is_default_device_set() -> bool:
    """Whether a default device is set. torch.get_default_device returns the CPU for both it and none."""
    return _device.CURRENT_DEVICE is not None


def call_below_transform[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Calls `function` outside the only active torch.func transform, on the tensors inside its wrappers.

    A registered op does this publicly, but takes about 100 microseconds for it.
    """
    unwrapped = [unwrap_functorch(x) if isinstance(x, Tensor) else x for x in arguments]
    interpreter = _functorch.pop_dynamic_layer_stack()
    try:
        return function(*unwrapped)
    finally:
        _functorch.push_dynamic_layer_stack(interpreter)


def get_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The mutable dict of a module's own buffers. Assigning an attribute would run registration hooks."""
    return module._buffers


global_state_lock = threading.RLock()
"""Guards changes of torch's process-wide state, which overlapping threads would restore out of order."""


@contextlib.contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    with global_state_lock:
        original = vars(owner).get(name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            if original is None:
                delattr(owner, name)  # The attribute was inherited.
            else:
                setattr(owner, name, original)


@contextlib.contextmanager
def hook_all_modules(hook: Callable[[torch.nn.Module, tuple], None]) -> Iterator[None]:
    """Registers a global forward pre-hook, without the warning that a compiled module gives for one."""
    module = torch.nn.modules.module
    with (
        module.register_module_forward_pre_hook(hook),
        _replace_attribute(module, "_has_any_global_hook", bool),
    ):
        yield


@contextlib.contextmanager
def intercept_checkpoints(wrap: Callable[[Callable, bool], Callable]) -> Iterator[None]:
    """Makes activation checkpoints recompute `wrap(function, is_reentrant)`. torch has no hook for them.

    Without gradients a checkpoint then only calls its function. torch would pass the inputs to an autograd
    function that has no forward-mode derivative.
    """
    from torch.utils import checkpoint

    name = "_checkpoint_without_reentrant_generator"
    name = f"{name}_impl" if hasattr(checkpoint, f"{name}_impl") else name
    start_non_reentrant, run_reentrant = getattr(checkpoint, name), checkpoint.CheckpointFunction.apply

    def start(function: Callable, /, *args: object, **kwargs: object) -> Iterator[None]:
        function = wrap(function, False)
        return start_non_reentrant(function, *args, **kwargs) if torch.is_grad_enabled() else iter([None])

    def run(function: Callable, preserve_rng_state: bool, *args: object) -> object:
        function = wrap(function, True)
        return (
            run_reentrant(function, preserve_rng_state, *args) if torch.is_grad_enabled() else function(*args)
        )

    with (
        _replace_attribute(checkpoint, name, start),
        _replace_attribute(checkpoint.CheckpointFunction, "apply", run),
    ):
        yield
