"""The discrete target distribution: a data set's atoms, their weights and groups, and its projection."""

import math

import numpy as np
import torch
from torch import Tensor

from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.coupling import costs, validation
from fmkernels.coupling.semidiscrete import dataset, duplicates
from fmkernels.coupling.semidiscrete.fitting import FitProgress, get_initial_temperature
from fmkernels.coupling.semidiscrete.mapped_file import MappedFile, find_mapped_file
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.validation import check_count


class TargetDistribution:
    """Everything that a semi-discrete coupling derives from its data before the fit.

    An atom is a set of duplicate points with a positive total weight, identified by its lowest index.

    Attributes:
        points: [N, ...] the data, wherever it is.
        keys: [N, D] a view of the data, or [N, projection_dim] its projection on the compute device.
        dimension_order: The permutation of the dimensions of `points` that `keys` views, if it is a view.
        needs_centering: Whether the keys are so far from the origin that their scores would lose precision.
        file: Where `points` is memory-mapped from, if it is.
        center, axes, groups, duplicate_sampler: What pairing needs, on the compute device.
        weights, group_index, group_labels, representatives, atom_weights: On the CPU.
    """

    # Pickles of release 0.2.0 lack these attributes.
    dimension_order: list[int] | None = None
    file: MappedFile | None = None
    needs_centering = True

    def __init__(
        self,
        data: Tensor | np.ndarray,
        weights: Tensor | None,
        groups: Tensor | None,
        projection_dim: int | None,
        reg: float,
    ) -> None:
        self.points = points = dataset.to_data_tensor(data)
        if groups is not None:
            validation.check_groups(groups, len(points))
        if projection_dim is not None:
            check_count("projection_dim", projection_dim, 1)
            if projection_dim > (dimension := points.shape[1:].numel()):
                raise ValueError(
                    f"projection_dim must be at most the data's {dimension} dimensions; got {projection_dim}"
                )
        if groups is None:
            self.group_labels = torch.zeros(1, dtype=torch.int64, device="cpu")
            self.group_index = self.group_labels.expand(len(points))
        else:
            self.group_labels, self.group_index = groups.cpu().long().unique(return_inverse=True)
        self.weights = dataset.normalize_weights(weights, self.group_index, self.group_labels)
        point_hashes = dataset.hash_points(points)
        self.fingerprint = dataset.compute_fingerprint(point_hashes, weights, groups)
        self.file = find_mapped_file(data, point_hashes)
        self.groups = None if groups is None else groups.to(points.device, torch.int64, copy=True)

        self.axes: Tensor | None = None
        if projection_dim is None:
            self.dimension_order = [0, *sorted(range(1, points.ndim), key=points.stride, reverse=True)]
            self.keys = self._flatten_like_keys(points)
            self.center = estimate_center(self.keys)
        else:
            self._project(dataset.compute_principal_axes(points, projection_dim), torch.float64)
        radii = dataset.compute_radii(self.keys, self.center)
        self.needs_centering = not self.center.double().norm().cpu() <= radii.median() / 2
        dtype = dataset.select_compute_dtype(radii, reg)
        representatives, self.dtype = duplicates.find_representatives(
            self.keys, self.center, radii, self.group_index, self.weights, dtype
        )
        if projection_dim is not None:
            self.keys, self.center = self.keys.to(self.dtype), self.center.to(self.dtype)
        self._merge_duplicates(representatives)
        self.initial_temperatures = [
            get_initial_temperature(radii[atoms] if groups is None else self._compute_group_radii(atoms))
            for atoms in self.split_atoms_by_group()
        ]

    def _compute_group_radii(self, atoms: Tensor) -> Tensor:
        """A group's distance from the other groups does not affect its fit, so it has its own center."""
        return dataset.compute_radii(
            self.keys, estimate_center(self.keys[atoms[:: len(atoms) // 64 + 1]]), atoms
        )

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the view of the data, and the data too if its file still holds it."""
        state = self.__dict__.copy()
        if self.axes is None:
            del state["keys"]
        if self.file is not None and self.file.holds_data():
            del state["points"]
        else:
            state["file"] = None
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if self.file is not None:
            self.points = self.file.open_points()
        if self.axes is None:
            self.keys = self._flatten_like_keys(self.points)

    def _flatten_like_keys(self, samples: Tensor) -> Tensor:
        """Flattening in memory order keeps channels-last data from being copied."""
        order = self.dimension_order
        return costs.flatten_points(samples if order is None else samples.permute(order))

    def _project(self, axes: Tensor, dtype: torch.dtype) -> None:
        """Orthonormal axes map standard normal noise to standard normal noise."""
        self.keys = dataset.project_points(self.points, axes).to(dtype)
        self.axes, self.center = axes, self.keys.new_zeros(axes.shape[1])

    def _merge_duplicates(self, representatives: Tensor) -> None:
        self.representatives = representatives
        self.atom_weights = representatives.bincount(self.weights, minlength=len(representatives))
        self.duplicate_sampler: duplicates.DuplicateSampler | None = None
        if torch.equal(self.atom_weights, self.weights):
            self.atom_weights = self.weights
        else:
            self.duplicate_sampler = duplicates.make_duplicate_sampler(
                representatives, self.weights, self.atom_weights
            )
        self.move_to(self.center.device)

    def restore(self, axes: Tensor | None, representatives: Tensor, dtype: torch.dtype) -> None:
        """Adopts a saved projection, atoms and dtype, which may differ on another machine or release."""
        device = self.center.device
        if axes is not None and self.axes is not None:
            is_current = dtype == self.dtype and torch.equal(axes.cpu(), self.axes.cpu())
            if not is_current:
                self._project(axes.to(self.points.device), dtype)
        self.needs_centering |= dtype != self.dtype  # A float32 fit of such data depends on its rounding.
        self.dtype = dtype
        self._merge_duplicates(representatives)
        self.move_to(device)

    def move_to(self, device: torch.device) -> None:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=tensor.is_cpu)

        self.center = move(self.center)
        if self.axes is not None:
            self.axes, self.keys = move(self.axes), move(self.keys)
        if self.groups is not None:
            self.groups = move(self.groups)
        if self.duplicate_sampler is not None:
            self.duplicate_sampler = duplicates.DuplicateSampler(*map(move, self.duplicate_sampler))

    def split_atoms_by_group(self) -> tuple[Tensor, ...]:
        atoms = self.atom_weights.nonzero()[:, 0]
        group_index, order = self.group_index[atoms].sort(stable=True)
        return atoms[order].split(group_index.bincount().tolist())

    def make_initial_fit(self, reg: float) -> tuple[Tensor, list[FitProgress]]:
        """Returns the initial offsets [N], which are finite only for atoms, and each group's schedule."""
        offsets, schedules = torch.full_like(self.weights, -math.inf), []
        for atoms, temperature in zip(self.split_atoms_by_group(), self.initial_temperatures):
            schedules.append(FitProgress(max(temperature, reg)))
            log_weights = self.atom_weights[atoms].log()
            offsets[atoms] = schedules[-1].temperature * (log_weights - log_weights.median())
        return offsets.to(self.center.device, self.dtype), schedules

    def check_labels_have_data(self, labels: Tensor) -> None:
        if len(unknown := labels[~torch.isin(labels.long(), self.group_labels)]):
            raise ValueError(f"groups contains the label {int(unknown[0])}, which has no data")

    def project_noise(self, noise: Tensor) -> Tensor:
        noise = self._flatten_like_keys(noise)
        return (noise if self.axes is None else costs.to_float64(noise) @ self.axes).to(self.dtype)

    def make_scores(self, queries: Tensor, bias: Tensor, query_groups: Tensor | None) -> PairwiseScores:
        if query_groups is not None:
            query_groups = query_groups.to(queries.device, torch.int64, non_blocking=query_groups.is_cpu)
        center = self.center if self.needs_centering else None
        return PairwiseScores(queries, self.keys, bias, center, None, query_groups, self.groups)

    def make_group_scores(self, atoms: Tensor, offsets: Tensor) -> PairwiseScores:
        """Returns the scores of one group's atoms, with no queries yet."""
        key_rows = None if len(atoms) == len(self.keys) else atoms.to(self.keys.device)
        queries = offsets.new_empty(0, self.keys.shape[1])
        return PairwiseScores(queries, self.keys, offsets[atoms], self.center, key_rows=key_rows)
