"""Draws seeds, and creates lazy noise."""

import torch
from torch import Tensor

from fmkernels.backends.sharding import broadcast_from_first_rank, is_sharded
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise, ReplicatedNoise

_INT64_MAX = 2**63 - 1


def draw_integers(
    high: int, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """Returns uniform int64 values below `high` on `device`, from a generator on any device."""
    if generator is None:
        return torch.randint(high, shape, device=device)
    validation.check_generator(generator)
    values = torch.randint(high, shape, device=generator.device, generator=generator)
    return values.to(device, non_blocking=values.is_cpu)


def draw_seed(device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Returns a Philox seed. It is a tensor, so that each replay of a CUDA graph draws a new one."""
    return draw_integers(_INT64_MAX, (), device, generator)


def _validate_seed(seed: int, generator: torch.Generator | None) -> int:
    """Returns `seed` as a signed 64-bit integer."""
    if generator is not None:
        raise ValueError("pass at most one of generator and seed")
    validation.check_count("seed", seed, -_INT64_MAX - 1)
    if seed >= 2**64:
        raise ValueError(f"seed must fit in 64 bits; got {seed}")
    return seed - 2**64 if seed > _INT64_MAX else seed


def lazy_noise(
    like: Tensor | LazyNoise, *, generator: torch.Generator | None = None, seed: int | None = None
) -> LazyNoise:
    """Standard normal noise that takes no memory: each kernel generates the values that it needs.

    Only a 64-bit seed is stored. Element e is output e % 4 of Philox4x32-10 at counter e // 4, through
    Box-Muller.

    Args:
        like: A tensor or lazy noise, which gives the shape and the device.
        generator: Draws the seed. By default, torch's generator for the device does.
        seed: The seed itself, in place of a draw.

    Returns:
        A `LazyNoise`, which every op takes in place of a tensor.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: both `generator` and `seed` are given, or `seed` does not fit in 64 bits.

    >>> noise = fm.lazy_noise(torch.empty(2, 2), seed=0)
    >>> noise.tensor().round(decimals=2)
    tensor([[ 0.9900, -0.9200],
            [-0.6200, -0.4800]])
    """
    if not isinstance(like, (Tensor, LazyNoise)):
        raise TypeError(f"like must be a tensor; got {validation.describe_type(like)}")
    if seed is None:
        device_seed = draw_seed(like.device, generator)
    else:
        device_seed = torch.full((), _validate_seed(seed, generator), dtype=torch.int64, device=like.device)
    if type(like) is Tensor or not (is_sharded(like) or isinstance(like, ReplicatedNoise)):
        return LazyNoise(device_seed, like.shape)
    mesh = like.mesh if isinstance(like, ReplicatedNoise) else like.device_mesh  # type: ignore[union-attr]
    if seed is None:
        device_seed = broadcast_from_first_rank(device_seed, mesh)
    return ReplicatedNoise(device_seed, like.shape, mesh)
