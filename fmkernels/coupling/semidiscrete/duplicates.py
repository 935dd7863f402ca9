"""Merges duplicate data points into one atom of the target distribution, and splits its mass again.

No potential can separate two equal points. The same holds for points whose scores differ by less than the
float32 rounding error, so points are compared on a fine grid.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64
from fmkernels.coupling.semidiscrete.dataset import hash_rows, iterate_float64_chunks
from fmkernels.ops.noise import draw_integers

_CDF_BITS = 32


class DuplicateSampler(NamedTuple):
    """Inverse-CDF sampling among the duplicates of an atom.

    Attributes:
        thresholds: [M] increasing: a point's representative in the high bits, plus the fixed-point CDF of
            the point among its duplicates. Only points with a positive weight are listed.
        members: [M + 1] the index of each of those points, and then N, to which an invalid index maps.
    """

    thresholds: Tensor
    members: Tensor


def find_representatives(points: Tensor, center: Tensor, radii: Tensor, group_index: Tensor) -> Tensor:
    """Returns, on the CPU, the lowest index among each point's duplicates in the same group."""
    # Neighboring atoms of a larger data set divide a smaller mass, which needs a larger gap between scores.
    resolution_bits = min(max(21 - len(points).bit_length(), 8), 16)
    typical_radius = radii[radii > 0].median().nan_to_num(1.0) / points.shape[1] ** 0.5
    hashes = []
    for chunk in iterate_float64_chunks(points):
        offsets = chunk - center
        magnitude = offsets.abs().amax(1, keepdim=True).clamp_(min=float(typical_radius))
        cell_size = (magnitude.log2().floor() - resolution_bits).exp2()
        hashes.append(hash_rows(offsets.div_(cell_size).round_().mul_(cell_size)).cpu())
    atom_index = (torch.cat(hashes) + hash_int64(group_index)).unique(return_inverse=True)[1]
    point_index = torch.arange(len(points), device="cpu")
    return point_index.scatter_reduce(0, atom_index, point_index, "amin", include_self=False)[atom_index]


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
