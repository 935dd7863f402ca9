import math

import pytest
import torch

import fmkernels as fm
from tests.sampling.models import cosine_model, sine_model


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "exactly one of steps and times", {"times": [0, 1]}),
        (ValueError, "exactly one of steps and times", {"steps": None}),
        (ValueError, "steps must be at least 1", {"steps": 0}),
        (TypeError, "steps must be an integer", {"steps": 2.0}),
        (ValueError, "strictly monotonic", {"steps": None, "times": [0, 0.5, 0.5, 1]}),
        (ValueError, "strictly monotonic", {"steps": None, "times": [0, 0.6, 0.5, 1]}),
        (ValueError, "strictly monotonic", {"steps": None, "times": [0, 0.6, 0]}),
        (ValueError, "times must be finite", {"steps": None, "times": torch.tensor([0, math.nan, 1])}),
        (ValueError, r"times must lie in \[0, 1\]", {"steps": None, "times": [1000, 500, 0]}),
        (ValueError, "a start and an end", {"steps": None, "times": [0.5]}),
        (TypeError, "times must be a flat", {"steps": None, "times": torch.rand(2, 2)}),
        (TypeError, "times must be a flat", {"steps": None, "times": 5}),
        (ValueError, "method must be one of 'euler', .*'dopri5'", {"method": "rk45"}),
        (ValueError, "prediction must be one of", {"prediction": "epsilon"}),
        (TypeError, "path must be", {"path": None}),
        (TypeError, "model must be callable", {"model": 3}),
        (TypeError, "callback must be callable", {"callback": 3}),
        (TypeError, "x must be a float32", {"x": torch.ones(2, 3, dtype=torch.int64)}),
        (ValueError, "x needs a batch dimension", {"x": torch.ones(())}),
        (
            ValueError,
            r"model_output has shape \[2, 1\], but x has \[2, 3\]",
            {"model": lambda x, t: x[:, :1]},
        ),
        (TypeError, "model_output must be .* got tuple", {"model": lambda x, t: (x, x)}),
        (TypeError, "model_output must be .* got NoneType", {"model": lambda x, t: None}),
        (TypeError, "model_output must be .*int64", {"model": lambda x, t: x.long()}),
        (ValueError, "uncond_output has shape", {"guidance": 2.0, "uncond": lambda x, t: x[:1]}),
        (
            ValueError,
            "model_output has shape",
            {"guidance": 2, "uncond": "first", "model": lambda x, t: x[:2]},
        ),
        (ValueError, "guidance requires uncond", {"guidance": 2.0}),
        (ValueError, "guidance requires uncond", {"uncond": cosine_model}),
        (ValueError, "uncond.*'first', 'second'", {"guidance": 2.0, "uncond": "both"}),
        (ValueError, "guidance has shape", {"guidance": torch.ones(3), "uncond": cosine_model}),
        (TypeError, "frozen must be a boolean", {"frozen": torch.ones(2)}),
        (ValueError, "frozen has shape", {"frozen": torch.ones(3, dtype=torch.bool)}),
        (ValueError, "rtol and atol require", {"rtol": 1e-3}),
        (ValueError, "atol must be at least 0", {"method": "dopri5", "atol": -1.0}),
        (ValueError, "not both be 0", {"method": "dopri5", "atol": 0, "rtol": 0}),
        (ValueError, "eta requires method='euler'", {"method": "heun", "eta": 1.0}),
    ],
)
def test_invalid_input_raises(error, message, options):
    with pytest.raises(error, match=message):
        fm.sample(**{"model": sine_model, "x": torch.ones(2, 3), "steps": 2, **options})
