"""Noise that is only a seed until a kernel needs its values."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fmkernels import backends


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
        """The address of the seed."""
        return self.seed.data_ptr()

    def get_device_seed(self) -> Tensor:
        """The seed as an int64 scalar on `device`."""
        return self.seed

    def replace_seed(self, seed: Tensor) -> "LazyNoise":
        return LazyNoise(seed, self.shape)

    def tensor(self) -> Tensor:
        """Generates the values, exactly as each op on the current backend sees them.

        Returns:
            An fp32 tensor with this shape and device.
        """
        return torch.ops.fmkernels.noise(self.get_device_seed(), self.shape, backends.forced_backend.name)

    def _reject_tensor_operation(self, *_: Any) -> NoReturn:
        raise TypeError(
            "LazyNoise holds only a seed, so it supports no indexing or arithmetic; "
            "call noise.tensor() to get its values"
        )

    __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _reject_tensor_operation
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = __getitem__

    def __repr__(self) -> str:
        return f"LazyNoise(shape={list(self.shape)}, device='{self.device}')"


class HostSeededNoise(LazyNoise):
    """Noise on a GPU whose seed is a CPU scalar. Kernels take the seed by value, so it needs no launch.

    It is a tensor and not an int so that torch.compile does not specialize on its value.
    """

    __slots__ = ("device",)
    device: torch.device

    def __init__(self, seed: Tensor, shape: torch.Size, device: torch.device) -> None:
        self.seed, self.shape, self.device = seed, shape, device

    def get_device_seed(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.seed.to(self.device, non_blocking=True)
        # Unlike a copy from pageable memory, a fill can be captured in a CUDA graph.
        return torch.empty((), dtype=torch.int64, device=self.device).fill_(self.seed)

    def replace_seed(self, seed: Tensor) -> LazyNoise:
        return HostSeededNoise(seed, self.shape, self.device)

    def __reduce__(self) -> tuple:
        """Saves the seed on `device`, so that torch.load's `map_location` moves the noise."""
        return LazyNoise, (self.get_device_seed(), self.shape)


class ReplicatedNoise(LazyNoise):
    """Noise for a DTensor. Every rank of `mesh` has the same seed."""

    __slots__ = ("mesh",)

    def __init__(self, seed: Tensor, shape: torch.Size, mesh: Any) -> None:
        self.seed, self.shape, self.mesh = seed, shape, mesh

    def __reduce__(self) -> tuple:
        """A device mesh is valid only in its own processes."""
        return LazyNoise, (self.seed, self.shape)
