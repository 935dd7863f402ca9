"""Fits the offsets h of one group, so that argmax_j <noise, point_j> + h_j has the target distribution.

The argmax is relaxed to a softmax whose temperature halves at each stage. A stage is stochastic gradient
ascent with momentum and iterate averaging. Its step is the temperature times each atom's relative deficit
of mass, so no learning rate or scale has to be tuned. If a stage fails to reduce the error, and the softmax
itself has not converged, the stage is repeated with twice the batch size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.coupling.distributed import ProcessGroup
from fmkernels.ops.pairwise import KEY_CHUNK_ELEMENTS, iterate_key_chunks, reduce_pairwise

DEFAULT_THRESHOLD = 0.05

_STAGE_ITERATIONS, _AVERAGED_ITERATIONS = 24, 16
_MOMENTUM = 0.7
_MAX_RELATIVE_STEP = 4.0
_MIN_BATCH_SIZE, _MAX_BATCH_FACTOR = 2048, 64
_MAX_NOISE_ELEMENTS, _MAX_NOISE_ROWS = 2**24, 2**18


@dataclass
class FitProgress:
    """The schedule's state for one group, from which a fit resumes."""

    temperature: float
    batch_factor: int = 1
    iteration_count: int = 0
    chi_squared: float = math.inf  # The last estimate for the current offsets; infinite during a stage.
    upper_bound: float = math.inf  # That estimate plus two standard errors.


def get_initial_temperature(radii: Tensor) -> float:
    """Within one stage, the offsets can move by a few times the largest radius."""
    return max(float(radii.median()) / 8, float(radii.max()) / 32) or 1.0


