"""A reference to memory-mapped data, which a pickle holds in place of the data."""

import contextlib
import mmap
import os
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fmkernels.coupling.semidiscrete import dataset


@dataclass
class MappedFile:
    """An array's location in a file.

    Attributes:
        checksum: The fingerprint of the array's values.
        verified_status: The file's inode, size and modification time when it last had that checksum.
    """

    path: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    checksum: int
    verified_status: tuple[int, int, int] | None = None

    def read_status(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def open_points(self) -> Tensor:
        """Maps the array. It reads the values only if the file has been touched since it was verified."""
        try:
            status = self.read_status()
            buffer = np.memmap(self.path, mode="r")
            points = dataset.convert_array(
                np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)
            )
            if status != self.verified_status:
                if dataset.compute_fingerprint(dataset.hash_points(points), None, None) != self.checksum:
                    raise ValueError("its values have changed")
                self.verified_status = status
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"the coupling's data is memory-mapped from {self.path}, which no longer holds it ({error}). "
                "Restore the file. To move a fit without the file's path, save its state_dict()."
            ) from error
        return points

    def holds_data(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            if self.read_status() != self.verified_status:
                self.open_points()
            return True
        return False


def find_mapped_file(data: object, point_hashes: Tensor) -> MappedFile | None:
    """Returns the location of `data` if it is a view of a `numpy.memmap` of a named file."""
    if not isinstance(data, np.ndarray):
        return None
    root = data
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    offset = root.offset + data.ctypes.data - root.ctypes.data
    checksum = dataset.compute_fingerprint(point_hashes, None, None)
    file = MappedFile(os.fspath(root.filename), data.dtype, offset, data.shape, data.strides, checksum)
    if root.mode != "c":  # A copy-on-write array may differ from its file.
        with contextlib.suppress(OSError):
            file.verified_status = file.read_status()
    return file
