"""Invalid arguments of the exact couplings, which are rejected before a backend is selected."""

import pytest
import torch

import fmkernels as fm

POINTS, TOO_MANY_POINTS = torch.zeros(4, 2), torch.zeros(16_385, 1)


@pytest.mark.parametrize(
    "error, message, arguments",
    [
        (ValueError, "same shape", {"noise": POINTS[:3]}),
        (ValueError, "same shape", {"data": POINTS[:, :1]}),
        (ValueError, "noise needs a batch", {"noise": POINTS[0, 0]}),
        (ValueError, "one device", {"noise": POINTS.to("meta")}),
        (TypeError, "data must have a floating", {"data": POINTS.long()}),
        (TypeError, r"noise must be a tensor.*\.tensor\(\)", {"noise": fm.lazy_noise(POINTS, seed=0)}),
        (ValueError, "groups must have shape", {"groups": torch.arange(3)}),
        (TypeError, "groups must have an integer", {"groups": torch.zeros(4)}),
        (TypeError, "groups must be a tensor", {"groups": [0, 0, 1, 1]}),
        (ValueError, "chunk must be at least", {"chunk": 0}),
        (TypeError, "chunk must be an integer", {"chunk": 2.0}),
        (ValueError, "16,384.*chunk=", {"noise": TOO_MANY_POINTS, "data": TOO_MANY_POINTS}),
        (ValueError, "16,384.*chunk=", {"noise": TOO_MANY_POINTS, "data": TOO_MANY_POINTS, "chunk": 20_000}),
        (
            ValueError,
            "groups.*chunk=",
            {"noise": TOO_MANY_POINTS, "data": TOO_MANY_POINTS, "groups": TOO_MANY_POINTS[:, 0].long()},
        ),
    ],
)
def test_invalid_pairing_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        fm.ot_permutation(**{"noise": POINTS, "data": POINTS, **arguments})


@pytest.mark.parametrize(
    "error, message, cost",
    [
        (ValueError, "cost must be a square", POINTS),
        (ValueError, "cost must be a square", POINTS[0]),
        (TypeError, "cost must be real", torch.zeros(2, 2, dtype=torch.complex64)),
        (TypeError, "cost must be a tensor", [[1.0]]),
        (ValueError, "16,384", TOO_MANY_POINTS.expand(-1, 16_385)),
    ],
)
def test_invalid_costs(error, message, cost):
    with pytest.raises(error, match=message):
        fm.assign(cost)
