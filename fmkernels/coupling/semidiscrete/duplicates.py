"""Merges duplicate data points into one atom of the target distribution, and splits its mass again.

No potential can separate two points whose scores differ by less than their rounding error, so points are
compared on a grid at that resolution. Data whose distinct points float32 would confuse is paired in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64, hash_rows
from fmkernels.coupling.semidiscrete.dataset import map_chunks
from fmkernels.ops.noise import draw_integers

_CDF_BITS = 32
_EXTRA_FLOAT64_BITS = 29

# float32 is kept if it confuses at most this fraction of any group's weight. A few points that differ only
# by rounding, such as two encodings of one image, then do not slow down a large data set.
_MAX_CONFUSED_WEIGHT = 0.002


class DuplicateSampler(NamedTuple):
    """The tables for inverse-CDF sampling among the duplicates of an atom.

    Attributes:
        thresholds: [M] increasing: a point's representative in the high bits, plus the fixed-point CDF of
            the point among its duplicates. Only points with a positive weight are listed.
        members: [M + 1] the index of each of those points, and then N, to which an invalid index maps.
    """

    thresholds: Tensor
    members: Tensor


def find_representatives(
    points: Tensor, center: Tensor, radii: Tensor, group_index: Tensor, weights: Tensor, dtype: torch.dtype
) -> tuple[Tensor, torch.dtype]:
    """Returns the lowest index among each point's duplicates in its group, and the dtype that separates them.

    `radii`, `group_index`, `weights` and the result are on the CPU. `dtype` is the narrowest dtype to return.
    """
    # Neighboring atoms of a larger data set divide a smaller mass, which needs a larger gap between scores.
    float32_bits = min(21 - len(points).bit_length() // 2, 16)
    min_magnitude = float(radii[radii > 0].median().nan_to_num(1.0)) / points.shape[1] ** 0.5
    point_index = torch.arange(len(points), device="cpu")

    def match_cells(rows: Tensor | None, bits: int) -> Tensor:
        def hash_cells(chunk: Tensor) -> Tensor:
            offsets = chunk - center
            magnitude = offsets.abs().amax(1, keepdim=True).clamp_(min=min_magnitude)
            cell_size = (magnitude.log2().floor() - bits).exp2()
            return hash_rows(offsets.div_(cell_size).round_().mul_(cell_size))

        members = point_index if rows is None else rows
        hashes = map_chunks(hash_cells, points, torch.empty_like(members), rows)
        cells = (hashes + hash_int64(group_index[members])).unique(return_inverse=True)[1]
        return point_index.index_copy(
            0, members, members.scatter_reduce(0, cells, members, "amin", include_self=False)[cells]
        )

    coarse = match_cells(None, float32_bits)
    fine = match_cells((coarse.bincount()[coarse] > 1).nonzero()[:, 0], float32_bits + _EXTRA_FLOAT64_BITS)
    is_confused = torch.isin(coarse, coarse[fine != coarse])
    if dtype == torch.float32 and group_index.bincount(weights * is_confused).max() <= _MAX_CONFUSED_WEIGHT:
        return coarse, dtype
    return fine, torch.float64


def make_duplicate_sampler(
    representatives: Tensor, weights: Tensor, atom_weights: Tensor
) -> DuplicateSampler:
    members = weights.nonzero()[:, 0]
    atoms, order = representatives[members].sort(stable=True)
    members = members[order]
    # Each atom's conditional weights sum to 1, so the running sum exceeds its CDF by the atom's rank.
    _, ranks, sizes = atoms.unique_consecutive(return_inverse=True, return_counts=True)
    cdf = ((weights[members] / atom_weights[atoms]).cumsum(0) - ranks).clamp_(0, 1)
    cdf[sizes.cumsum(0) - 1] = 1
    thresholds = (atoms << _CDF_BITS) + (cdf * 2**_CDF_BITS).round().long()
    return DuplicateSampler(thresholds, torch.cat([members, members.new_full((1,), len(weights))]))


def draw_duplicates(sampler: DuplicateSampler, atoms: Tensor, generator: torch.Generator | None) -> Tensor:
    """Replaces each representative's index by one of its duplicates, in proportion to their weights."""
    uniform = draw_integers(2**_CDF_BITS, atoms.shape, atoms.device, generator)
    return sampler.members[torch.searchsorted(sampler.thresholds, (atoms << _CDF_BITS) + uniform, right=True)]
