"""The point x_t on a path, and the path's velocity there."""

import torch
from torch import Tensor

from fmkernels.formula import COMPUTE_DTYPE, INPUT_DTYPE, Program, formula, program, store
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.paths.affine import is_default_linear
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import DATA, build_velocity, build_x_t, get_checked_inputs


@formula
def build_path_program(
    spec: PathSpec, x_t_dtype: torch.dtype | str | None, velocity_dtype: torch.dtype | str | None
) -> Program:
    """Stores x_t and the velocity, each in its dtype. A dtype of None omits that result."""
    results = []
    for build_value, dtype in ((build_x_t, x_t_dtype), (build_velocity, velocity_dtype)):
        if dtype is not None:
            validation.check_dtype(None if dtype in (INPUT_DTYPE, COMPUTE_DTYPE) else dtype)
            results.append(store(build_value(spec), DATA, dtype))
    name = "sample_path" if len(results) == 2 else "target_velocity" if x_t_dtype is None else "interpolate"
    return program(*results, name=name, checked=get_checked_inputs(spec))


# By is_reversed. Calls with default options skip lowering, since on a GPU their cost is the host's time.
_DEFAULT_PROGRAMS = {
    is_reversed: build_path_program(PathSpec("linear", is_reversed), INPUT_DTYPE, None)
    for is_reversed in (False, True)
}


def interpolate(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes the point on the path at time t: x_t = alpha(t) data + beta(t) noise, for an affine path.

    Args:
        noise: The source samples, with data's shape: a tensor or lazy noise.
        data: The target samples, [B, ...].
        t: A float, or a tensor aligned from the left with `data`, such as [B], in [0, 1].
        path: The path from noise to data.
        z: The auxiliary noise of a path that has one, such as `BridgePath`, with data's shape.
        dtype: The result's dtype. The default is data's.

    Returns:
        x_t, with data's shape.

    Raises:
        ValueError: If a shape or device differs, `t` is out of range, or `z` does not suit the path.
        TypeError: If a tensor is not floating-point, or `path` is not a path.

    >>> fm.interpolate(torch.zeros(2, 2), torch.ones(2, 2), torch.tensor([0.0, 0.5]))
    tensor([[0.0000, 0.0000],
            [0.5000, 0.5000]])
    """
    if z is None and dtype is None and is_default_linear(path, t):
        return run(_DEFAULT_PROGRAMS[path.is_reversed], {"data": data, "noise": noise, "t": t})[0]
    check_path(path)
    if isinstance(path, GeodesicPath):
        return path.evaluate(noise, data, t, z, dtype, True, False)[0]
    spec, operands = path.lower(noise, data, t, z, None, True, False)
    return run(build_path_program(spec, dtype or INPUT_DTYPE, None), operands)[0]


def target_velocity(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
) -> Tensor:
    """Computes the regression target dx_t/dt: alpha'(t) data + beta'(t) noise, for an affine path.

    Args:
        noise, data, t, path, z: As for `interpolate`.

    Returns:
        The velocity in fp32, with data's shape. On `SO3` it is a rotation vector, [..., 3].

    Raises:
        ValueError, TypeError: As for `interpolate`.

    >>> fm.target_velocity(torch.tensor([1.0]), torch.tensor([5.0]), 0.25)
    tensor([4.])
    """
    check_path(path)
    if isinstance(path, GeodesicPath):
        return path.evaluate(noise, data, t, z, None, False, True)[0]
    spec, operands = path.lower(noise, data, t, z, None, False, True)
    return run(build_path_program(spec, None, COMPUTE_DTYPE), operands)[0]


def sample_path(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `interpolate` and `target_velocity` in one pass.

    Args:
        noise, data, t, path, z: As for `interpolate`.
        dtype: The dtype of x_t. The default is data's.

    Returns:
        `(x_t, target)`, each with data's shape. The target is fp32.

    Raises:
        ValueError, TypeError: As for `interpolate`.

    >>> fm.sample_path(torch.tensor([1.0]), torch.tensor([5.0]), 0.25)
    (tensor([2.]), tensor([4.]))
    """
    check_path(path)
    if isinstance(path, GeodesicPath):
        x_t, target = path.evaluate(noise, data, t, z, dtype, True, True)
        return x_t, target
    spec, operands = path.lower(noise, data, t, z, None, True, True)
    x_t, target = run(build_path_program(spec, dtype or INPUT_DTYPE, COMPUTE_DTYPE), operands)
    return x_t, target
