"""Selects the block sizes of the attention kernel, and launches it."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fmkernels.backends.triton.attention_kernel import attention_tangent_kernel

# Offsets within a tile are int32, so an operand with a larger row stride is copied.
_MAX_TILE_STRIDE = 2**23


class LaunchConfig(NamedTuple):
    query_block_size: int
    key_block_size: int
    warp_count: int
    stage_count: int


# Keyed by the largest padded head size. These need the 227 KB of shared memory of sm_90 and sm_100.
_LARGE_16_BIT_CONFIGS = {
    96: LaunchConfig(128, 64, 8, 3),
    128: LaunchConfig(128, 64, 8, 2),
    256: LaunchConfig(64, 16, 4, 3),
}
# These fit in the 64 KB of gfx942 and the 99 KB of sm_86.
_PORTABLE_16_BIT_CONFIGS = {
    96: LaunchConfig(64, 32, 4, 2),
    128: LaunchConfig(64, 32, 4, 1),
    256: LaunchConfig(32, 16, 4, 1),
}
_FP32_CONFIGS = {64: LaunchConfig(64, 32, 4, 1), 128: LaunchConfig(16, 16, 4, 1)}


@functools.cache
def _get_target(device: torch.device) -> Any:
    """The compilation target of `device`, which must be current. The interpreter has none."""
    return None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()


@functools.cache
def _split_head(head_size: int) -> tuple[int, ...]:
    """One or two powers of two that cover the head: 72 is padded to 64 + 16, and not to 128."""
    padded_size = max(1 << (head_size - 1).bit_length(), 16)
    remainder = max(1 << (head_size - padded_size // 2 - 1).bit_length(), 16)
    return (padded_size // 2, remainder) if remainder < padded_size // 2 else (padded_size,)


@functools.cache
def _select_config(
    architecture: Any, padded_head_size: int, is_fp32: bool, has_mask_tiles: bool
) -> LaunchConfig:
    configs = _LARGE_16_BIT_CONFIGS if architecture in (90, 100, 103) else _PORTABLE_16_BIT_CONFIGS
    configs = _FP32_CONFIGS if is_fp32 else configs
    config = next(config for limit, config in configs.items() if padded_head_size <= limit)
    # Tiles of a mask take shared memory and registers too.
    return config._replace(key_block_size=min(config.key_block_size, 32)) if has_mask_tiles else config


def _get_broadcast_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    return tuple([stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride())])


def _to_addressable(tensor: Tensor | None, is_mask: bool = False) -> Tensor | None:
    """`tensor`, or a contiguous copy if the kernel cannot address it."""
    if tensor is None:
        return None
    *_, row_stride, column_stride = tensor.stride()
    is_addressable = max(row_stride, column_stride) < _MAX_TILE_STRIDE and (is_mask or column_stride == 1)
    return tensor if is_addressable else tensor.contiguous()


def launch_attention_tangent(
    operands: tuple[Any, ...], output: Tensor, is_causal: bool, scale: float
) -> Tensor:
    """Computes the tangent of attention.

    Args:
        operands: query, key, value, mask and their four tangents. The last five may be None. Each has four
            dimensions and is not empty. Dimensions of size 1 are broadcast. A head has at most 512 bytes.
        output: The attention's output, [batch, heads, queries, value size].
        is_causal: Whether query i attends only to keys up to i.
        scale: The factor of the scores.
    """
    tensors = [_to_addressable(x, is_mask=i % 4 == 3) for i, x in enumerate((*operands, output))]
    d_output = torch.empty_like(tensors[-1])  # type: ignore[arg-type]
    strides = [_get_broadcast_strides(x) for x in (*tensors, d_output)]
    query, key, value, mask = operands[:4]
    batch_size, head_count, query_length, value_size = output.shape
    key_widths, value_widths = _split_head(key.shape[3]), _split_head(value_size)

    target = _get_target(query.device)
    is_fp32, has_mask_tiles = query.dtype == torch.float32, mask is not None and mask.shape[2] > 1
    padded_head_size = max(sum(key_widths), sum(value_widths))
    architecture = target and target.arch
    config = _select_config(architecture, padded_head_size, is_fp32, has_mask_tiles)
    alignment = 16 // query.itemsize
    if any(stride % alignment for i, x in enumerate(strides) if x and i % 4 != 3 for stride in x[:3]):
        alignment = 1
    query_block_count = -(-query_length // config.query_block_size)
    attention_tangent_kernel[(batch_size * head_count * query_block_count,)](
        *tensors, d_output, *strides,
        head_count, head_count // key.shape[1], head_count // value.shape[1], query_length, key.shape[2],
        scale, key.shape[3], value_size, key_widths, value_widths,
        is_causal, config.query_block_size if has_mask_tiles else 1, alignment,
        # Three TF32 products are about as accurate as one in fp32, and run on the tensor cores.
        "tf32x3" if is_fp32 and target and target.backend == "cuda" else "ieee",
        architecture == 90, config.query_block_size, config.key_block_size,
        num_warps=config.warp_count, num_stages=config.stage_count, enable_fp_fusion=True,
    )  # fmt: skip
    return d_output
