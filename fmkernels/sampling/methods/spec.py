"""The methods by name, with the options that modify them."""

from typing import NamedTuple

from fmkernels.ops import validation
from fmkernels.sampling.runge_kutta import TABLEAUX
from fmkernels.sampling.stochastic.coefficients import NoiseLevel, NoiseScale, validate_noise_scale

EXPONENTIAL_METHODS = ("dpmpp_2m", "unipc")
DEFAULT_TOLERANCE = 1e-5


class MethodSpec(NamedTuple):
    """The validated options of `sample` that select and configure an integration method."""

    name: str
    noise_scale: NoiseScale | None = None  # It turns Euler steps into Euler-Maruyama steps.
    last_step: str = "sample"
    rtol: float = DEFAULT_TOLERANCE
    atol: float = DEFAULT_TOLERANCE

    @property
    def is_adaptive(self) -> bool:
        return self.name == "dopri5"

    def get_integrand(self, is_toward_data: bool) -> str:
        """Returns the prediction type that the method integrates."""
        if self.name not in EXPONENTIAL_METHODS:
            return "velocity"
        return "data" if is_toward_data else "noise"

    def calls_model_at_end(self) -> bool:
        """Whether a step calls the model at the time at which it ends."""
        return self.is_adaptive or (self.name in TABLEAUX and 1 in [x.t for x in TABLEAUX[self.name][:]])


def _validate_tolerances(method: str, rtol: float | None, atol: float | None) -> list[float]:
    if method != "dopri5" and (rtol is not None or atol is not None):
        raise ValueError(f"rtol and atol require method='dopri5'; got method={method!r}")
    tolerances = [
        DEFAULT_TOLERANCE if value is None else validation.validate_number(name, value, 0)
        for name, value in (("rtol", rtol), ("atol", atol))
    ]
    if not any(tolerances):
        raise ValueError("rtol and atol must not both be 0")
    return tolerances


def validate_method(
    method: str,
    *,
    eta: NoiseLevel = 0.0,
    diffusion: NoiseLevel | None = None,
    last_step: str = "sample",
    return_log_density: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> MethodSpec:
    validation.check_option("method", method, (*TABLEAUX, "ab2", *EXPONENTIAL_METHODS, "dopri5"))
    scale = validate_noise_scale(eta, diffusion)
    validation.check_option("last_step", last_step, ("sample", "mean", "euler"))
    is_stochastic = callable(scale.value) or scale.value != 0
    if is_stochastic and method != "euler":
        raise ValueError(f"{scale.name} requires method='euler'; got method={method!r}")
    if not is_stochastic and (return_log_density or last_step != "sample"):
        name = "return_log_density" if return_log_density else "last_step"
        raise ValueError(f"{name} requires a nonzero eta or diffusion")
    rtol, atol = _validate_tolerances(method, rtol, atol)
    return MethodSpec(method, scale if is_stochastic else None, last_step, rtol, atol)
