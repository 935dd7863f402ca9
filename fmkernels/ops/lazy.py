"""Noise that is only a seed until a kernel needs its values."""

from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from fmkernels import backends

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class LazyNoise:
    """Standard normal noise of a given shape. `lazy_noise` creates it, and any op takes it as a tensor.

    It supports no indexing or arithmetic of its own: call `tensor()` for those.

    >>> fm.lazy_noise(torch.empty(2, 3))
    LazyNoise(shape=[2, 3], device='cpu')
    """

    __slots__ = ("seed", "shape")
    dtype = torch.float32
    requires_grad = False

    def __init__(self, seed: Tensor, shape: torch.Size) -> None:
        self.seed = seed
        self.shape = shape

    @property
    def device(self) -> torch.device:
        return self.seed.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def data_ptr(self) -> int:
        """Returns the address of the seed, which is what a kernel reads."""
        return self.seed.data_ptr()

    def tensor(self) -> Tensor:
        """Generates the values, exactly as each op on the current backend sees them.

        Returns:
            An fp32 tensor with this shape and device.
        """
        return torch.ops.fmkernels.noise(self.seed, self.shape, backends.forced_backend.name)

    def _reject_tensor_operation(self, *_: object) -> NoReturn:
        raise TypeError(
            "LazyNoise holds only a seed, so it supports no indexing or arithmetic; "
            "call noise.tensor() to get its values"
        )

    __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _reject_tensor_operation
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = __getitem__

    def __repr__(self) -> str:
        return f"LazyNoise(shape={list(self.shape)}, device='{self.device}')"


class ReplicatedNoise(LazyNoise):
    """Noise for a DTensor. Every rank of `mesh` has the same seed."""

    __slots__ = ("mesh",)

    def __init__(self, seed: Tensor, shape: torch.Size, mesh: "DeviceMesh") -> None:
        self.seed, self.shape, self.mesh = seed, shape, mesh

    def __reduce__(self) -> tuple:
        """A device mesh is valid only in its own processes."""
        return LazyNoise, (self.seed, self.shape)


type Field = Tensor | LazyNoise
"""A full-size operand of a program."""
