"""The discrete target distribution: a data set's atoms, their weights and groups, and its projection."""

import math

import torch
from torch import Tensor

from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.coupling import costs, validation
from fmkernels.coupling.semidiscrete import dataset, duplicates
from fmkernels.coupling.semidiscrete.fitting import FitProgress, get_initial_temperature
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.validation import check_count


class TargetDistribution:
    """Everything that a semi-discrete coupling derives from its data before the fit.

    An atom is a set of duplicate points with a positive total weight, identified by its lowest index.

    Attributes:
        keys: [N, D] the data wherever it is, or [N, projection_dim] its projection on the compute device.
        center, axes, groups, duplicate_sampler: What pairing needs, on the compute device.
        weights, group_index, group_labels, representatives, atom_weights: On the CPU.
    """

    def __init__(
        self,
        points: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        projection_dim: int | None,
        reg: float,
    ) -> None:
        if groups is not None:
            validation.check_groups(groups, len(points))
        if projection_dim is not None:
            check_count("projection_dim", projection_dim, 1)
            if projection_dim > points.shape[1]:
                raise ValueError(
                    f"projection_dim must be at most the data's {points.shape[1]} dimensions; "
                    f"got {projection_dim}"
                )
        if groups is None:
            self.group_labels = torch.zeros(1, dtype=torch.int64, device="cpu")
            self.group_index = self.group_labels.expand(len(points))
        else:
            self.group_labels, self.group_index = groups.cpu().long().unique(return_inverse=True)
        self.weights = dataset.normalize_weights(weights, self.group_index, self.group_labels)
        self.fingerprint = dataset.compute_fingerprint(points, weights, groups)
        self.groups = None if groups is None else groups.to(points.device, torch.int64, copy=True)

        self.points = self.keys = points
        self.center = estimate_center(points)
        radii = dataset.compute_radii(points, self.center)
        self.dtype = dataset.select_compute_dtype(radii, reg)
        self.axes: Tensor | None = None
        if projection_dim is not None:
            self._project(dataset.compute_principal_axes(points, projection_dim))
            radii = dataset.compute_radii(self.keys, self.center)
        self._merge_duplicates(
            duplicates.find_representatives(self.keys, self.center, radii, self.group_index)
        )
        self.initial_temperatures = [
            get_initial_temperature(radii[atoms]) for atoms in self.split_atoms_by_group()
        ]

    def _project(self, axes: Tensor) -> None:
        """Orthonormal axes map standard normal noise to standard normal noise."""
        self.keys = dataset.project_points(self.points, estimate_center(self.points), axes, self.dtype)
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

    def restore(self, axes: Tensor | None, representatives: Tensor) -> None:
        """Adopts a saved projection and saved atoms, which may round differently on another machine."""
        device = self.center.device
        if axes is not None and self.axes is not None and not torch.equal(axes.cpu(), self.axes.cpu()):
            self._project(axes.to(self.points.device))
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
        """The offsets [N] and each group's schedule before the first iteration. Only atoms are finite."""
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
        return (noise if self.axes is None else costs.to_float64(noise) @ self.axes).to(self.dtype)

    def make_scores(self, queries: Tensor, bias: Tensor, query_groups: Tensor | None) -> PairwiseScores:
        if query_groups is not None:
            query_groups = query_groups.to(queries.device, torch.int64, non_blocking=query_groups.is_cpu)
        return PairwiseScores(queries, self.keys, bias, self.center, None, query_groups, self.groups)

    def make_group_scores(self, atoms: Tensor, offsets: Tensor) -> PairwiseScores:
        """The scores of one group's atoms, with no queries yet."""
        key_rows = None if len(atoms) == len(self.keys) else atoms.to(self.keys.device)
        queries = offsets.new_empty(0, self.keys.shape[1])
        return PairwiseScores(queries, self.keys, offsets[atoms], self.center, key_rows=key_rows)