class GroupFitter:
    """Fits one group. With a process group, each rank draws a part of every batch of noise.

    Args:
        scores: The group's atoms as keys, and their offsets as the bias. The queries are empty, and only
            give the device and the dtype.
        weights: [N] float64 target probabilities of the atoms.
        reg: The temperature of the pairing that is being fitted. 0 is the argmax.
    """

    def __init__(
        self,
        scores: PairwiseScores,
        weights: Tensor,
        reg: float,
        generator: torch.Generator,
        process_group: ProcessGroup | None,
    ) -> None:
        if len(weights) * scores.keys.shape[1] <= KEY_CHUNK_ELEMENTS:
            ((_, keys),) = iterate_key_chunks(scores, scores.compute_dtype)
            scores = PairwiseScores(scores.queries, keys, scores.bias)
        self.scores, self.weights, self.offsets = scores, weights, scores.bias.double()
        self.reg, self.generator, self.process_group = reg, generator, process_group
        self.world_size = 1 if process_group is None else dist.get_world_size(process_group)

    def _generate_noise(self, sample_count: int) -> Iterator[Tensor]:
        """Yields this rank's share of at least `sample_count` samples, in bounded chunks."""
        queries, local_count = self.scores.queries, -(-sample_count // self.world_size)
        max_rows = min(max(_MAX_NOISE_ELEMENTS // queries.shape[1], 1024), _MAX_NOISE_ROWS)
        for start in range(0, local_count, max_rows):
            noise = queries.new_empty(min(max_rows, local_count - start), queries.shape[1])
            yield noise.normal_(generator=self.generator)

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self.process_group is not None:
            dist.all_reduce(values, group=self.process_group)
        return values

    def _make_scores(self, noise: Tensor, temperature: float) -> PairwiseScores:
        bias = (self.offsets / temperature).to(noise.dtype)
        return self.scores._replace(queries=noise / temperature, bias=bias)

    def estimate_masses(self, temperature: float, sample_count: int) -> Tensor:
        """Averages each atom's softmax probability, by a log-sum-exp over atoms and then one over noise."""
        masses = torch.zeros_like(self.weights)
        for noise in self._generate_noise(sample_count):
            scores = self._make_scores(noise, temperature)
            noise_bias = reduce_pairwise(scores, "logsumexp").log_sum_exp.neg_()
            for atoms, points in iterate_key_chunks(scores, noise.dtype):
                transposed = PairwiseScores(points, scores.queries, noise_bias)
                masses[atoms] += (
                    reduce_pairwise(transposed, "logsumexp").log_sum_exp + scores.bias[atoms]
                ).exp()
        masses = self._sum_over_ranks(masses)
        return masses / masses.sum()

    def estimate_chi_squared(self, temperature: float, threshold: float) -> tuple[float, float]:
        """Returns an unbiased estimate of the pairing's chi-squared divergence, and its standard error.

        It samples until the standard error is a tenth of `threshold`, or the estimate is clearly above it.
        """
        atom_count, counts = len(self.weights), torch.zeros_like(self.weights, dtype=torch.int64)
        sample_count = math.ceil(max(2 * math.sqrt(2 * atom_count), 64) / max(threshold, DEFAULT_THRESHOLD))
        while True:
            new_counts = torch.zeros_like(counts)
            for noise in self._generate_noise(sample_count):
                scores = self._make_scores(noise, temperature or 1.0)
                index = reduce_pairwise(scores, "draw" if temperature else "argmax", self.generator).key_index
                new_counts += index.bincount(minlength=atom_count)
            counts += self._sum_over_ranks(new_counts)
            total = int(counts.sum())
            estimate = float((counts * (counts - 1) / self.weights).sum()) / (total * (total - 1)) - 1
            standard_error = math.sqrt(4 * max(estimate, 0) / total + 2 * atom_count / total**2)
            if standard_error <= threshold / 10 or estimate - 5 * standard_error > threshold:
                return estimate, standard_error
            sample_count = total // 2

    def _run_stage(self, progress: FitProgress, batch_size: int, on_update: Callable[[], None]) -> None:
        velocity, average = torch.zeros_like(self.offsets), torch.zeros_like(self.offsets)
        progress.chi_squared = progress.upper_bound = math.inf
        for iteration in range(_STAGE_ITERATIONS):
            mass_deficit = 1 - self.estimate_masses(progress.temperature, batch_size) / self.weights
            velocity.mul_(_MOMENTUM).add_(
                mass_deficit.clamp_(min=-_MAX_RELATIVE_STEP), alpha=progress.temperature
            )
            offsets = self.offsets + velocity
            offsets -= offsets.median()  # Keeps most offsets small, where float32 resolves them best.
            if iteration >= _STAGE_ITERATIONS - _AVERAGED_ITERATIONS:
                average.add_(offsets, alpha=1 / _AVERAGED_ITERATIONS)
            self.offsets = average if iteration == _STAGE_ITERATIONS - 1 else offsets
            progress.iteration_count += 1
            on_update()

    def fit(
        self, progress: FitProgress, threshold: float, max_iterations: int, on_update: Callable[[], None]
    ) -> None:
        """Runs stages until the estimate is below `threshold`, and calls `on_update` after each change."""
        atom_count = len(self.weights)
        if atom_count == 1:
            progress.chi_squared = progress.upper_bound = 0.0
        base_batch_size = max(math.ceil(atom_count * DEFAULT_THRESHOLD / threshold), _MIN_BATCH_SIZE)
        for _ in range(-(-max_iterations // _STAGE_ITERATIONS)):
            if progress.upper_bound <= threshold:
                return
            previous_estimate = progress.chi_squared
            self._run_stage(progress, base_batch_size * progress.batch_factor, on_update)
            estimate, standard_error = self.estimate_chi_squared(self.reg, threshold)
            progress.chi_squared, progress.upper_bound = estimate, estimate + 2 * standard_error
            on_update()
            if progress.upper_bound <= threshold:
                return
            is_noise_limited = progress.temperature <= self.reg or (
                estimate > 0.6 * previous_estimate
                and self.estimate_chi_squared(progress.temperature, threshold)[0]
                > max(threshold, estimate / 2) / 2
            )
            if not is_noise_limited:
                progress.temperature = max(progress.temperature / 2, self.reg)
            # Near the threshold, the sampling noise of the base batch size is a large part of the error.
            if is_noise_limited or (estimate < 2 * threshold and progress.batch_factor == 1):
                progress.batch_factor = min(2 * progress.batch_factor, _MAX_BATCH_FACTOR)
