"""The solver that `sample`, `Stepper` and the drop-ins share. It consumes one model output at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels._torch_compat import get_version
from fmkernels.model.structure import Structure, unwrap_output
from fmkernels.model.writes import copy_tensor
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.adaptive import DormandPrince, validate_tolerances
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.leaf import Leaf, ManifoldLeaf
from fmkernels.sampling.masks import Inpaint, InpaintSchedule, split_inpaint
from fmkernels.sampling.methods import (
    EXPONENTIAL_METHODS,
    MethodSpec,
    convert_stages,
    get_fixed_stages,
    get_integrand,
    resolve_grid,
    validate_method,
)
from fmkernels.sampling.sde import reject_direction
from fmkernels.sampling.stage import Stage


def _check_manifold_options(method: MethodSpec, prediction: str, inpaint: Inpaint | None) -> None:
    conflicts = {
        f"prediction={prediction!r}": prediction != "velocity",
        f"method={method.name!r}": method.name in EXPONENTIAL_METHODS,
        "eta or diffusion": method.noise_scale is not None,
        "inpaint": inpaint is not None,
    }
    for description, is_set in conflicts.items():
        if is_set:
            raise ValueError(f"{description} requires an affine path, but path lies on a manifold")


class Solver:
    """Until `done`, `advance` takes the model's output at (`x`, `t`). `sample` documents the arguments."""

    is_editable = False

    def __init__(
        self,
        x: Any,
        *,
        steps: int | None = None,
        times: Tensor | Sequence[float] | None = None,
        method: str = "euler",
        path: Path | None = LINEAR,
        prediction: str = "velocity",
        guidance: Any = None,
        frozen: Any = None,
        inpaint: Inpaint | None = None,
        transform: Callable[[float, Any], Any] | None = None,
        eta: float | Callable[[float], float] = 0.0,
        diffusion: float | Callable[[float], float] | None = None,
        last_step: str = "sample",
        generator: torch.Generator | None = None,
        noise_sampler: Callable[[Tensor], Tensor | LazyNoise] | None = None,
        return_log_density: bool = False,
        rtol: float | Tensor | None = None,
        atol: float | Tensor | None = None,
    ) -> None:
        self.structure = structure = Structure(x)
        tensors = self._validate_state(x)
        validation.check_generator(generator)
        for name, function in (("transform", transform), ("noise_sampler", noise_sampler)):
            if function is not None:
                validation.check_callable(name, function)
        if noise_sampler is not None and generator is not None:
            raise ValueError("give generator or noise_sampler, not both")
        spec = validate_method(method, eta, diffusion, last_step, return_log_density)
        tolerances = validate_tolerances(method, rtol, atol)
        manifolds = structure.get_manifolds(getattr(path, "manifold", None))
        if manifolds[0] is not None:
            _check_manifold_options(spec, prediction, inpaint)
            path = path.base_path  # type: ignore[union-attr]

        float64_tensors = [tensor for tensor in tensors if tensor.dtype is torch.float64]
        self.flow = flow = Flow(path, prediction, (float64_tensors or tensors)[0])
        self.times = grid = resolve_grid(flow, method, steps, times)
        is_toward_data = flow.is_toward_data(grid[0], grid[-1])
        if spec.noise_scale is not None and not is_toward_data:
            reject_direction(path, "times")

        self.leaves: list[Leaf] = []
        keep_point = get_integrand(method, is_toward_data) != prediction
        for tensor, suffix, manifold in zip(tensors, structure.get_leaf_names(""), manifolds):
            if manifold is None:
                leaf = Leaf(tensor, suffix, keep_point=keep_point, is_editable=self.is_editable)
            else:
                leaf = ManifoldLeaf(
                    tensor, suffix, manifold, retract=method == "euler", is_editable=self.is_editable
                )
            leaf.constants.update(tolerances)
            if spec.noise_scale is not None:
                leaf.noise_sampler = noise_sampler or functools.partial(lazy_noise, generator=generator)
                leaf.log_densities = [] if return_log_density else None
            self.leaves.append(leaf)
        self._set_masks(frozen, inpaint)
        self._guided_leaves = [] if guidance is None else self._set_guidance(guidance, method)
        self._single_leaf = self.leaves[0] if structure.is_tensor else None

        self.observers: list[Callable[[Any], Any]] = []  # Each is called with the state at each grid time.
        self._transform = transform
        self._callback: Callable[[int, float, Any], Any] | None = None
        self._step_count = 0
        self.guided = self.done = False
        self.stages = None if method == "dopri5" else get_fixed_stages(flow, spec, grid)
        self._stage_iterator = self._make_adaptive_stages() if self.stages is None else iter(self.stages)
        self._load_next_stage()

    def _validate_state(self, x: Any) -> list[Tensor]:
        tensors = []
        for name, value in zip(self.structure.get_leaf_names("x"), self.structure.flatten("x", x)):
            validation.check_field(name, value)
            tensors.append(value.tensor() if isinstance(value, LazyNoise) else value)
            if value.device != tensors[0].device:
                raise ValueError(
                    f"{name} is on device {value.device}, but the first tensor is on {tensors[0].device}"
                )
        return tensors

    def _set_masks(self, frozen: Any, inpaint: Inpaint | None) -> None:
        if frozen is not None:
            for leaf, mask in zip(self.leaves, self.structure.broadcast("frozen", frozen)):
                if mask is not None:
                    leaf.set_frozen(mask)
        if inpaint is not None:
            for leaf, known in zip(self.leaves, split_inpaint(inpaint, self.structure)):
                if known is not None:
                    leaf.set_inpaint(known, InpaintSchedule(self.flow, self.times[0]))

    def _set_guidance(self, guidance: Any, method: str) -> list[tuple[Leaf, Guidance]]:
        guided_leaves = []
        for leaf, options in zip(self.leaves, self.structure.broadcast("guidance", guidance)):
            if not isinstance(options, Guidance):
                options = Guidance(1.0 if options is None else options)
            if method == "dopri5" and options.apg is not None and options.apg.momentum:
                raise ValueError(
                    "APG's momentum depends on the step sizes, so it requires a fixed-step method"
                )
            leaf.set_guidance(options)
            guided_leaves.append((leaf, options))
        return guided_leaves

    def _make_adaptive_stages(self) -> Iterator[Stage]:
        start, end = self.times[0], self.times[-1]
        for t in (start, end):
            self.flow.get_conversion_weights(t, "velocity")  # Raises before the model is called.
        discontinuities = [
            t for _, options in self._guided_leaves for t in options.find_discontinuities(start, end)
        ]
        method = DormandPrince(self.leaves, self.times, discontinuities, self._report_dense_output)
        stages = method.generate_stages()
        return stages if self.flow.prediction == "velocity" else convert_stages(stages, self.flow, "velocity")

    def set_callback(self, callback: Callable[[int, float, Any], Any]) -> None:
        """Calls `callback(index, t, x)` after each step, and continues from its edits of x."""
        self._callback = callback
        for leaf in self.leaves:
            leaf.is_editable = True

    def has_hooks(self) -> bool:
        """Whether anything must run after each step."""
        return bool(self.observers) or self._callback is not None or self._transform is not None

    def has_constant_guidance(self) -> bool:
        return not any(options.interval or callable(options.scale) for _, options in self._guided_leaves)

    def pack_visible(self) -> Any:
        return self.structure.pack([leaf.visible for leaf in self.leaves])

    def get_versions(self) -> list[int]:
        return [get_version(leaf.visible) for leaf in self.leaves]

    def check_versions(self, versions: list[int], explanation: str) -> None:
        """Raises if a tensor of `x` was written since `get_versions` returned `versions`."""
        for leaf, version in zip(self.leaves, versions):
            if get_version(leaf.visible) != version:
                raise ValueError(f"x{leaf.suffix} was modified in place {explanation}")

    def _load_next_stage(self) -> None:
        self._stage = stage = next(self._stage_iterator, None)
        self.x = self.pack_visible() if self._single_leaf is None else self._single_leaf.visible
        if stage is None:
            self.t, self.guided, self.done = self.times[-1], False, True
            return
        self.t = stage.t
        if self._guided_leaves:
            self.guided, t_guidance = False, stage.t if stage.t_guidance is None else stage.t_guidance
            for leaf, options in self._guided_leaves:
                leaf.guidance_scale = options.get_scale(t_guidance)
                self.guided = self.guided or leaf.guidance_scale is not None

    def advance(self, output: Any, uncond: Any = None) -> None:
        stage, leaf = self._stage, self._single_leaf
        if stage is None:
            raise RuntimeError("the solve is done; create a new Stepper for another")
        if uncond is not None and not self._guided_leaves:
            raise ValueError("uncond requires guidance")
        if leaf is None:
            point_name = self._advance_leaves(stage, output, uncond)
        else:
            if not isinstance(output, Tensor):
                output = unwrap_output(output)
            if uncond is not None and not isinstance(uncond, Tensor):
                uncond = unwrap_output(uncond)
            point_name = leaf.advance(stage, output, uncond)
        if point_name == "x" and self.has_hooks():
            self._finish_step()
        self._load_next_stage()

    def flatten_output(self, name: str, output: Any) -> Sequence[Tensor]:
        tensors = self.structure.flatten_output(name, output)
        for leaf, tensor in zip(self.leaves, tensors):
            leaf.check_output(name, tensor)
        return tensors

    def _advance_leaves(self, stage: Stage, output: Any, uncond: Any) -> str:
        outputs = self.flatten_output("model_output", output)
        unconds = self.flatten_output("uncond_output", uncond) if self.guided else outputs
        for leaf, leaf_output, leaf_uncond in zip(self.leaves, outputs, unconds):
            point_name = leaf.advance(stage, leaf_output, leaf_uncond)
        return point_name

    def _flatten_state(self, name: str, x: Any, current: Sequence[Tensor]) -> list[tuple[Leaf, Tensor]]:
        """The leaves for which `x` holds another tensor than `current`, each with that tensor."""
        tensors = self.structure.flatten(name, x)
        replaced = [(leaf, new) for leaf, new, old in zip(self.leaves, tensors, current) if new is not old]
        for leaf, tensor in replaced:
            leaf.check_tensor(name, tensor)
        return [(leaf, x.tensor() if isinstance(x, LazyNoise) else x) for leaf, x in replaced]

    def load_edits(self, name: str, x: Any) -> None:
        """Continues from `x`, in which the caller may have replaced tensors."""
        for leaf, tensor in self._flatten_state(name, x, [leaf.visible for leaf in self.leaves]):
            leaf.replace_visible(copy_tensor(tensor, leaf.spec.dtype))

    def _finish_step(self) -> None:
        self._step_count += 1
        t = self.times[self._step_count]
        if self._transform is not None:
            points = [leaf.export_point() for leaf in self.leaves]
            transformed = self._transform(t, self.structure.pack(points))
            replaced = dict(self._flatten_state("transform(t, x)", transformed, points))
            for leaf, point in zip(self.leaves, points):
                leaf.set_point(copy_tensor(replaced[leaf], leaf.compute_dtype) if leaf in replaced else point)
        if self._callback is not None:
            x = self.pack_visible()
            self._callback(self._step_count - 1, t, x)
            self.load_edits("the callback's x", x)
        for observer in self.observers:
            observer(self.pack_visible())

    def _report_dense_output(self) -> bool:
        """Finishes a step of the grid, and returns whether that changed the state."""
        before: list[Tensor] = (
            [] if self._callback is None else [leaf.visible.clone() for leaf in self.leaves]
        )
        self._finish_step()
        is_edited = any(not torch.equal(old, leaf.visible) for old, leaf in zip(before, self.leaves))
        return is_edited or self._transform is not None

    @property
    def log_density(self) -> Any:
        """With `return_log_density`, the log-densities of the steps so far: [steps, B] for each tensor."""
        if self.leaves[0].log_densities is None:
            raise ValueError("log_density requires return_log_density=True")
        stacks = [
            torch.stack(leaf.log_densities)
            if leaf.log_densities
            else leaf.visible.new_empty((0, *leaf.shape[:1]))
            for leaf in self.leaves
        ]
        return self.structure.pack(stacks)
