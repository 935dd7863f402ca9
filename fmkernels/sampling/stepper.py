"""The solvers of `sample`, for callers who own their sampling loop."""

from typing import Any

from fmkernels.model.writes import copy_tensor, is_traced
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
    _versions: list[int] | None = None  # Those of `x`, while it is an intermediate point.

    def _load_assignment(self) -> None:
        if self._versions is not None:
            self.check_versions(self._versions, "within a step; assign to stepper.x instead")
        if self.x is not self.leaves[0].visible:
            self.load_edits("stepper.x", self.x)
            self.x = self.pack_visible()
            self._record_versions()

    def _record_versions(self) -> None:
        self._versions = None if is_traced() or self.leaves[0].visible_name == "x" else self.get_versions()

    @property
    def state(self) -> Any:
        """A copy of the state after the last complete step, in fp32 or better."""
        self._load_assignment()
        for leaf in self.leaves:
            if leaf.visible_name == "x":
                leaf.merge_edits()
        return self.structure.pack(
            [copy_tensor(leaf.registers["x"], leaf.compute_dtype) for leaf in self.leaves]
        )

    def step(self, output: Any, uncond: Any = None) -> list[Any]:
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
        self._load_assignment()
        states: list[Any] = []
        self.observers = [states.append]
        self.advance(output, uncond)
        self._record_versions()
        return states
