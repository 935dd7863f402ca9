"""One object that holds the conventions which training and sampling must share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels import sampling
from fmkernels.coupling.conditions import Conditions
from fmkernels.coupling.training import apply_coupling, check_coupling
from fmkernels.manifolds import Euclidean
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.model import Model, ModelCall, State, Structure, to_batch_times
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path
from fmkernels.training.interpolation import interpolate
from fmkernels.training.loss_options import validate_loss_options
from fmkernels.training.losses import flow_matching_loss
from fmkernels.training.padding import replace_padding
from fmkernels.training.times import TimeSampler


class FlowMatching(TimeSampler):
    """Holds a path, a prediction type, a time distribution and loss options, and applies them to every call.

    Args:
        path: The probability path, including the direction of time.
        prediction: What the model outputs: "velocity", "data", "noise" or "score".
        distribution: A distribution of `sample_time`, or a function `(n, device=, generator=)` that returns
            [n] times.
        mean, std, scale, concentration, shift: As for `sample_time`. `shift` applies only to training times.
        penalty, delta, weighting, power, reduction: As for `flow_matching_loss`.
        coupling: "independent", or "ot" to pair each batch with its noise by `ot_permutation`, on the path's
            manifold. On a GPU, pairing synchronizes.

    Raises:
        ValueError, TypeError: If an option is invalid, as in those two functions.

    >>> flow = fm.FlowMatching(path=fm.LinearPath().reversed(), distribution="logit_normal", shift=3.0)
    >>> model = lambda x, t: torch.full_like(x, -4.0)
    >>> flow.compute_loss(model, torch.full((2, 1), 5.0), noise=torch.ones(2, 1))
    tensor(0.)
    >>> flow.sample(model, torch.ones(1, 1), steps=4)
    tensor([[5.]])
    """

    coupling = "independent"  # Pickles of release 0.2.0 lack this attribute.

    def __init__(
        self,
        *,
        path: Path = LINEAR,
        prediction: str = "velocity",
        distribution: str | Callable[..., Tensor] = "uniform",
        mean: float | None = None,
        std: float | None = None,
        scale: float | None = None,
        concentration: tuple[float, float] | None = None,
        shift: Tensor | float | None = None,
        penalty: str = "l2",
        delta: Tensor | float | None = None,
        weighting: str | None = None,
        power: float | None = None,
        reduction: str = "mean",
        coupling: str = "independent",
    ) -> None:
        super().__init__(
            path, distribution, shift, mean=mean, std=std, scale=scale, concentration=concentration
        )
        path.check_prediction(prediction, 0.5)
        check_coupling(coupling)
        self.prediction, self.coupling = prediction, coupling
        self.loss_options: dict[str, Any] = {
            "penalty": penalty,
            "delta": delta,
            "weighting": weighting,
            "power": power,
            "reduction": reduction,
        }
        validate_loss_options(torch.empty(0), weight=None, mask=None, denominator=None, **self.loss_options)

    def compute_loss(
        self,
        model: Model,
        data: State,
        *,
        model_kwargs: Mapping[str, object] | None = None,
        noise: State | LazyNoise | None = None,
        t: Tensor | float | None = None,
        z: State | LazyNoise | None = None,
        weight: State | float | None = None,
        mask: State | bool | None = None,
        denominator: State | float | None = None,
        groups: Tensor | None = None,
        conditions: Conditions = None,
        generator: torch.Generator | None = None,
    ) -> State:
        """Runs a training step up to `backward`: draws times and noise, interpolates, and calls the model.

        Args:
            model: Called as `model(x_t, t, **model_kwargs)`, as in `sample`. It returns its prediction, an
                object with the prediction as its `sample` attribute, or a 1-tuple.
            data: The batch, [B, ...], or a tuple or dict of such tensors that share their times.
            model_kwargs: The model's conditioning.
            noise: The source samples, with data's structure and shapes. The default is lazy noise, or uniform
                points on a manifold.
            t: The times: a float, or a tensor aligned from the left with `data`. By default [B] are drawn.
            z: The auxiliary noise of a path that has one. The default is lazy noise.
            weight, mask, denominator: As for `flow_matching_loss`. With several tensors of data, each is one
                value for all, or a container with data's structure. Where `mask` is false, the model gets
                x_t as if any NaN or infinite padding were 0, or any invalid point were valid.
            groups, conditions: As for `ot_permutation`, with coupling="ot". One of them is required if
                `model_kwargs` holds a tensor with a row for each sample. `conditions=()` declares that no
                such tensor is a condition.
            generator: The source of the times and noise. The default is torch's.

        Returns:
            The result of `flow_matching_loss`. With several tensors of data it is the sum of their losses, or
            for reduction="none" a container of them.

        Raises:
            ValueError, TypeError: As for `flow_matching_loss`, or if a structure differs from data's.
        """
        structure = Structure(data, "data")
        leaves = _flatten_batch(structure, data)
        call = ModelCall(model, data, model_kwargs, on_write="allow", check_output=None, name="data")
        paths = (
            self.path.get_leaf_paths(structure)
            if isinstance(self.path, GeodesicPath)
            else [self.path] * len(leaves)
        )
        if t is None:
            t = self.sample_time(leaves[0].shape[0], device=leaves[0].device, generator=generator)
        t = to_batch_times("t", t, leaves[0])
        if noise is None and self.coupling != "independent":
            noise = structure.pack([_sample_source(*pair, generator) for pair in zip(paths, leaves)])
        pairing = {"groups": groups, "conditions": conditions, "manifold": self.path.manifold, "mask": mask}
        noise = apply_coupling(self.coupling, noise, data, model_kwargs=model_kwargs, **pairing)
        noises = [None] * len(leaves) if noise is None else structure.flatten("noise", noise)
        zs = [None] * len(leaves) if z is None else structure.flatten("z", z)
        masks = structure.broadcast("mask", mask)
        path_arguments = [
            _prepare_path_arguments(*arguments, generator)
            for arguments in zip(paths, leaves, noises, zs, masks)
        ]

        x_ts = [interpolate(t=t, **arguments) for arguments in path_arguments]
        preds, _ = call.evaluate(x_ts, [t], guided=False)
        for suffix, pred, path, leaf in zip(structure.get_leaf_names(""), preds, paths, leaves):
            _check_output(suffix, pred, path, leaf, self.prediction)
        options = {"t": t, "prediction": self.prediction, **self.loss_options}
        losses = [
            flow_matching_loss(
                pred, weight=leaf_weight, mask=leaf_mask, denominator=divisor, **arguments, **options
            )
            for pred, arguments, leaf_weight, leaf_mask, divisor in zip(
                preds,
                path_arguments,
                structure.broadcast("weight", weight),
                masks,
                structure.broadcast("denominator", denominator),
            )
        ]
        return structure.pack(losses) if options["reduction"] == "none" else sum(losses[1:], losses[0])

    def sample(self, model: Model, x: State, **options: Any) -> State:
        """Calls `fm.sample` with this object's path and prediction.

        Args:
            model: The model that `compute_loss` trained.
            x: The initial noise.
            **options: The other options of `fm.sample`, such as `steps` and `model_kwargs`.

        Returns:
            The result of `fm.sample`.

        Raises:
            TypeError: If `options` has `path` or `prediction`.
        """
        return sampling.sample(model, x, path=self.path, prediction=self.prediction, **options)

    def _get_options(self) -> dict[str, object]:
        return {
            "path": self.path,
            "prediction": self.prediction,
            **super()._get_options(),
            **self.loss_options,
            "coupling": None if self.coupling == "independent" else self.coupling,
        }


def _flatten_batch(structure: Structure, data: State) -> Sequence[Tensor]:
    leaves = structure.flatten("data", data)
    for name, leaf in zip(structure.get_leaf_names(), leaves):
        validation.check_batch(name, leaf)
        if leaf.shape[0] != leaves[0].shape[0]:
            raise ValueError(
                f"{name} needs a batch dimension of size {leaves[0].shape[0]}; got {list(leaf.shape)}"
            )
    return leaves


def _prepare_path_arguments(
    path: Path,
    data: Tensor,
    noise: Tensor | LazyNoise | None,
    z: Tensor | LazyNoise | None,
    mask: Tensor | bool | None,
    generator: torch.Generator | None,
) -> dict[str, Any]:
    """Returns the arguments that `interpolate` and the loss share, with any missing noise drawn."""
    data = replace_padding("data", data, mask, path)
    noise = (
        _sample_source(path, data, generator)
        if noise is None
        else replace_padding("noise", noise, mask, path)
    )
    if path.needs_z:
        z = lazy_noise(data, generator=generator) if z is None else replace_padding("z", z, mask)
    return {"noise": noise, "data": data, "path": path, "z": z}


def _check_output(suffix: str, output: Tensor, path: Path, data: Tensor, prediction: str) -> None:
    validation.check_field(f"model_output{suffix}", output)
    is_tangent = path.manifold is not None and prediction == "velocity"
    expected = path.manifold.get_tangent_shape(data.shape) if is_tangent else data.shape
    if output.shape != expected:
        raise ValueError(
            f"model_output{suffix} has shape {list(output.shape)}, but the target for data{suffix} has "
            f"{list(expected)}"
        )


def _sample_source(path: Path, data: Tensor, generator: torch.Generator | None) -> Tensor | LazyNoise:
    if path.manifold is None:
        return lazy_noise(data, generator=generator)
    if isinstance(path.manifold, Euclidean):
        return lazy_noise(data, generator=generator).tensor()
    dtype = torch.promote_types(data.dtype, torch.float32)
    return path.manifold.sample_uniform(data.shape, generator=generator, device=data.device, dtype=dtype)
