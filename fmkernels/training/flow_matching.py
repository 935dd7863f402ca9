"""One object that holds the conventions which training and sampling must share."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fmkernels import sampling
from fmkernels.manifolds import Euclidean, Manifold
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.model.structure import Structure
from fmkernels.ops import validation
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.paths.shift import shift_time
from fmkernels.training.interpolation import interpolate
from fmkernels.training.loss_options import validate_loss_options
from fmkernels.training.losses import flow_matching_loss
from fmkernels.training.times import sample_time


class FlowMatching:
    """Holds a path, a prediction type, a time distribution and loss options, and applies them to every call.

    Args:
        path: The probability path, including the direction of time.
        prediction: What the model outputs: "velocity", "data", "noise" or "score".
        distribution: A distribution of `sample_time`, or a function `(n, device=, generator=)` that returns
            [n] times.
        mean, std, scale, concentration, shift: As for `sample_time`. `shift` applies only to training times.
        penalty, delta, weighting, power, reduction: As for `flow_matching_loss`.

    Raises:
        ValueError, TypeError: If an option is invalid, as in those two functions.

    >>> flow = fm.FlowMatching(path=fm.LinearPath().reversed(), distribution="logit_normal", shift=3.0)
    >>> model = lambda x, t: torch.full_like(x, -4.0)
    >>> flow.compute_loss(model, torch.full((2, 1), 5.0), noise=torch.ones(2, 1))
    tensor(0.)
    >>> flow.sample(model, torch.ones(1, 1), steps=4)
    tensor([[5.]])
    """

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
    ) -> None:
        check_path(path)
        path.check_prediction(prediction, 0.5)
        time_options = {"mean": mean, "std": std, "scale": scale, "concentration": concentration}
        self.path, self.prediction, self.distribution, self.shift = path, prediction, distribution, shift
        self.time_options: dict[str, Any] = {name: x for name, x in time_options.items() if x is not None}
        self.loss_options: dict[str, Any] = {
            "penalty": penalty,
            "delta": delta,
            "weighting": weighting,
            "power": power,
            "reduction": reduction,
        }
        # Calls on empty tensors validate the options now, and consume no random numbers.
        if not callable(distribution):
            sample_time(0, distribution=distribution, device="cpu", **self.time_options)
        elif self.time_options:
            raise ValueError(f"{next(iter(self.time_options))} is not an option of a callable distribution")
        if shift is not None and not isinstance(shift, Tensor):
            validation.validate_number("shift", shift, 0, strict=True)
        validate_loss_options(torch.empty(0), weight=None, mask=None, denominator=None, **self.loss_options)

    def sample_time(
        self, n: int, *, device: torch.device | str | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws [n] training times, as `compute_loss` does."""
        if callable(self.distribution):
            t = self.distribution(n, device=device, generator=generator)
            return t if self.shift is None else shift_time(t, self.shift, self.path)
        return sample_time(
            n,
            distribution=self.distribution,
            shift=self.shift,
            path=self.path,
            device=device,
            generator=generator,
            **self.time_options,
        )

    def compute_loss(
        self,
        model: Callable[..., Any],
        data: Any,
        *,
        model_kwargs: Mapping[str, Any] | None = None,
        noise: Any = None,
        t: Tensor | float | None = None,
        z: Any = None,
        weight: Any = None,
        mask: Any = None,
        denominator: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any:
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
                value for all, or a container with data's structure.
            generator: The source of the times and noise. The default is torch's.

        Returns:
            The result of `flow_matching_loss`. With several tensors of data it is the sum of their losses, or
            for reduction="none" a container of them.

        Raises:
            ValueError, TypeError: As for `flow_matching_loss`, or if a structure differs from data's.
        """
        validation.check_callable("model", model)
        if model_kwargs is not None and not isinstance(model_kwargs, Mapping):
            raise TypeError(f"model_kwargs must be a dict; got {validation.describe_type(model_kwargs)}")
        structure = Structure(data, "data")
        leaves = structure.flatten("data", data)
        for name, leaf in zip(structure.get_leaf_names("data"), leaves):
            validation.check_batch(name, leaf)
            if leaf.shape[0] != leaves[0].shape[0]:
                raise ValueError(
                    f"{name} needs a batch dimension of size {leaves[0].shape[0]}; got {list(leaf.shape)}"
                )
        paths = self._get_leaf_paths(structure)
        t = self._prepare_times(t, leaves[0], generator)
        noises = [None] * len(leaves) if noise is None else structure.flatten("noise", noise)
        zs = [None] * len(leaves) if z is None else structure.flatten("z", z)
        masks = structure.broadcast("mask", mask)

        x_ts, path_arguments = [], []
        for path, leaf, leaf_noise, leaf_z, leaf_mask in zip(paths, leaves, noises, zs, masks):
            if isinstance(path, GeodesicPath) and leaf_mask is not None:
                leaf = path.replace_padding("data", leaf, leaf_mask)
                if leaf_noise is not None:
                    leaf_noise = path.replace_padding("noise", leaf_noise, leaf_mask)
            if leaf_noise is None:
                leaf_noise = _sample_source(path, leaf, generator)
            if leaf_z is None and path.needs_z:
                leaf_z = lazy_noise(leaf, generator=generator)
            x_ts.append(interpolate(leaf_noise, leaf, t, path=path, z=leaf_z))
            path_arguments.append({"noise": leaf_noise, "data": leaf, "path": path, "z": leaf_z})

        # The model gets a copy of t, since it may scale its argument in place.
        output = model(structure.pack(x_ts), t.clone(), **(model_kwargs or {}))
        preds = structure.flatten_output("model_output", output)
        for suffix, pred, path, leaf in zip(structure.get_leaf_names(""), preds, paths, leaves):
            _check_output(suffix, pred, path, leaf)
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

    def sample(self, model: Callable[..., Any], x: Any, **options: Any) -> Any:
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

    def _get_leaf_paths(self, structure: Structure) -> list[Path]:
        path: Any = self.path
        if path.manifold is None or isinstance(path.manifold, Manifold):
            return [path] * len(structure.keys)
        structure.get_manifolds(path.manifold)  # Raises if the structures differ.
        return [path[key] for key in structure.keys]

    def _prepare_times(self, t: Any, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """At least [B] times, in the dtype that `sample` gives the model."""
        batch_size, dtype = like.shape[0], torch.promote_types(like.dtype, torch.float32)
        if t is None:
            t = self.sample_time(batch_size, device=like.device, generator=generator)
        validation.check_time_type("t", t)
        if not isinstance(t, Tensor):
            return torch.full((batch_size,), t, dtype=dtype, device=like.device)
        return t.to(dtype) if t.ndim else t.to(like.device, dtype).expand(batch_size)

    def __repr__(self) -> str:
        options = {"path": self.path, "prediction": self.prediction, "distribution": self.distribution}
        options |= {**self.time_options, "shift": self.shift, **self.loss_options}
        return f"FlowMatching({', '.join(f'{name}={x!r}' for name, x in options.items() if x is not None)})"


def _check_output(suffix: str, output: Any, path: Path, data: Tensor) -> None:
    validation.check_field(f"model_output{suffix}", output)
    expected = data.shape if path.manifold is None else path.manifold.get_tangent_shape(data.shape)
    if output.shape != expected:
        raise ValueError(
            f"model_output{suffix} has shape {list(output.shape)}, but the target for data{suffix} has "
            f"{list(expected)}"
        )


def _sample_source(path: Path, data: Tensor, generator: torch.Generator | None) -> Any:
    if path.manifold is None:
        return lazy_noise(data, generator=generator)
    if isinstance(path.manifold, Euclidean):
        return lazy_noise(data, generator=generator).tensor()
    dtype = torch.promote_types(data.dtype, torch.float32)
    return path.manifold.sample_uniform(data.shape, generator=generator, device=data.device, dtype=dtype)
