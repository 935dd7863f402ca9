"""Keeps on the device each constant that a solve copies from the host, which a capture cannot do."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from fmkernels._torch_compat import Operator, OperatorMode, dispatch_tensor_literals
from fmkernels.sampling.graphs.objects import describe_host_tensor

aten = torch.ops.aten

INDEX_OPS = (aten.index.Tensor, aten._unsafe_index.Tensor)
INDEX_PUT_OPS = (aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def is_masked_fill(op: Operator, args: tuple, is_on_device: Callable[[Tensor], bool]) -> bool:
    """Whether `op` is `x[mask] = number`, which torch runs as a masked_fill that copies nothing."""
    if op not in INDEX_PUT_OPS or any(args[3:4]):  # The fourth argument is `accumulate`.
        return False
    indices = [index for index in args[1] if index is not None]
    is_number = args[2].numel() == 1 and not is_on_device(args[2])
    return is_number and len(indices) == 1 and is_mask(indices[0]) and is_on_device(indices[0])


def replace_host_operands(
    op: Operator, args: tuple, kwargs: dict, upload: Callable[[Tensor, torch.device], Tensor]
) -> tuple:
    """Returns `args`, with the result of `upload` in place of each tensor that `op` copies to a device."""
    if op is aten._to_copy.default:
        device = kwargs.get("device") or args[0].device
    elif op is aten.copy_.default or op in INDEX_OPS or op in INDEX_PUT_OPS:
        device = args[0].device
    else:
        return args
    if device.type == "cpu" or is_masked_fill(op, args, lambda tensor: not tensor.is_cpu):
        return args

    def replace_operand(operand: object) -> object:
        if isinstance(operand, Sequence):
            return [replace_operand(index) for entry in operand for index in _expand_host_mask(entry)]
        return upload(operand, device) if isinstance(operand, Tensor) and operand.is_cpu else operand

    return tuple(map(replace_operand, args))


def _expand_host_mask(index: Tensor | None) -> Sequence[Tensor | None]:
    """A mask on the device would synchronize, so the host finds the indices that it selects."""
    is_host_mask = index is not None and is_mask(index) and index.is_cpu and index.ndim
    return index.nonzero(as_tuple=True) if index is not None and is_host_mask else [index]


class HostConstants(OperatorMode):
    """Holds device copies of host tensors by value. While it is active, ops read those copies."""

    def __init__(self) -> None:
        super().__init__()
        self._device_copies: dict[Hashable, Tensor] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """The guards of compiled models and of fmkernels' plans pass, so the warm-up's kernels run."""
        return True

    def add_constant(self, tensor: Tensor, device: torch.device) -> Tensor:
        key = describe_host_tensor(tensor)
        if key not in self._device_copies:
            self._device_copies[key] = tensor.to(device)
        return self._device_copies[key]

    def _get_constant(self, tensor: Tensor, device: torch.device) -> Tensor:
        if (device_copy := self._device_copies.get(describe_host_tensor(tensor))) is None:
            raise RuntimeError(
                f"the model copies other values from the host in each solve (shape {list(tensor.shape)}), "
                "and a replay would reuse the first"
            )
        return device_copy

    def run_operator(self, op: Operator, args: tuple, kwargs: dict) -> object:
        if op is aten._pin_memory.default:  # A capture cannot allocate pinned memory, and no copy needs it.
            return args[0].clone()
        return op(*replace_host_operands(op, args, kwargs, self._get_constant), **kwargs)

    @contextlib.contextmanager
    def substitute(self) -> Iterator[None]:
        """Without constants it enters no mode, so the capture records exactly the ops of an eager solve."""
        with contextlib.ExitStack() as stack:
            if self._device_copies:
                stack.enter_context(dispatch_tensor_literals())
                stack.enter_context(self)
            yield
