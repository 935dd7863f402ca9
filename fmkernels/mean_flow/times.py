"""Draws and validates MeanFlow's pairs of times (r, t), of which r is the one closer to the data."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fmkernels.mean_flow.model_jvp import Partition, is_capturing
from fmkernels.model import to_batch_times
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.training.times import sample_time


def check_euclidean_path(path: Path) -> None:
    check_path(path)
    if path.manifold is not None:
        raise ValueError(f"path must be in Euclidean space, where velocities can be averaged; got {path}")


def _validate_time(name: str, value: Tensor | float, data: Tensor) -> Tensor:
    times = to_batch_times(name, value, data)
    if times.shape not in ((1,), data.shape[:1]):
        raise ValueError(
            f"{name} must have shape [] or [{len(data)}], one per sample; got {list(times.shape)}"
        )
    if times.device != data.device:
        raise ValueError(f"{name} is on device {times.device}, but data is on {data.device}")
    validation.check_time_range(name, value)
    return times.expand(data.shape[:1]).contiguous()


def validate_time_pair(
    r: Tensor | float, t: Tensor | float, data: Tensor, path: Path
) -> tuple[Tensor, Tensor]:
    """Returns r and t as [B] tensors. Their order is checked if the host can read them."""
    times = _validate_time("r", r, data), _validate_time("t", t, data)
    if can_read_values(r, t):
        is_misordered = r > t if path.is_reversed else r < t
        if is_misordered.any() if isinstance(is_misordered, Tensor) else is_misordered:
            raise ValueError(
                f"r must be at least as close to the data as t, so {path} requires "
                f"{'r <= t' if path.is_reversed else 'r >= t'}. Swap r and t, or pass path.reversed()."
            )
    return times


def sort_times(first: Tensor, second: Tensor, path: Path) -> tuple[Tensor, Tensor]:
    """Returns (r, t)."""
    earlier, later = torch.minimum(first, second), torch.maximum(first, second)
    return (earlier, later) if path.is_reversed else (later, earlier)


def _can_vary_model_calls(device: torch.device, generator: torch.Generator | None) -> bool:
    """Whether a random number from the host may decide which model calls are made.

    All ranks must make the same calls, since those of a distributed model communicate.
    """
    if torch.compiler.is_compiling() or is_capturing(device):
        return False
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return not is_distributed and (generator is None or generator.device.type == "cpu")


def sample_partition(
    batch_size: int, equal_probability: float, device: torch.device, generator: torch.Generator | None
) -> tuple[Partition, Tensor]:
    """Draws the samples that get r != t, as a random subset whose expected size is exact.

    Returns:
        A partition whose sizes the host knows, and a [B] mask of those samples. The partition selects all of
        them and at most one more.
    """
    expected_count = round(batch_size * (1 - equal_probability), 9)
    ranks = torch.randperm(batch_size, device=device, generator=generator)
    count, is_unequal = math.ceil(expected_count), None
    if count != expected_count:  # The count is rounded up or down at random.
        if _can_vary_model_calls(device, generator):
            count = math.ceil(expected_count - torch.rand((), device="cpu", generator=generator).item())
        else:
            is_unequal = ranks < expected_count - torch.rand((), device=device, generator=generator)
    order = ranks.argsort()
    return Partition(order[:count], order[count:]), ranks < count if is_unequal is None else is_unequal


def sample_time_pair(
    n: int,
    *,
    equal_probability: float = 0.75,
    path: Path = LINEAR,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Draws the times (r, t) for `mean_flow_loss`.

    Each pair is two independent times, of which r is the one closer to the data.

    Args:
        n: The number of pairs.
        equal_probability: The probability that r is set to t, where the loss is plain flow matching.
        path: Gives the direction of time.
        device: The result's device.
        generator: The source of randomness. The default is torch's.
        **options: `distribution` and its options, as for `sample_time`.

    Returns:
        `(r, t)`, each [n] fp32 and strictly inside (0, 1).

    Raises:
        ValueError, TypeError: As for `sample_time`, or if `equal_probability` is not in [0, 1].

    >>> path = fm.LinearPath().reversed()
    >>> r, t = fm.sample_time_pair(8, path=path, distribution="logit_normal", mean=-0.4)
    >>> bool((r <= t).all())
    True
    """
    check_path(path)
    validation.check_between("equal_probability", equal_probability, 0, 1)
    first, second = (
        sample_time(n, path=path, device=device, generator=generator, **options) for _ in range(2)
    )
    r, t = sort_times(first, second, path)
    is_equal = torch.rand(n, dtype=torch.float32, device=device, generator=generator) < equal_probability
    return torch.where(is_equal, t, r), t
