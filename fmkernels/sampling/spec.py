"""The validated options of a solve, from which its leaves and its stages are built."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.model import Structure
from fmkernels.model.times import get_time_dtype
from fmkernels.paths import Path
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.geodesic_flow import CurvedFlow, check_geodesic_options, make_geodesic_flows
from fmkernels.sampling.grids import Times
from fmkernels.sampling.leaf import Leaf
from fmkernels.sampling.manifold_leaf import EuclideanLeaf, ManifoldLeaf
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.methods.grid import Grid, resolve_grid
from fmkernels.sampling.methods.spec import MethodSpec
from fmkernels.sampling.stochastic.coefficients import reject_direction


class SolveSpec(NamedTuple):
    flow: Flow
    method: MethodSpec
    grid: Grid
    factor_flows: Sequence[Flow] = ()  # On a `GeodesicPath`, each leaf has a flow of its own.

    @property
    def is_toward_data(self) -> bool:
        return self.flow.is_toward_data(self.grid.times[0], self.grid.times[-1])

    def build_leaf(self, index: int, x: Tensor, suffix: str) -> Leaf:
        if not self.factor_flows:
            is_converted = self.method.get_integrand(self.is_toward_data) != self.flow.prediction
            return Leaf(x, suffix, keep_point=is_converted)
        flow = self.factor_flows[index]
        if isinstance(flow, CurvedFlow):
            return ManifoldLeaf(x, suffix, flow, is_euler=self.method.name == "euler")
        return EuclideanLeaf(x, suffix, flow)


def resolve_spec(
    structure: Structure,
    tensors: Sequence[Tensor],
    method: MethodSpec,
    *,
    path: Path | None,
    prediction: str,
    steps: int | None,
    times: Times | Grid | None,
    inpaint: Inpaint | None,
) -> SolveSpec:
    """Validates the options of `sample` that depend on each other, for a state with the leaves `tensors`."""
    flow_options = prediction, get_time_dtype(tensors), tensors[0].device
    if isinstance(path, GeodesicPath):
        check_geodesic_options(method, prediction, inpaint)
        flow, factor_flows = make_geodesic_flows(path, structure, *flow_options)
    else:
        flow, factor_flows = Flow(path, *flow_options), []
    spec = SolveSpec(flow, method, resolve_grid(flow, method, steps, times), factor_flows)
    if method.noise_scale is not None and not spec.is_toward_data:
        reject_direction(path, "times")
    return spec
