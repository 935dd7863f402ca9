"""Keeps the invalid values that a loss mask excludes from reaching the model.

The loss ignores them, but a NaN in the model's input would make the gradients of its weights NaN.
"""

from torch import Tensor

from fmkernels.formula import INPUT_DTYPE, Program, field, formula, less, program, store, where
from fmkernels.formula import mask as mask_input
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import run
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path


@formula
def _build_program(name: str) -> Program:
    x = field(name)
    is_kept = less(where(1 - mask_input("mask"), x - x), 1)  # x - x is NaN unless x is finite.
    return program(store(where(is_kept, x), x, INPUT_DTYPE), name="replace_padding")


def replace_padding[Field: Tensor | LazyNoise | None](
    name: str, x: Field, mask: Tensor | bool | None, path: Path = LINEAR
) -> Field | Tensor:
    """Returns `x` with 0, or a point of path's manifold, for each invalid value that `mask` excludes.

    Valid values are kept, since a model may attend to context that its loss excludes.
    """
    if mask is None or not isinstance(x, Tensor):
        return x
    if isinstance(path, GeodesicPath):
        return path.replace_padding(name, x, mask)
    return run(_build_program(name), {name: x, "mask": mask})[0]
