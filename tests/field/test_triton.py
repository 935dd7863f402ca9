"""The exact field's Triton kernels: in the interpreter, or on a GPU if there is one."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.field.marginals import MARGINALS, compute_float64_reference

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """Makes each split of a small data set span several tiles."""
    monkeypatch.setattr("fmkernels.backends.triton.online_softmax._TARGET_PROGRAM_COUNT", 2)


@pytest.mark.parametrize(
    "dimension, dtype",
    [
        (1, torch.float32),
        (3, torch.bfloat16),
        (2, torch.float64),
        (24, torch.float32),
        (24, torch.float64),
        (130, torch.float16),
    ],
)
def test_matches_float64_reference_at_all_times(backend, dimension, dtype):
    """Each data point has a neighbor within about one noise standard deviation, so no weight is 0 or 1."""
    t = 1 - torch.logspace(0, -6, 12)
    data = 100 + torch.randn(12, dimension)
    data = torch.cat([data, data + (1 - t[:, None]) * torch.randn(12, dimension) / dimension**0.5]).to(dtype)
    x = fm.reference.interpolate(torch.randn(12, dimension), data[:12].float(), t)
    for op in MARGINALS:
        actual, expected = getattr(fm, op)(x, data, t), compute_float64_reference(op, x, data, t)
        tolerance = 1e-6 if dtype == torch.float64 else 1e-4
        assert_close(actual.double(), expected, rtol=tolerance / 10, atol=tolerance)


@pytest.mark.parametrize("dimension", [2, 8])
@pytest.mark.parametrize("outlier_count", [1, 40])
def test_outliers_do_not_affect_the_other_points(backend, dimension, outlier_count):
    x, inliers = torch.randn(5, dimension), torch.randn(dimension, 9).T
    data = torch.cat([inliers, torch.full((outlier_count, dimension), 1e9)])
    expected = compute_float64_reference("marginal_velocity", x, inliers, 0.5).float()
    assert_close(fm.marginal_velocity(x, data, 0.5), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dimension", [2, 8])
def test_gradients_and_nan_rows(backend, dimension):
    inputs = [
        x.requires_grad_() for x in (torch.randn(5, dimension), torch.randn(9, dimension), torch.rand(5) / 2)
    ]
    for op in MARGINALS:
        outputs = getattr(fm, op)(*inputs), compute_float64_reference(op, *inputs)
        assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs), rtol=1e-4, atol=1e-4)
    x = inputs[0].detach().index_fill(0, torch.tensor([1]), torch.nan)
    assert fm.marginal_log_prob(x, inputs[1], 0.5).isnan().tolist() == [False, True, False, False, False]
