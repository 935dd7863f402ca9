"""Fused kernels for flow matching."""

from fmkernels import attention, coupling, discrete, field, manifolds, reference, sampling, training
from fmkernels.attention import *  # noqa: F403
from fmkernels.backends import use_backend
from fmkernels.coupling import *  # noqa: F403
from fmkernels.field import *  # noqa: F403
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import (
    AffinePath,
    BridgePath,
    CosinePath,
    CurvePath,
    LinearPath,
    LinearVPPath,
    PolynomialPath,
    VPPath,
)
from fmkernels.paths.shift import flux_shift, shift_time
from fmkernels.sampling import *  # noqa: F403
from fmkernels.training import *  # noqa: F403

__all__ = [
    "AffinePath",
    "BridgePath",
    "CosinePath",
    "CurvePath",
    "LazyNoise",
    "LinearPath",
    "LinearVPPath",
    "PolynomialPath",
    "VPPath",
    "discrete",
    "flux_shift",
    "lazy_noise",
    "manifolds",
    "reference",
    "shift_time",
    "use_backend",
]
__all__ += [*attention.__all__, *coupling.__all__, *field.__all__, *sampling.__all__, *training.__all__]
