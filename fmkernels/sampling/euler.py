"""One fused Euler step, for a custom sampling loop."""

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, program, store
from fmkernels.ops import run, validation


@formula
def _build_euler_program(is_guided: bool, dtype: torch.dtype | None) -> Program:
    validation.check_dtype(dtype)
    x, velocity, uncond = field("x"), field("velocity"), field("uncond")
    if is_guided:
        velocity = uncond + coefficient("guidance") * (velocity - uncond)
    return program(store(x + coefficient("dt") * velocity, x, dtype), name="euler_step")


_DEFAULT_PROGRAM = _build_euler_program(False, None)


def euler_step(
    x: Tensor,
    velocity: Tensor,
    dt: Tensor | float,
    *,
    uncond: Tensor | None = None,
    guidance: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes x + dt v in one pass, where v is `velocity`, or uncond + guidance (velocity - uncond).

    Args:
        x: The state, of any shape.
        velocity: The model's output, with x's shape.
        dt: The step size: a number, or a tensor aligned with x from the left.
        uncond: The unconditional output for classifier-free guidance, with x's shape.
        guidance: The guidance scale: a number, or a tensor aligned with x from the left.
        dtype: The result's dtype. The default is fp32, so that a loop of steps does not drift in bf16.
        out: A tensor with x's shape to write the result to. It may be one of the inputs.

    Returns:
        The next state, with x's shape.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If shapes or devices differ, only one of `uncond` and `guidance` is given, or `out`
            partly overlaps an input.

    >>> fm.euler_step(torch.zeros(2), torch.ones(2), 0.5, uncond=torch.zeros(2), guidance=3.0)
    tensor([1.5000, 1.5000])
    """
    if uncond is None and guidance is None and dtype is None and out is None:
        return run(_DEFAULT_PROGRAM, {"x": x, "velocity": velocity, "dt": dt})[0]
    is_guided = uncond is not None
    if is_guided is (guidance is None):
        raise ValueError("uncond and guidance require each other; pass both or neither")
    operands = {"x": x, "velocity": velocity, "dt": dt, "uncond": uncond, "guidance": guidance}
    if out is None:
        return run(_build_euler_program(is_guided, dtype), operands)[0]
    validation.check_field("out", out)
    if dtype is not None and dtype != out.dtype:
        raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")
    return run(_build_euler_program(is_guided, out.dtype), operands, (out,))[0]
