"""The schedules of a solve on a `GeodesicPath`, which may have one for each factor."""

from collections.abc import Sequence

import torch

from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.model import Structure
from fmkernels.paths import Path, Schedule, ScheduledPath
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.sampling.flow import Flow, Weight
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.methods.spec import EXPONENTIAL_METHODS, MethodSpec


def check_geodesic_options(method: MethodSpec, prediction: str, inpaint: Inpaint | None) -> None:
    conflicts = {
        f"prediction={prediction!r}": prediction in ("noise", "score"),
        f"method={method.name!r}": method.name in EXPONENTIAL_METHODS,
        "eta or diffusion": method.noise_scale is not None,
        "inpaint": inpaint is not None,
    }
    for description, is_set in conflicts.items():
        if is_set:
            raise ValueError(f"{description} requires an affine path, but path lies on a manifold")


class CurvedFlow(Flow):
    """The flow on one manifold. The velocity is its first conversion weight times log(x, output)."""

    def __init__(
        self, path: GeodesicPath, prediction: str, time_dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(path.get_single_base_path(), prediction, time_dtype, device)
        self.manifold = path.get_single_manifold()

    def _convert_schedule(self, schedule: Schedule, to: str) -> tuple[Weight, Weight]:
        assert isinstance(self.path, ScheduledPath)
        return compute_conversion_weights(self.path.to_convex_schedule(schedule), self.prediction, to)


class ProductFlow(Flow):
    """Chooses the times of a solve so that they suit every factor. Each leaf converts its own output."""

    def __init__(self, path: GeodesicPath, factors: Sequence[Flow]) -> None:
        super().__init__(path, factors[0].prediction, factors[0].time_dtype)
        self.factors = factors

    def is_singular(self, t: float) -> bool:
        return True in [factor.is_singular(t) for factor in self.factors]

    def _estimate_warp_exponent(self, endpoint: float, resolves_noise: bool) -> float:
        return max([factor._estimate_warp_exponent(endpoint, resolves_noise) for factor in self.factors])

    def get_conversion_weights(self, t: float, to: str) -> None:
        if not 0 < t < 1:
            for factor in self.factors:
                factor.get_conversion_weights(t, to)  # It raises if the conversion is undefined.


def make_geodesic_flows(
    path: GeodesicPath, structure: Structure, prediction: str, time_dtype: torch.dtype, device: torch.device
) -> tuple[Flow, list[Flow]]:
    """Returns the flow of the solve, and that of each leaf."""
    factors = [
        CurvedFlow(factor, prediction, time_dtype, device)
        if isinstance(factor, GeodesicPath)
        else Flow(factor, prediction, time_dtype, device)
        for factor in path.get_leaf_paths(structure)
    ]
    has_flat_stages = prediction == "velocity" and isinstance(path.base_path, Path)  # Those may be cached.
    return factors[0] if has_flat_stages else ProductFlow(path, factors), factors
