"""The solvers of `sample`, for callers who own their sampling loop."""

from collections.abc import Sequence

from fmkernels._torch_compat import get_version
from fmkernels.model import State
from fmkernels.model.writes import check_versions, is_traced
from fmkernels.sampling.solver import Solver


class Stepper(Solver):
    """A solve that takes one model output at a time.

    Until `done`, call the model on `x` at the time `t`, and pass its output to `step`. Between steps you may
    write `x` in place or assign to it. Within a step of several stages, `x` is an intermediate point: an
    assignment moves the state by the same offset, and a write in place raises.

    Args:
        x: The initial state: a tensor, or a tuple, list or dict of tensors. It is copied.
        steps, times, method, path, prediction, guidance, frozen, inpaint, transform, eta, diffusion,
            last_step, generator, noise_sampler, return_log_density, rtol, atol: As for `sample`. With
            `path=None`, the model is the right-hand side of any ODE, and `times` may have any range.

    Attributes:
        x: The model's next input, in the initial dtype. Once `done`, the final state.
        t: The time of that input, as a float.
        times: The grid, as floats.
        guided: Whether `step` requires the unconditional output.
        done: Whether the solve has reached the last time.
        log_density: With `return_log_density`, the [steps, B] log-densities of the steps so far.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If options conflict, or the model's output is unusable at an endpoint of `times`.

    >>> stepper = fm.Stepper(torch.ones(1), steps=10, method="rk4")
    >>> while not stepper.done:
    ...     states = stepper.step(stepper.x)
    >>> stepper.x
    tensor([2.7183])
    """

    is_editable = True
    _versions: Sequence[int] = ()  # The versions of `x`, while it is an intermediate point.

    def _load_next_stage(self) -> None:
        super()._load_next_stage()
        self.t = self.call_times[0]
        self._publish_state()

    def _publish_state(self) -> None:
        self.x = self.pack_state()
        is_intermediate = self.leaves[0].input_name != "x" and not is_traced()
        self._versions = [get_version(leaf) for leaf in self.get_leaves()] if is_intermediate else ()

    def _load_assignment(self) -> None:
        if self._versions:
            explanation = "within a step; assign to stepper.x instead"
            check_versions(self.structure.get_leaf_names(), self.get_leaves(), self._versions, explanation)
        if self.x is not self.leaves[0].model_input:
            self.load_edits("stepper.x", self.x)
            self._publish_state()

    @property
    def state(self) -> State:
        """A copy of the state after the last complete step, in fp32 or better."""
        self._load_assignment()
        return self.copy_state()

    def step(self, output: State, uncond: State = None) -> list[State]:
        """Consumes the model's output at (`x`, `t`).

        Args:
            output: The prediction, with x's structure and shapes. It may be wrapped in a 1-tuple, or in an
                object with a `sample` attribute. It is not read after this call.
            uncond: The unconditional prediction, required while `guided`. If the model reuses its output
                buffer, as a CUDA graph does, clone the first output before the second call.

        Returns:
            The states at the grid times that this call reached: one at the end of a fixed step, none within
            it, and any number for dopri5.

        Raises:
            RuntimeError: If the solve is done.
            ValueError: If an output has the wrong structure or shape.
        """
        if uncond is not None and self.leaves[0].guidance is None:
            raise ValueError("uncond requires guidance")
        self._load_assignment()
        states: list[State] = []
        self.observers = [states.append]
        outputs = self.structure.flatten_output("model_output", output)
        self.advance(outputs, self.structure.flatten_output("uncond_output", uncond) if self.guided else None)
        return states
