"""The options of a categorical draw, which the Triton kernel and the chunked torch ops share."""

import math
from typing import NamedTuple


class DrawOptions(NamedTuple):
    """The fields are in the order of the last arguments of the op `fmkernels::draw_tokens`.

    Attributes:
        temperature: The divisor of the logits. At 0, the draw is among the largest logits.
        top_k: The number of most probable tokens to keep, or 0 to keep all.
        top_p: The probability mass to keep, after `temperature` and `top_k`.
        mask_token: A token that is never drawn and that needs no column in the logits, or -1.
        score: "confidence", "margin" or "entropy", to rate each draw at temperature 1; or "none".
        is_probability: Whether the logits hold unnormalized probabilities instead.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    mask_token: int = -1
    score: str = "none"
    is_probability: bool = False

    @property
    def inverse_temperature(self) -> float:
        """It must not underflow in fp32, since -inf times 0 is NaN. Where it would overflow, it is inf."""
        return 1 / min(self.temperature, 1e37) if self.temperature > 1e-38 else math.inf

    @property
    def required_mass(self) -> float:
        """It is `top_p` less the fp32 error of the logits, so that 0.5 + 0.3 reaches a `top_p` of 0.8."""
        return self.top_p * (1 - 2**-21)
