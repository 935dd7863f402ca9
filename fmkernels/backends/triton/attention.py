"""Selects the block sizes of the attention kernel, and launches it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fmkernels.backends.triton.attention_kernel import attention_tangent_kernel
from fmkernels.backends.triton.launcher import Launcher, get_shared_memory_limit

# Offsets within a tile are int32, so an operand with a larger row stride is copied.
_MAX_TILE_STRIDE = 2**23
_MASK_POSITIONS = (3, 7)


class LaunchConfig(NamedTuple):
    query_block_size: int
    key_block_size: int
    warp_count: int
    stage_count: int


# A key is the largest padded head size. These blocks need the 227 KB of shared memory of sm_90 and sm_100.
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
_SMALL_CONFIGS = (LaunchConfig(32, 16, 4, 1), LaunchConfig(16, 16, 4, 1))


def _split_head(head_size: int) -> tuple[int, ...]:
    """Returns one or two powers of two that cover the head: 72 is padded to 64 + 16, and not to 128."""
    padded_size = max(1 << (head_size - 1).bit_length(), 16)
    remainder = max(1 << (head_size - padded_size // 2 - 1).bit_length(), 16)
    return (padded_size // 2, remainder) if remainder < padded_size // 2 else (padded_size,)


def _list_configs(
    architecture: int | str | None, padded_head_size: int, is_fp32: bool, has_mask_tiles: bool
) -> list[LaunchConfig]:
    """Returns the preferred configuration, followed by smaller ones for a GPU with less shared memory."""
    configs = _LARGE_16_BIT_CONFIGS if architecture in (90, 100, 103) else _PORTABLE_16_BIT_CONFIGS
    configs = _FP32_CONFIGS if is_fp32 else configs
    config = next(config for limit, config in configs.items() if padded_head_size <= limit)
    if has_mask_tiles:  # Tiles of a mask take shared memory and registers too.
        config = config._replace(key_block_size=min(config.key_block_size, 32))
    return [config, *[smaller for smaller in _SMALL_CONFIGS if smaller < config]]


def _get_broadcast_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    return tuple([stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride())])


def _is_addressable(tensor: Tensor, is_mask: bool) -> bool:
    *_, row_stride, column_stride = tensor.stride()
    return max(row_stride, column_stride) < _MAX_TILE_STRIDE and (is_mask or column_stride == 1)


class AttentionTangentKernel:
    """Computes the tangent of attention, for tensors with the sizes, strides and dtypes of `tensors`.

    Args:
        tensors: query, key, value, mask, their four tangents, and the attention's output. The mask and the
            tangents may be None. Each has four dimensions and is not empty. Dimensions of size 1 are
            broadcast. A head has at most 512 bytes.
        is_causal: Whether query i attends only to keys up to i.
    """

    def __init__(self, tensors: Sequence[Tensor | None], is_causal: bool) -> None:
        self.copied_positions = [
            i for i, x in enumerate(tensors) if x is not None and not _is_addressable(x, i in _MASK_POSITIONS)
        ]
        arguments = self._prepare_arguments(tensors)
        is_present = [*(x is not None for x in tensors), True]
        strides = [
            _get_broadcast_strides(x if present else None) for x, present in zip(arguments, is_present)
        ]
        self.device_index = arguments[0].get_device()
        with torch.cuda.device(self.device_index):
            self.launcher = _create_launcher(arguments, strides, is_causal)

    def _prepare_arguments(self, tensors: Sequence) -> list[Tensor]:
        """Returns the kernel's tensors, ending in the new result. The query replaces each absent tensor."""
        arguments = [tensors[0] if x is None else x for x in tensors]
        for position in self.copied_positions:
            arguments[position] = arguments[position].contiguous()
        return [*arguments, torch.empty_like(arguments[-1])]

    def launch(self, tensors: Sequence[Tensor | None], scale: float) -> Tensor:
        """Returns the tangent. `scale` is the factor of the scores."""
        arguments = self._prepare_arguments(tensors)
        with torch.cuda.device(self.device_index):
            self.launcher.launch(arguments, (scale,))
        return arguments[-1]


def _create_launcher(
    tensors: list[Tensor], strides: list[tuple[int, ...] | None], is_causal: bool
) -> Launcher:
    """Compiles the kernel with the largest blocks that fit in the current GPU's shared memory."""
    query, key, value, mask = tensors[:4]
    batch_size, head_count, query_length, value_size = tensors[-1].shape
    key_widths, value_widths = _split_head(key.shape[3]), _split_head(value_size)
    is_fp32, has_mask_tiles = query.dtype == torch.float32, strides[3] is not None and mask.shape[2] > 1
    alignment = 16 // query.itemsize
    if any(s % alignment for i, x in enumerate(strides) if x and i not in _MASK_POSITIONS for s in x[:3]):
        alignment = 1
    target = None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()
    architecture = target and target.arch
    # Three TF32 products are about as accurate as one in fp32, and run on the tensor cores.
    precision = "tf32x3" if is_fp32 and target and target.backend == "cuda" else "ieee"

    padded_head_size = max(sum(key_widths), sum(value_widths))
    for config in _list_configs(architecture, padded_head_size, is_fp32, has_mask_tiles):
        constants = (
            *strides, head_count, head_count // key.shape[1], head_count // value.shape[1],
            query_length, key.shape[2], key.shape[3], value_size, key_widths, value_widths,
            is_causal, config.query_block_size if has_mask_tiles else 1, alignment, precision,
            architecture == 90, config.query_block_size, config.key_block_size,
        )  # fmt: skip
        program_count = batch_size * head_count * -(-query_length // config.query_block_size)
        launcher = Launcher(attention_tangent_kernel, program_count, constants, config.warp_count)
        launcher.options["num_stages"] = config.stage_count
        if (
            target is None
            or launcher.precompile([*tensors, 1.0]).metadata.shared <= get_shared_memory_limit()
        ):
            break
    return launcher
