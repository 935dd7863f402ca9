"""The types that define a benchmark suite: a module of `bench.cases` with lists named CASES and TARGETS."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from bench import cases

if TYPE_CHECKING:
    import torch

OURS = "ours"  # The name of the fmkernels implementation in every workload.
COPY = "a plain copy"  # A baseline for targets only: a copy that moves `Workload.bytes_moved` bytes.


@dataclass
class Workload:
    """Implementations of one operation, bound to shared inputs.

    Attributes:
        implementations: a callable without arguments for OURS and for each baseline. A baseline is
            skipped if it is absent, or if it raises ModuleNotFoundError.
        check_result: takes an implementation's name and its first result, and asserts that it is correct.
        bytes_moved: the minimum that the operation reads and writes; 0 if it is not bandwidth-bound.
    """

    implementations: dict[str, Callable[[], Any]]
    check_result: Callable[[str, Any], None]
    bytes_moved: int = 0


@dataclass
class Case:
    """One operation at one size.

    Attributes:
        baselines: the names of the implementations that OURS is compared with.
        build: creates the workload on a device. It is called only if the case is selected, so it should
            do all allocation and all optional imports. ModuleNotFoundError skips the case.
        device_types: the device types that the case runs on.
    """

    operation: str
    size: str
    baselines: Sequence[str]
    build: Callable[["torch.device"], Workload]
    device_types: Sequence[str] = ("cpu", "cuda")

    @property
    def label(self) -> str:
        return f"{self.operation} | {self.size}"


@dataclass
class Target:
    """The required speedup over the fastest of `baselines`, as a geometric mean over `sizes`.

    Attributes:
        metric: "wall" is elapsed time per call. "gpu" is the summed duration of a call's GPU kernels.
            "peak_bytes" is peak memory: `speedup` is then the smallest baseline's peak divided by ours.
    """

    operation: str
    sizes: Sequence[str]
    baselines: Sequence[str]
    speedup: float
    device_type: str = "cpu"
    metric: Literal["wall", "gpu", "peak_bytes"] = "wall"


def list_suites() -> list[str]:
    """Returns the names of the modules in `bench.cases`, without importing them."""
    return [module.name for module in pkgutil.iter_modules(cases.__path__)]
