"""sinkhorn_pairs, with the stored matrix and without it."""

import math

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.coupling import sinkhorn
from tests.helpers.largest_tensor import LargestTensorMode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def matrix_free(monkeypatch):
    monkeypatch.setattr(sinkhorn, "MAX_DENSE_PAIRS_POINTS", 0)


@pytest.mark.parametrize(
    "copies, options",
    [(100, {}), (420, {}), (420, {"iterations": 20}), (70, {"iterations": 20})],
    ids=["dense", "matrix-free", "fixed", "fixed and small"],
)
def test_draws_follow_the_transport_plan(fast_backend, copies, options):
    """Repeating every point leaves the plan between the distinct points unchanged."""
    noise, data = torch.randn(5, 2), 1000 + torch.randn(5, 2)
    expected = fm.sinkhorn_plan(noise, data, reg=2.0).flatten() * 5 * copies
    index = fm.sinkhorn_pairs(noise.repeat(copies, 1), data.repeat(copies, 1), reg=2.0, **options)
    counts = (index % 5 * 5 + torch.arange(5 * copies) % 5).bincount(minlength=25)
    assert ((counts - expected).square() / (expected + 1)).sum() < 45  # p = 0.001


@pytest.mark.parametrize("scale, reg", [(1, 1e-4), (1e4, 1.0), (1e-10, 1e-24)])
def test_small_reg_gives_the_exact_pairing(fast_backend, matrix_free, scale, reg):
    noise, data = scale * torch.randn(2, 12, 2, 4)
    with fm.use_backend(None):  # These costs need float64, which has no Triton kernel.
        assert torch.equal(fm.sinkhorn_pairs(noise, data, reg=reg), fm.ot_permutation(noise, data))


@pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_matches_reference_on_separated_points(backend, dtype):
    noise = 4 * torch.eye(4, dtype=dtype)
    data = noise[[2, 0, 3, 1]] + 1
    if backend == "triton" and dtype == torch.float64:
        for iterations in (2, None):
            with pytest.raises(RuntimeError, match="cannot run float64"):
                fm.sinkhorn_pairs(noise, data, reg=1.0, iterations=iterations)
        backend = None
    with fm.use_backend(backend):
        for ops in (fm, fm.reference):
            assert ops.sinkhorn_pairs(noise, data, reg=1.0, iterations=2).tolist() == [2, 0, 3, 1]


@pytest.mark.parametrize("options", [{}, {"iterations": 3}])
def test_generator_and_global_seed(options):
    noise, data = torch.randn(2, 50, 2)
    index = fm.sinkhorn_pairs(noise, data, reg=1.0, generator=torch.Generator().manual_seed(1), **options)
    torch.manual_seed(1)
    assert torch.equal(fm.sinkhorn_pairs(noise, data, reg=1.0, **options), index)
    assert not torch.equal(fm.sinkhorn_pairs(noise, data, reg=1.0, **options), index)


def test_batches_above_the_matrix_limit_use_linear_memory(monkeypatch):
    monkeypatch.setattr(sinkhorn.validation, "MAX_POINTS", 1000)
    monkeypatch.setattr(
        "fmkernels.ops.pairwise.needs_dispatcher", lambda *_: False
    )  # The mode sees each tile.
    with LargestTensorMode() as largest:
        index = fm.sinkhorn_pairs(*torch.randn(2, 3000, 2), reg=1.0, iterations=1)
    assert index.shape == (3000,) and 0 < largest.size <= 2**21


def test_fixed_iterations_compile_and_read_no_values():
    noise, data = torch.randn(2, 9, 3)
    assert fm.sinkhorn_pairs(noise.to("meta"), data.to("meta"), reg=1.0, iterations=4).shape == (9,)
    results = []
    for pair in (fm.sinkhorn_pairs, torch.compile(fm.sinkhorn_pairs, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(pair(noise, data, reg=1.0, iterations=4))
    assert_close(*results)


def test_warns_without_convergence(matrix_free):
    with pytest.warns(RuntimeWarning, match="not converged"):
        fm.sinkhorn_pairs(*torch.randn(2, 50, 2), reg=0.01, max_iterations=3)


@pytest.mark.parametrize("iterations", [None, 2])
def test_trivial_batches(iterations):
    for size in (0, 1):
        assert (
            fm.sinkhorn_pairs(*torch.randn(2, size, 3), reg=1, iterations=iterations).tolist() == [0] * size
        )


@pytest.mark.parametrize(
    "error, message, arguments",
    [
        (ValueError, "reg must be greater than 0", {"reg": 0}),
        (ValueError, "iterations must be at least 1", {"iterations": 0}),
        (TypeError, "generator", {"generator": 1}),
        (ValueError, "same shape", {"noise": [1.0]}),
        (ValueError, "data must be finite", {"data": [1, math.nan]}),
        (ValueError, "noise must be finite", {"noise": [1, math.inf], "iterations": 2}),
    ],
)
def test_invalid_arguments(error, message, arguments):
    arguments = {"noise": [1.0, 2.0], "data": [1.0, 2.0], "reg": 1, **arguments}
    with pytest.raises(error, match=message):
        fm.sinkhorn_pairs(
            torch.tensor(arguments.pop("noise")), torch.tensor(arguments.pop("data")), **arguments
        )


@pytest.mark.parametrize("scale", [1e-25, 1e-20, 1e20])
def test_fixed_iterations_accept_a_reg_outside_the_float32_range(scale):
    noise, data = scale * torch.tensor([[0.0, 10.0, 20.0], [21.0, 1.0, 11.0]])
    assert fm.sinkhorn_pairs(noise, data, reg=scale**2, iterations=20).tolist() == [2, 0, 1]
