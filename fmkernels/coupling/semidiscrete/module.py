"""The `SemiDiscreteCoupling` module."""

import contextlib
import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Self, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fmkernels.coupling import distributed, validation
from fmkernels.coupling.semidiscrete import dataset
from fmkernels.coupling.semidiscrete.duplicates import draw_duplicates
from fmkernels.coupling.semidiscrete.fitting import DEFAULT_THRESHOLD, FitProgress, GroupFitter
from fmkernels.coupling.semidiscrete.target import TargetDistribution
from fmkernels.ops.noise import draw_integers
from fmkernels.ops.pairwise import reduce_pairwise
from fmkernels.ops.progress import open_progress_bar
from fmkernels.ops.tracing import can_read_values
from fmkernels.ops.validation import check_count, check_generator, validate_number

if TYPE_CHECKING:
    from tqdm import tqdm

FORMAT_VERSION = 1


class SavedFit(TypedDict):
    """The extra state of a state dict, which `torch.load` accepts with `weights_only=True`."""

    format_version: int
    fingerprint: int
    reg: float
    axes: Tensor | None
    representatives: Tensor
    offsets: Tensor
    fit_progress: list[dict]
    is_fitted: bool


class SemiDiscreteCoupling(nn.Module):
    """Pairs standard normal noise with a whole data set by optimal transport.

    Noise x is paired with the point j that maximizes <x, data_j> + g_j. `fit` finds the potentials g for
    which each point is chosen with its weight. The module computes on the device of `data`, or on the one
    that `.to()` moves it to. The data itself is not moved, and is streamed if it is on another device.

    Args:
        data: [N, ...] real tensor or NumPy array, which must not change afterward. If it is a
            `numpy.memmap`, a pickle of the coupling refers to its file.
        weights: [N] non-negative weights, normalized within each group. The default is uniform.
        groups: [N] integer labels. Each group is then paired with all of the noise, for conditional models.
        reg: If positive, j is drawn from softmax((<x, data_j> + g_j) / reg + log weights_j).
        projection_dim: Pairs on this many principal components of the data. The projected data is stored.

    Raises:
        ValueError: If `data` is empty or not finite, `weights` or `groups` has the wrong shape, a weight is
            negative, or a group has no weight.

    >>> coupling = fm.SemiDiscreteCoupling(torch.tensor([-1.0, 3.0])).fit(progress=False)
    >>> coupling.pair(torch.tensor([0.8, -1.5, 2.0]))
    tensor([1, 0, 1])
    """

    device_marker: Tensor

    def __init__(
        self,
        data: Tensor | np.ndarray,
        *,
        weights: Tensor | np.ndarray | None = None,
        groups: Tensor | np.ndarray | None = None,
        reg: float = 0.0,
        projection_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.reg = validate_number("reg", reg, 0)
        weights, groups = dataset.convert_array(weights), dataset.convert_array(groups)
        self.target = TargetDistribution(data, weights, groups, projection_dim, self.reg)
        self.sample_shape = self.target.points.shape[1:]
        self.offsets, self.fit_progress = self.target.make_initial_fit(self.reg)
        self.is_fitted = False
        # The fit is not in buffers, which .half() would round and DDP would broadcast at every step.
        self.register_buffer("device_marker", self.offsets.new_empty(0, dtype=torch.uint8), persistent=False)

    @property
    def chi_squared(self) -> float:
        """The estimated chi-squared divergence from the weights, for the worst group, or inf before `fit`."""
        return max(progress.chi_squared for progress in self.fit_progress)

    @property
    def potentials(self) -> Tensor:
        """The [N] potentials g, up to a constant for each group. They are -inf where no mass is assigned."""
        log_weights = self.target.atom_weights.log().nan_to_num(neginf=0.0)
        potentials = self.offsets - (self.reg * log_weights).to(self.offsets)
        return potentials[self.target.representatives]

    def _move_to_module_device(self) -> None:
        device = self.device_marker.device
        if self.offsets.device != device:
            self.offsets = self.offsets.to(device, non_blocking=self.offsets.is_cpu)
            self.target.move_to(device)

    def fit(
        self,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        max_iterations: int = 2400,
        generator: torch.Generator | None = None,
        process_group: distributed.ProcessGroup | None = None,
        progress: bool = True,
    ) -> Self:
        """Fits the potentials. A later call resumes, also after Ctrl-C or `load_state_dict`.

        Args:
            threshold: Stops once the chi-squared divergence between the paired data and the weights is
                estimated to be below this, by two standard errors of at most a tenth of it.
            max_iterations: The most gradient steps of this call for each group, rounded up to 24.
            generator: The source of the noise's seed. The default is torch's global generator.
            process_group: Splits the work over the ranks, which all call `fit` and get the same result.
            progress: Whether to show a progress bar.

        Returns:
            This module.

        Raises:
            RuntimeError: If the estimate is still above twice `threshold` after `max_iterations`.
        """
        with (
            contextlib.nullcontext() if process_group is None else distributed.propagate_errors(process_group)
        ):
            validate_number("threshold", threshold, 0, strict=True)
            check_count("max_iterations", max_iterations, 1)
            check_generator(generator)
        rank = 0 if process_group is None else self._share_state(process_group, threshold, max_iterations)
        self._move_to_module_device()
        seed = int(draw_integers(2**62, (), torch.device("cpu"), generator)) + rank
        noise_generator = torch.Generator(self.offsets.device).manual_seed(seed)
        self.is_fitted, self.offsets = False, self.offsets.clone()  # It may be an inference tensor.
        with open_progress_bar(description="fitting", is_enabled=progress and rank == 0) as progress_bar:
            for group, atoms in enumerate(self.target.split_atoms_by_group()):
                scores = self.target.make_group_scores(atoms, self.offsets)
                weights = self.target.atom_weights[atoms].to(self.offsets.device)
                fitter = GroupFitter(scores, weights, self.reg, noise_generator, process_group)
                on_update = functools.partial(
                    self._store_update, fitter, atoms.to(weights.device), group, progress_bar
                )
                fitter.fit(self.fit_progress[group], threshold, max_iterations, on_update)
        if not self.chi_squared <= 2 * threshold:
            raise RuntimeError(
                f"fit ended at a chi-squared estimate of {self.chi_squared:.3g}, far above "
                f"threshold={threshold:g}, so pairs would not follow the data distribution. "
                "Call fit again to resume, or increase reg."
            )
        self.is_fitted = True
        return self

    def _store_update(self, fitter: GroupFitter, atoms: Tensor, group: int, progress_bar: "tqdm") -> None:
        self.offsets.index_copy_(0, atoms, fitter.offsets.to(self.offsets.dtype))
        progress, group_count = self.fit_progress[group], len(self.fit_progress)
        if not math.isfinite(progress.chi_squared):
            progress_bar.update()
            return
        prefix = f"group {group + 1}/{group_count}, " if group_count > 1 else ""
        status = f"{prefix}iteration {progress.iteration_count}, chi-squared {progress.chi_squared:.3g}"
        progress_bar.set_postfix_str(status, refresh=False)

    def _share_state(self, process_group: distributed.ProcessGroup, *options: float) -> int:
        """Copies rank 0's state to all ranks, and returns this rank."""
        signatures = distributed.gather_objects((self._get_signature(), options), process_group)
        if any(signature != signatures[0] for signature in signatures):
            raise ValueError("every rank must have the same data, weights, groups, reg and options of fit")
        states = [self.get_extra_state()]
        dist.broadcast_object_list(states, group=process_group, group_src=0)
        self.set_extra_state(states[0])
        return dist.get_rank(process_group)

    def pair(
        self, noise: Tensor, *, groups: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Finds the data point of each noise sample, without synchronizing.

        Args:
            noise: [B, ...] standard normal samples with the data's trailing shape, on the module's device.
            groups: [B] labels, required if and only if the coupling has groups.
            generator: The source of randomness for `reg` and for the choice among duplicate points.

        Returns:
            [B] int64 indices, so that `data[index]` is paired with `noise`.

        Raises:
            RuntimeError: If `fit` has not finished.
            ValueError: If a shape or device is wrong, `noise` is not finite, or a label has no data. On a GPU
                the last two would need a synchronization, and give the out-of-range index N instead.
        """
        self._check_pair_arguments(noise, groups)
        check_generator(generator)
        self._move_to_module_device()
        queries, bias = self.target.project_noise(noise), self.offsets
        if self.reg:
            queries, bias = queries / self.reg, bias / self.reg
        scores = self.target.make_scores(queries, bias, groups)
        index = reduce_pairwise(scores, "draw" if self.reg else "argmax", generator).key_index
        sampler = self.target.duplicate_sampler
        return index if sampler is None else draw_duplicates(sampler, index, generator)

    forward = pair

    def _check_pair_arguments(self, noise: Tensor, groups: Tensor | None) -> None:
        if not self.is_fitted:
            raise RuntimeError(
                "pair requires a finished fit: call fit(), or load_state_dict() of a fitted coupling"
            )
        validation.check_points("noise", noise)
        if noise.shape[1:] != self.sample_shape:
            raise ValueError(
                f"noise must have samples of shape {list(self.sample_shape)}, like data; "
                f"got {list(noise.shape[1:])}"
            )
        if noise.device != self.device_marker.device:
            raise ValueError(
                f"noise is on device {noise.device}, but the coupling is on {self.device_marker.device}; "
                "move the coupling with .to()"
            )
        if (groups is None) != (self.target.groups is None):
            raise ValueError(
                "groups must be passed to pair if and only if the coupling was created with groups"
            )
        if can_read_values(noise):
            validation.check_finite("noise", noise)
        if groups is not None:
            validation.check_groups(groups, noise.shape[0])
            if can_read_values(groups):
                self.target.check_labels_have_data(groups)

    def _get_signature(self) -> dict[str, object]:
        projection_dim = None if self.target.axes is None else self.target.axes.shape[1]
        return {
            "data, weights or groups": self.target.fingerprint,
            "reg": self.reg,
            "projection_dim": projection_dim,
        }

    def get_extra_state(self) -> SavedFit:
        """Returns the fit, without the data."""
        return {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.target.fingerprint,
            "reg": self.reg,
            "axes": None if self.target.axes is None else self.target.axes.cpu(),
            "representatives": self.target.representatives,
            "offsets": self.offsets.to("cpu", copy=True),
            "fit_progress": [dataclasses.asdict(progress) for progress in self.fit_progress],
            "is_fitted": self.is_fitted,
        }

    def set_extra_state(self, state: SavedFit) -> None:
        """Restores a fit. Raises ValueError, and changes nothing, if it belongs to another coupling."""
        if state.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"state_dict has format version {state.get('format_version')}; "
                f"this release reads version {FORMAT_VERSION}"
            )
        saved_values = (
            state["fingerprint"],
            state["reg"],
            None if state["axes"] is None else state["axes"].shape[1],
        )
        for (name, value), saved_value in zip(self._get_signature().items(), saved_values):
            if value != saved_value:
                raise ValueError(f"state_dict was fitted with different {name} than this coupling has")
        self.target.restore(state["axes"], state["representatives"].cpu(), state["offsets"].dtype)
        self.offsets = state["offsets"].to(self.offsets.device, copy=True)
        self.fit_progress = [FitProgress(**progress) for progress in state["fit_progress"]]
        self.is_fitted = state["is_fitted"]

    def extra_repr(self) -> str:
        shape = [len(self.offsets), *self.sample_shape]
        return f"data={shape}, reg={self.reg:g}, is_fitted={self.is_fitted}"
