"""Time grids: building them, and validating the caller's."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.paths import Path, check_path
from fmkernels.paths.shift import shift_time

type Times = Tensor | Sequence[float]

_MAX_SWAY = 2 / (math.pi - 2)  # Above it, the grid is not monotonic.

TIME_TOLERANCE = 1e-6
"""A time that lies outside [0, 1] by at most this much is a rounding error, and is clamped."""


def time_grid(
    steps: int,
    *,
    spacing: str = "uniform",
    sway: float = 0.0,
    shift: float | None = None,
    path: Path | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Builds the times from noise to data, for `sample(times=)`.

    Args:
        steps: The number of steps.
        spacing: `"uniform"`, or `"cosine"` for 1 - cos(pi u/2), which equals a `sway` of -1.
        sway: With u uniform in [0, 1], the progress toward the data is u + sway (cos(pi u/2) - 1 + u).
        shift: Maps each noise level l to shift l / (1 + (shift - 1) l), once. Requires `path`.
        path: Gives the direction of time. By default the noise is at t=0.
        dtype: `torch.float32` or `torch.float64`.

    Returns:
        [steps + 1] times, on the CPU.

    Raises:
        ValueError: If an option is out of range, or two times are equal in `dtype`.

    >>> fm.time_grid(2, shift=3.0, path=fm.LinearPath().reversed())
    tensor([1.0000, 0.7500, 0.0000])
    """
    validation.check_count("steps", steps, 1)
    validation.check_option("spacing", spacing, ("uniform", "cosine"))
    validation.check_between("sway", sway, -1, _MAX_SWAY)
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or float64; got {dtype!r}")
    if spacing == "cosine" and sway:
        raise ValueError("sway requires spacing='uniform'; got spacing='cosine'")
    times = torch.arange(steps + 1, dtype=torch.float64, device="cpu") / steps
    if sway := -1.0 if spacing == "cosine" else sway:
        times = (1 + sway) * times - 2 * sway * torch.sin(math.pi / 4 * times).square()
        times[-1] = 1
    if path is not None:
        check_path(path)
        times = 1 - times if path.is_reversed else times
    if shift is not None:
        times = shift_time(times, shift, path)
    times = times.to(dtype)
    if not times.diff().all():
        raise ValueError(f"steps={steps} gives two times that are equal in {dtype}; use dtype=torch.float64")
    return times


def specialize_number[Value](value: Value) -> Value:
    """Makes a symbolic number a constant under torch.compile, which unrolls a solve for one grid."""
    if isinstance(value, Tensor) or not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)  # type: ignore[arg-type, return-value]


def make_uniform_grid(steps: int, start: float, end: float) -> list[float]:
    return [start, *[(start * (steps - i) + end * i) / steps for i in range(1, steps)], end]


def resolve_times(
    steps: int | None, times: Times | None, is_decreasing: bool, *, bounded: bool = True
) -> list[float]:
    """Returns the caller's `times`, or `steps` uniform steps over [0, 1] in the given direction."""
    if (steps is None) == (times is None):
        raise ValueError("pass exactly one of steps and times")
    if steps is None:
        return validate_grid(times, bounded)
    validation.check_count("steps", steps, 1)
    return make_uniform_grid(specialize_number(steps), float(is_decreasing), float(not is_decreasing))


def resolve_times_toward_data(steps: int | None, times: Times | None, path: Path) -> list[float]:
    """`resolve_times` for a sampler that cannot run from the data to the noise."""
    grid = resolve_times(steps, times, path.is_reversed)
    if (grid[-1] < grid[0]) != path.is_reversed:
        raise ValueError(
            f"times must run from noise to data; got {grid[0]:g} to {grid[-1]:g} on {path!r}. "
            "If the noise is at t=1, pass path= with .reversed()."
        )
    return grid


def clamp_time(t: float) -> float:
    """Returns `t`, or the endpoint of [0, 1] that it misses by a rounding error."""
    if -TIME_TOLERANCE <= t < 0:
        return 0.0
    return 1.0 if 1 - 1e-15 < t <= 1 + TIME_TOLERANCE else t


def validate_grid(times: object, bounded: bool) -> list[float]:
    """Returns the caller's times as floats. A `bounded` grid must lie in [0, 1]."""
    if isinstance(times, Tensor) and times.requires_grad and torch.is_grad_enabled():
        raise ValueError("times must not require a gradient: a solve is differentiable in x and the model")
    values = times.tolist() if hasattr(times, "tolist") else times
    try:
        if isinstance(values, (str, bytes)) or not isinstance(values, Sequence):
            raise TypeError
        grid = [float(t) for t in values]
    except (TypeError, ValueError):
        raise TypeError(
            f"times must be a flat sequence of numbers; got {validation.describe_type(times)}"
        ) from None
    if torch.compiler.is_compiling():
        grid = [specialize_number(t) for t in grid]
    if len(grid) < 2:
        raise ValueError(f"times must hold at least a start and an end; got {grid}")
    if not all(map(math.isfinite, grid)):
        raise ValueError("times must be finite")
    if bounded:
        grid[0], grid[-1] = clamp_time(grid[0]), clamp_time(grid[-1])
    for before, after in itertools.pairwise(grid):
        if before == after or (after > before) != (grid[-1] > grid[0]):
            raise ValueError(f"times must be strictly monotonic; got {after!r} after {before!r}")
    if bounded and not (0 <= grid[0] <= 1 and 0 <= grid[-1] <= 1):
        validation.reject_time("times", f"values from {grid[0]!r} to {grid[-1]!r}")
    return grid
