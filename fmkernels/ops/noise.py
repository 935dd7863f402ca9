"""Draws the seed of lazy noise."""

import threading

import torch
from torch import Tensor

from fmkernels._torch_compat import is_functorch_active, is_tracing
from fmkernels.backends.sharding import broadcast_from_first_rank, is_sharded
from fmkernels.ops import validation
from fmkernels.ops.lazy import HostSeededNoise, LazyNoise, ReplicatedNoise
from fmkernels.ops.routing import PLAIN_TENSOR_TYPES

_INT64_MAX = 2**63 - 1
_CPU = torch.device("cpu")
_generator_lock = threading.Lock()


def draw_host_seed(generator: torch.Generator) -> int:
    """Advances a GPU generator by one Philox counter without a launch, and hashes its state into a seed."""
    with _generator_lock:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
    # Odd multipliers make each term a bijection. The 1 keeps the seed distinct from the generator's own key.
    return (generator.initial_seed() * 0x9E3779B97F4A7C15 + (offset + 1) * 0xD1342543DE82EF95) & _INT64_MAX


def _can_seed_on_host(like: Tensor | LazyNoise) -> bool:
    """A CUDA graph or a tracer would record a host seed as a constant, and vmap must batch the draw."""
    if torch.compiler.is_compiling():
        return False
    if type(like) is not HostSeededNoise:
        tensor = like.seed if type(like) is LazyNoise else like
        if type(tensor) not in PLAIN_TENSOR_TYPES or not tensor.is_cuda:  # type: ignore[union-attr]
            return False
    return not (is_functorch_active() or is_tracing() or torch.cuda.is_current_stream_capturing())


def _validate_seed(seed: int, generator: torch.Generator | None) -> int:
    """`seed` as a signed 64-bit integer."""
    if generator is not None:
        raise ValueError("give generator or seed, not both")
    validation.check_count("seed", seed, -_INT64_MAX - 1)
    if seed >= 2**64:
        raise ValueError(f"seed must fit in 64 bits; got {seed}")
    return seed - 2**64 if seed > _INT64_MAX else seed


def lazy_noise(
    like: Tensor | LazyNoise, *, generator: torch.Generator | None = None, seed: int | None = None
) -> LazyNoise:
    """Standard normal noise that takes no memory: each kernel generates the values that it needs.

    Only a 64-bit seed is stored. Element e is output e % 4 of Philox4x32-10 at counter e // 4, through
    Box-Muller. On a GPU this launches no kernel, except during CUDA graph capture and under torch.compile.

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
    device = like.device
    if seed is not None:
        seed = _validate_seed(seed, generator)
    elif generator is not None:
        validation.check_generator(generator)

    if _can_seed_on_host(like):
        if seed is None and generator is not None and generator.device.type == "cpu":
            seed = int(torch.randint(_INT64_MAX, (), device=_CPU, generator=generator))
        elif seed is None:
            seed = draw_host_seed(generator or torch.cuda.default_generators[device.index])
        return HostSeededNoise(torch.full((), seed, dtype=torch.int64, device=_CPU), like.shape, device)

    if seed is not None:
        device_seed = torch.full((), seed, dtype=torch.int64, device=device)
    elif generator is None:
        device_seed = torch.randint(_INT64_MAX, (), device=device)
    else:
        device_seed = torch.randint(_INT64_MAX, (), device=generator.device, generator=generator)
        device_seed = device_seed.to(device, non_blocking=device_seed.is_cpu)
    if type(like) is Tensor or not (is_sharded(like) or isinstance(like, ReplicatedNoise)):
        return LazyNoise(device_seed, like.shape)
    mesh = like.mesh if isinstance(like, ReplicatedNoise) else like.device_mesh  # type: ignore[union-attr]
    if seed is None:
        device_seed = broadcast_from_first_rank(device_seed, mesh)
    return ReplicatedNoise(device_seed, like.shape, mesh)
