"""Watches the torch ops of one eager solve, to find what a CUDA graph of it could not do."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fmkernels import _torch_compat
from fmkernels._torch_compat import Operator, OperatorMode
from fmkernels.sampling.graphs import host_constants
from fmkernels.sampling.graphs.executed_code import is_library
from fmkernels.sampling.graphs.objects import MAX_HOST_BYTES, get_storage_address, is_dense

aten = torch.ops.aten

_SYNCHRONIZES = "synchronizes with the host"
_HOST_READS = (Tensor.cpu, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
_LITERAL_FUNCTIONS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# These ops read a status code, or a tensor argument at this index, on the host. torch does not tag them.
_HOST_ARGUMENT_INDICES = {
    aten._linalg_check_errors.default: 0,
    aten._linalg_svd.default: 0,
    aten._linalg_eigh.default: 0,
    aten.linalg_eig.default: 0,
    aten.masked_fill.Tensor: 2,
    aten.masked_fill_.Tensor: 2,
    aten.index_fill.int_Tensor: 3,
    aten.index_fill_.int_Tensor: 3,
}


def _find_tensors(values: object) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in _find_tensors(value)]
    return [values] if isinstance(values, Tensor) and is_dense(values) else []


def _find_calling_frames() -> tuple[FrameType, FrameType]:
    """Returns the innermost frame outside torch and this package, and the innermost frame of the model."""
    frame, frames = sys._getframe(), []
    while frame.f_back and is_library(frame.f_globals):
        name = frame.f_globals["__name__"]
        if name.startswith("fmkernels.") and not name.startswith((f"{__package__}.", _torch_compat.__name__)):
            frames.append(frame)
        frame = frame.f_back
    return frames[0] if frames else frame, frame


class SolveMonitor(OperatorMode):
    """Use `watch`. It undoes the solve's writes to tensors and generators that existed before.

    Args:
        device: That of the solve.
        device_addresses: On the CPU, the storages that would be on a GPU. So would all that is computed from
            them, and each tensor whose device is passed as a variable.

    Attributes:
        fault: The file, line and description of the first operation that a capture cannot record.
        constants: The values that the solve copied from the host.
        external_tensors: A tensor of each storage that the solve used and did not create, by address.
        written_addresses: The addresses of those that it wrote.
    """

    def __init__(self, device: torch.device, device_addresses: Collection[int]) -> None:
        super().__init__()
        self._is_simulated, self._device_addresses = device.type == "cpu", device_addresses
        self.fault: str | None = None
        self.constants = host_constants.HostConstants()
        self.external_tensors: dict[int, Tensor] = {}
        self.written_addresses: set[int] = set()
        self._created_on_device: dict[int, bool] = {}
        self._saved_tensors: dict[object, tuple[Tensor, Tensor]] = {}
        self._saved_generators: dict[torch.Generator, Tensor] = {}
        self._is_host_read_exempt = False
        self._targets_device = False

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        try:
            with _torch_compat.dispatch_tensor_literals(), self, _FunctionMode(self._run_function):
                yield
        finally:
            with torch.inference_mode():
                for tensor, values in reversed(self._saved_tensors.values()):
                    tensor.copy_(values)
            for generator, state in reversed(self._saved_generators.items()):
                generator.set_state(state)
            self._saved_tensors.clear()

    def report_fault(self, description: str) -> None:
        caller, user_frame = _find_calling_frames()
        # On the CPU, fmkernels reads values that it does not read on a GPU.
        if self.fault is None and not (self._is_simulated and caller is not user_frame):
            code = user_frame.f_code
            self.fault = f"{code.co_filename}:{user_frame.f_lineno}: {code.co_qualname} {description}"

    def _is_on_device(self, tensor: Tensor) -> bool:
        if not self._is_simulated:
            return not tensor.is_cpu
        address = get_storage_address(tensor)
        return self._created_on_device.get(address, address in self._device_addresses)

    def _add_inputs(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if (address := get_storage_address(tensor)) and address not in self._created_on_device:
                self.external_tensors.setdefault(address, tensor)

    def _find_target(self, function: Callable[..., object], args: tuple, kwargs: dict) -> bool | None:
        """Returns whether `function` is told to put its result on the device, or None if it is not told."""
        target = kwargs.get("device")
        if target is None and function in (Tensor.to, Tensor.type_as, Tensor.new_tensor):
            target = args[0] if function is Tensor.new_tensor else next(iter(args[1:]), None)
        if isinstance(target, Tensor) and is_dense(target):
            return self._is_on_device(target)
        if isinstance(target, str):  # A variable that is "cpu" here would be "cuda" on a GPU.
            return target not in _find_calling_frames()[0].f_code.co_consts
        return True if isinstance(target, torch.device) else None

    def _run_function(self, function: Callable[..., object], args: tuple, kwargs: dict) -> object:
        """Sees what does not reach the dispatcher, such as `tolist`, and each transfer on the CPU."""
        target = self._find_target(function, args, kwargs) if self._is_simulated else None
        if function in _HOST_READS or (function is Tensor.to and target is False):
            read_tensors = _find_tensors(args[:1])
        else:
            literals = [x for x in args if isinstance(x, (list, tuple)) and function in _LITERAL_FUNCTIONS]
            read_tensors = _find_tensors(literals)
        self._add_inputs(read_tensors)
        if any(map(self._is_on_device, read_tensors)):
            self.report_fault(f"{_SYNCHRONIZES} in {function.__name__}")
        # The CPU's one_hot checks its values on the host. Given num_classes, a GPU's does not.
        self._is_host_read_exempt = function is F.one_hot and len(args) + len(kwargs) > 1
        self._targets_device = bool(target) or (target is None and self._has_default_device(args))
        try:
            result = function(*args, **kwargs)
            if target and not all(map(self._is_on_device, _find_tensors([result]))):
                return result.clone() if isinstance(result, Tensor) else result
            return result
        finally:
            self._is_host_read_exempt = self._targets_device = False

    def _has_default_device(self, args: tuple) -> bool:
        return self._is_simulated and _torch_compat.is_default_device_set() and not _find_tensors(args)

    def run_operator(self, op: Operator, args: tuple, kwargs: dict) -> object:
        inputs = [] if op is aten.lift_fresh.default else _find_tensors([*args, *kwargs.values()])
        input_addresses, has_device_input = (
            set(map(get_storage_address, inputs)),
            any(map(self._is_on_device, inputs)),
        )
        self._add_inputs(inputs)
        self._save_written_operands(op, args, kwargs)
        if has_device_input and not self._is_host_read_exempt and self._synchronizes(op, args, kwargs):
            self.report_fault(f"{_SYNCHRONIZES} in {op}")
        result = op(*host_constants.replace_host_operands(op, args, kwargs, self._add_constant), **kwargs)
        outputs = _find_tensors(result)
        for address in set(map(get_storage_address, outputs)) - input_addresses:
            self._created_on_device[address] = has_device_input or self._targets_device
        if torch.Tag.nondeterministic_seeded in op.tags and outputs and not self._is_on_device(outputs[0]):
            self.report_fault(f"draws random numbers on the host in {op}")
        return result

    def _synchronizes(self, op: Operator, args: tuple, kwargs: dict) -> bool:
        if op in host_constants.INDEX_OPS or op in host_constants.INDEX_PUT_OPS:
            has_mask = any(host_constants.is_mask(index) and self._is_on_device(index) for index in args[1])
            return has_mask and not host_constants.is_masked_fill(op, args, self._is_on_device)
        if op in _HOST_ARGUMENT_INDICES:
            return self._is_on_device(args[_HOST_ARGUMENT_INDICES[op]])
        if not self._is_simulated and op in (aten._to_copy.default, aten.copy_.default):
            return (kwargs.get("device") or args[0].device).type == "cpu"
        has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
        return has_dynamic_shape or torch.Tag.data_dependent_output in op.tags

    def _add_constant(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.nbytes > MAX_HOST_BYTES:
            self.report_fault(f"copies {tensor.nbytes} bytes from the host; the limit is {MAX_HOST_BYTES}")
            return tensor
        return self.constants.add_constant(tensor, device)

    def _save_written_operands(self, op: Operator, args: tuple, kwargs: dict) -> None:
        if (generator := kwargs.get("generator")) is not None and generator not in self._saved_generators:
            self._saved_generators[generator] = generator.get_state()
        for tensor in _find_tensors(_torch_compat.get_written_operands(op, args, kwargs)):
            if (address := get_storage_address(tensor)) and address not in self._created_on_device:
                self.written_addresses.add(address)
                if (key := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in self._saved_tensors:
                    self._saved_tensors[key] = tensor.detach(), tensor.clone()


class _FunctionMode(TorchFunctionMode):
    def __init__(self, run_function: Callable[[Callable[..., object], tuple, dict], object]) -> None:
        self._run_function = run_function

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self._run_function(func, args, kwargs or {})
