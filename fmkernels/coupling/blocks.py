"""Splits a batch into blocks that are paired independently."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64, hash_rows
from fmkernels.coupling.batch import PairingBatch
from fmkernels.coupling.conditions import embed_conditions, label_classes
from fmkernels.coupling.validation import check_point_count

type BlockSolver = Callable[[PairingBatch, list[int]], Tensor]
"""Maps a batch and its blocks' row offsets to the noise index of each data row [B].

The solver ignores `groups`. There is at most one tensor of conditions, which `embed_conditions` made.
"""


def pair_within_blocks(solve_blocks: BlockSolver, batch: PairingBatch) -> Tensor:
    """Pairs a validated batch. A block is up to `chunk` consecutive members of one group."""
    size, device = batch.first_data.shape[0], batch.first_data.device
    if not any(factor.data.numel() for factor in batch.factors):
        return torch.arange(size, device=device)
    order, offsets = _split_into_blocks(batch.groups, size, batch.chunk or size)
    largest_size = max(end - start for start, end in itertools.pairwise(offsets))
    check_point_count("data" if batch.groups is None else "the largest of groups", largest_size)

    if batch.conditions:
        features = embed_conditions(batch.conditions)
        batch = dataclasses.replace(batch, conditions=[features])
        if _may_have_equal_rows(features):
            labels = _label_blocks_and_classes(features, order, offsets, batch.eligible_fraction)
            order, offsets = _split_into_blocks(labels.to(device), size, size)
    if order is None:
        return solve_blocks(batch, offsets).to(device)
    index = solve_blocks(batch.map_tensors(lambda x: x.index_select(0, order.to(x.device))), offsets)
    return torch.empty_like(order).index_copy_(0, order, order[index.to(device)])


def _split_into_blocks(
    labels: Tensor | None, size: int, max_block_size: int
) -> tuple[Tensor | None, list[int]]:
    """Returns the order of the rows that makes each block consecutive, and the blocks' offsets in it."""
    if labels is None:
        return None, [*range(0, size, max_block_size), size]
    labels, order = labels.sort(stable=True)
    label_counts = labels.unique_consecutive(return_counts=True)[1].tolist()
    ranges = itertools.pairwise(itertools.accumulate(label_counts, initial=0))
    return order, [*(offset for start, end in ranges for offset in range(start, end, max_block_size)), size]


def _may_have_equal_rows(features: Tensor) -> bool:
    """One column rules out equal rows for most continuous conditions, much faster than a hash does."""
    return len(set(features[:, features.shape[1] // 2].tolist())) < len(features)


def _label_blocks_and_classes(
    features: Tensor, order: Tensor | None, offsets: list[int], eligible_fraction: float
) -> Tensor:
    """Labels [B] that differ between blocks, and between the classes of equal conditions within a block."""
    block_sizes = torch.tensor(offsets, device=features.device).diff()
    block_index = torch.repeat_interleave(block_sizes, output_size=len(features))
    if order is not None:
        block_index = torch.empty_like(block_index).index_copy_(0, order.to(features.device), block_index)
    keys = hash_rows(features) + hash_int64(block_index)
    classes = label_classes(keys, block_sizes[block_index].double(), eligible_fraction)
    return block_index * (len(features) + 1) + classes
