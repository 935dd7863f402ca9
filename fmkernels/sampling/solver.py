"""The step rule of continuous flows, which `sample`, `Stepper`, likelihoods and the drop-ins share."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fmkernels.model import State, Structure
from fmkernels.model.sharding import MaxReducer, make_max_reducer
from fmkernels.model.writes import copy_tensor
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path
from fmkernels.sampling.grids import Times
from fmkernels.sampling.guidance.options import GuidanceOption, to_guidance
from fmkernels.sampling.leaf import Leaf, NoiseSampler
from fmkernels.sampling.loop import StepRule
from fmkernels.sampling.masks import Inpaint, InpaintSchedule, split_inpaint
from fmkernels.sampling.methods.adaptive import DormandPrince
from fmkernels.sampling.methods.fixed import get_fixed_stages
from fmkernels.sampling.methods.grid import Grid
from fmkernels.sampling.methods.spec import validate_method
from fmkernels.sampling.spec import resolve_spec
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.stochastic.coefficients import NoiseLevel

type Transform = Callable[[float, State], State]


def _validate_state(structure: Structure, x: State) -> list[Tensor]:
    tensors = []
    for name, value in zip(structure.get_leaf_names(), structure.flatten("x", x)):
        validation.check_field(name, value)
        tensors.append(value.tensor() if isinstance(value, LazyNoise) else value)
        if value.device != tensors[0].device:
            raise ValueError(
                f"{name} is on device {value.device}, but the first tensor is on {tensors[0].device}"
            )
    return tensors


def _validate_noise_source(
    generator: torch.Generator | None, noise_sampler: NoiseSampler | None
) -> NoiseSampler:
    validation.check_generator(generator)
    if noise_sampler is None:
        return functools.partial(lazy_noise, generator=generator)
    validation.check_callable("noise_sampler", noise_sampler)
    if generator is not None:
        raise ValueError("pass generator or noise_sampler, not both")
    return noise_sampler


class Solver(StepRule):
    """Runs the stages of a method on each leaf of the state `x`. `sample` documents the arguments."""

    is_editable = False
    """Whether the caller may edit the state between steps. A callback may always do so."""

    def __init__(
        self,
        x: State,
        *,
        steps: int | None = None,
        times: Times | Grid | None = None,
        method: str = "euler",
        path: Path | None = LINEAR,
        prediction: str = "velocity",
        guidance: GuidanceOption | State = None,
        frozen: State = None,
        inpaint: Inpaint | None = None,
        transform: Transform | None = None,
        eta: NoiseLevel = 0.0,
        diffusion: NoiseLevel | None = None,
        last_step: str = "sample",
        generator: torch.Generator | None = None,
        noise_sampler: NoiseSampler | None = None,
        return_log_density: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        structure = Structure(x)
        tensors = _validate_state(structure, x)
        noise_sampler = _validate_noise_source(generator, noise_sampler)
        if transform is not None:
            validation.check_callable("transform", transform)
        method_spec = validate_method(
            method,
            eta=eta,
            diffusion=diffusion,
            last_step=last_step,
            return_log_density=return_log_density,
            rtol=rtol,
            atol=atol,
        )
        self.spec = spec = resolve_spec(
            structure,
            tensors,
            method_spec,
            path=path,
            prediction=prediction,
            steps=steps,
            times=times,
            inpaint=inpaint,
        )
        super().__init__(structure, spec.grid.times)
        self._transform = transform
        self._reduce_max: MaxReducer | None = None

        self._build_leaves(tensors, noise_sampler, return_log_density)
        self._set_masks(frozen, inpaint)
        self._set_guidance(guidance)
        self._build_stages()
        self._load_next_stage()

    def _build_leaves(
        self, tensors: list[Tensor], noise_sampler: NoiseSampler, return_log_density: bool
    ) -> None:
        suffixes = self.structure.get_leaf_names("")
        self.leaves = [self.spec.build_leaf(index, x, suffixes[index]) for index, x in enumerate(tensors)]
        for leaf in self.leaves:
            if self.is_editable:
                leaf.is_editable = True
            else:
                leaf.bind_modes()
            if self.spec.method.noise_scale is not None:
                leaf.noise_sampler = noise_sampler
                leaf.log_densities = [] if return_log_density else None

    def _set_masks(self, frozen: State, inpaint: Inpaint | None) -> None:
        if frozen is not None:
            for leaf, mask in zip(self.leaves, self.structure.broadcast("frozen", frozen)):
                if mask is not None:
                    leaf.set_frozen(mask)
        if inpaint is not None:
            for leaf, known in zip(self.leaves, split_inpaint(inpaint, self.structure)):
                if known is not None:
                    leaf.set_inpaint(known, InpaintSchedule(self.spec.flow, self.times[0]))

    def _set_guidance(self, guidance: GuidanceOption | State) -> None:
        self._has_guidance_schedule = False
        if guidance is None:
            return
        for leaf, option in zip(self.leaves, self.structure.broadcast("guidance", guidance)):
            options = to_guidance(1.0 if option is None else option)
            if self.spec.method.is_adaptive and options.apg is not None and options.apg.momentum:
                raise ValueError(
                    "APG's momentum depends on the step sizes, so it requires a fixed-step method"
                )
            leaf.set_guidance(options)
            self._has_guidance_schedule |= options.interval is not None or callable(options.scale)
        if not self._has_guidance_schedule:
            self._update_guidance_scales(self.times[0])

    def _build_stages(self) -> None:
        flow, method, grid, _ = self.spec
        self._stages = () if method.is_adaptive else get_fixed_stages(flow, method, grid)
        self._stage_iterator: Iterator[Stage] = iter(self._stages)
        if method.is_adaptive:
            controller = DormandPrince(self.leaves, self.spec, self._report_dense_output, self._share_norms)
            self._stage_iterator = controller.generate_stages()

    def share_step_sizes(self, model: object) -> None:
        """Makes the ranks of a sharded `model` take the same adaptive steps, or they would hang."""
        if self.spec.method.is_adaptive:
            self._reduce_max = make_max_reducer(model)

    def _share_norms(self, norms: list[float]) -> list[float]:
        return norms if self._reduce_max is None else self._reduce_max(norms)

    def get_leaves(self) -> list[Tensor]:
        return [leaf.model_input for leaf in self.leaves]

    def get_call_times(self, stage: Stage) -> tuple[float, ...]:
        """Returns the model's time arguments in `stage`."""
        return (stage.t,)

    def get_planned_times(self) -> Sequence[tuple[float, ...]]:
        return [self.get_call_times(stage) for stage in self._stages]

    def _load_next_stage(self) -> None:
        self._stage = stage = next(self._stage_iterator, None)
        if stage is None:
            self.call_times, self.guided, self.done = (self.times[-1],), False, True
            return
        self.call_times = self.get_call_times(stage)
        if self._has_guidance_schedule:
            self._update_guidance_scales(stage.t if stage.t_guidance is None else stage.t_guidance)

    def _update_guidance_scales(self, t: float) -> None:
        self.guided = False
        for leaf in self.leaves:
            self.guided |= leaf.update_guidance_scale(t)

    def advance(self, outputs: Sequence[Tensor], unconds: Sequence[Tensor] | None) -> None:
        stage, leaves = self._stage, self.leaves
        if stage is None:
            raise RuntimeError("the solve is done; create a new Stepper for another")
        if not self.structure.is_tensor:  # An invalid output must not leave only some leaves advanced.
            for index, leaf in enumerate(leaves):
                leaf.check_output("model_output", outputs[index])
                if unconds is not None:
                    leaf.check_output("uncond_output", unconds[index])
        index, unconds = 0, unconds or outputs
        for leaf in leaves:  # `zip` would add a tenth to the host time of a step.
            point_name = leaf.advance(stage, outputs[index], unconds[index])
            index += 1  # noqa: SIM113
        if point_name == "x" and (self.observers or self.callback is not None or self._transform is not None):
            self.finish_step()
        self._load_next_stage()

    def finish_step(self) -> None:
        if self._transform is not None:
            points = [leaf.export_point() for leaf in self.leaves]
            transformed = self._transform(self.times[self.step_count + 1], self.structure.pack(points))
            replaced = self._find_replacements("transform(t, x)", transformed, points)
            for leaf, point in zip(self.leaves, points):
                leaf.set_point(copy_tensor(replaced[leaf], leaf.compute_dtype) if leaf in replaced else point)
        super().finish_step()

    def _report_dense_output(self) -> bool:
        """Finishes a step of the grid within an adaptive step, and returns whether that changed the state."""
        before = [] if self.callback is None else [leaf.model_input.clone() for leaf in self.leaves]
        self.finish_step()
        is_edited = any(not torch.equal(old, leaf.model_input) for old, leaf in zip(before, self.leaves))
        return is_edited or self._transform is not None

    def _find_replacements(self, name: str, x: State, current: Sequence[Tensor]) -> dict[Leaf, Tensor]:
        """Returns the tensors of `x` that are not those of `current`, by leaf."""
        replacements = {}
        for leaf, new, old in zip(self.leaves, self.structure.flatten(name, x), current):
            if new is not old:
                leaf.check_tensor(name, new)
                replacements[leaf] = new.tensor() if isinstance(new, LazyNoise) else new
        return replacements

    def load_edits(self, name: str, x: State) -> None:
        for leaf, tensor in self._find_replacements(name, x, self.get_leaves()).items():
            leaf.replace_model_input(copy_tensor(tensor, leaf.spec.dtype))
        for leaf in self.leaves:
            leaf.is_editable = True  # The caller may also have written the tensors in place.

    def copy_state(self) -> State:
        """Returns a copy of the state after the last complete step, in fp32 or better."""
        for leaf in self.leaves:
            if leaf.input_name == "x":
                leaf.merge_edits()
        return self.structure.pack([copy_tensor(x.registers["x"], x.compute_dtype) for x in self.leaves])

    @property
    def log_density(self) -> State:
        """With `return_log_density`, the log-densities of the steps so far: [steps, B] for each tensor."""
        return self.structure.pack([leaf.stack_log_densities() for leaf in self.leaves])
