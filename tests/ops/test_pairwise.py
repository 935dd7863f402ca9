"""The pairwise reductions, against the dense float64 score matrix."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends import pairwise as matmul_backend
from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.ops import pairwise
from fmkernels.ops.pairwise import reduce_pairwise


def allow_dimension(dimension):
    """Stops forcing a backend above the Triton kernel's limit, where the automatic choice is matmuls."""
    is_too_wide = dimension > pairwise.MAX_TRITON_MEAN_DIMENSION
    return fm.use_backend(None if is_too_wide else fm.backends.get_forced_backend())


pytestmark = pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Makes small inputs span several chunks, splits and tiles."""
    monkeypatch.setattr("fmkernels.backends.triton.online_softmax._TARGET_PROGRAM_COUNT", 2)
    for name in ("_CPU_TILE_KEYS", "_GPU_TILE_KEYS"):
        monkeypatch.setattr(matmul_backend, name, 150)
    for name in ("_CPU_TILE_ELEMENTS", "_GPU_TILE_ELEMENTS"):
        monkeypatch.setattr(matmul_backend, name, 2**13)


def compute_dense(scores, dtype=torch.float64):
    """Returns the score matrix and the centered keys."""
    keys = scores.keys.to(scores.queries.device, dtype) - (
        0 if scores.center is None else scores.center.to(dtype)
    )
    bias_scale = 1 if scores.bias_scale is None else scores.bias_scale[:, None].to(dtype)
    matrix = scores.queries.to(dtype) @ keys.T + bias_scale * scores.bias.to(dtype)
    if scores.query_groups is not None:
        matrix.masked_fill_(scores.query_groups[:, None] != scores.key_groups, -math.inf)
    return matrix, keys


def assert_as_accurate_as_float32(scores):
    (matrix, keys), (matrix32, keys32) = compute_dense(scores), compute_dense(scores, torch.float32)
    rounding = torch.finfo(torch.float32).eps * matrix.amax(1).abs().max()
    score_error = max((matrix32 - matrix).nan_to_num().abs().max(), rounding)
    argmax, mean = reduce_pairwise(scores, "argmax"), reduce_pairwise(scores, "mean")
    assert (matrix.amax(1) - matrix.gather(1, argmax.key_index[:, None])[:, 0]).max() <= 2 * score_error
    for result in (mean, reduce_pairwise(scores, "logsumexp")):
        assert (result.maximum - matrix.amax(1)).abs().max() <= 2 * score_error
        assert (result.log_sum_exp - matrix.logsumexp(1)).abs().max() <= 2 * score_error + 3e-7
    expected = matrix.softmax(1) @ keys
    float32_error = (matrix32.softmax(1) @ keys32 - expected).abs().max()
    assert (mean.mean - expected).abs().max() <= max(2 * float32_error, score_error * keys.abs().max(), 1e-6)


@settings(max_examples=6)
@given(st.integers(0, 2**31), st.integers(1, 6), st.integers(1, 300), st.sampled_from([1, 3, 32]))
def test_any_sizes(backend, seed, query_count, key_count, dimension):
    torch.manual_seed(seed)
    queries, keys = torch.randn(query_count, dimension), torch.randn(key_count, dimension)
    assert_as_accurate_as_float32(PairwiseScores(queries, keys, torch.randn(key_count)))


@pytest.mark.parametrize(
    "dtype, dimension",
    [(torch.float32, 100), (torch.bfloat16, 20), (torch.float16, 150), (torch.float64, 5), (torch.uint8, 5)],
)
def test_dtypes_layouts_and_optional_terms(backend, dtype, dimension):
    keys = (100 + 8 * torch.randn(dimension, 401)).to(dtype).T[1::2]
    queries, center = torch.randn(4, dimension + 1)[:, 1:] / 20, torch.full((dimension,), 100.0)
    groups = torch.randint(3, (4,)), torch.randint(3, (200,))
    with allow_dimension(dimension):
        assert_as_accurate_as_float32(
            PairwiseScores(queries, keys, torch.randn(200), center, torch.rand(4), *groups)
        )


@pytest.mark.parametrize(
    "dtype, dimension, reason", [(torch.float64, 2, "float64"), (torch.float32, 129, "dimension 129")]
)
def test_forced_triton_does_not_fall_back(backend, dtype, dimension, reason):
    points = torch.ones(2, dimension, dtype=dtype)
    with fm.use_backend("triton"), pytest.raises(RuntimeError, match=f"cannot run .*{reason}"):
        reduce_pairwise(PairwiseScores(points, points, points[:, 0]), "mean")


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scales_outside_the_float16_range(backend, scale):
    queries, keys, bias = torch.randn(9, 32) / scale, scale * torch.randn(100, 32), torch.randn(100)
    keys[3], bias[3], keys[4] = keys[3] * 1e7, -math.inf, 0
    expected, _ = compute_dense(scores := PairwiseScores(queries, keys, bias))
    result = reduce_pairwise(scores, "mean")
    assert_close(result.log_sum_exp.double(), expected.logsumexp(1), rtol=0, atol=1e-5)
    assert_close(result.mean.double() / scale, expected.softmax(1) @ keys.double() / scale, rtol=0, atol=1e-5)


def test_excluded_keys_nan_rows_and_ties(backend):
    queries, keys, bias = torch.ones(3, 2), torch.ones(400, 2), torch.zeros(400)
    queries[1, 0], bias[:290] = math.nan, -math.inf
    groups = torch.tensor([0, 0, 1]), torch.zeros(400, dtype=torch.int64)
    scores = PairwiseScores(queries, keys, bias, None, None, *groups)
    assert reduce_pairwise(scores, "argmax").key_index.tolist() == [290, 400, 400]
    drawn = reduce_pairwise(scores, "draw").key_index.tolist()
    assert 290 <= drawn[0] < 400 and drawn[1:] == [400, 400]
    result = reduce_pairwise(scores, "mean")
    assert_close(result.log_sum_exp, torch.tensor([2 + math.log(110), math.nan, -math.inf]), equal_nan=True)
    assert_close(result.mean[0], torch.ones(2))
    assert reduce_pairwise(scores._replace(queries=queries[:0]), "mean").mean.shape == (0, 2)


def test_draws_follow_the_softmax_and_the_seed(backend):
    """Triton's interpreter runs one program per draw, so there are few."""
    count = 40 if backend == "triton" and torch.empty(0).is_cpu else 50_000
    support, probabilities = torch.tensor([3, 40, 41, 170]), torch.tensor([0.1, 0.2, 0.3, 0.4])
    keys = torch.randn(200, 4)
    bias = torch.full((200,), -60.0).index_put_((support,), probabilities.log() - keys[support].sum(1))
    scores = PairwiseScores(torch.ones(count, 4), keys, bias)
    counts = reduce_pairwise(scores, "draw").key_index.bincount(minlength=200)[support]
    assert counts.sum() == count
    assert ((counts - count * probabilities).square() / (count * probabilities)).sum() < 16  # p = 0.001

    scores = PairwiseScores(torch.ones(3, 4), keys, torch.zeros(200))
    first, again, other = (
        reduce_pairwise(scores, "draw", torch.Generator().manual_seed(seed)).key_index for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_gathered_keys_are_streamed_from_the_cpu(backend, monkeypatch):
    monkeypatch.setattr(pairwise, "KEY_CHUNK_ELEMENTS", 200)
    keys, rows = torch.randn(300, 4, device="cpu"), torch.randperm(300, device="cpu")[:120]
    scores = PairwiseScores(torch.randn(2, 4), keys[rows], torch.randn(120))
    assert_as_accurate_as_float32(scores)
    gathered = scores._replace(keys=keys, key_rows=rows)
    assert torch.equal(reduce_pairwise(gathered, "argmax").key_index, compute_dense(scores)[0].argmax(1))


@pytest.mark.parametrize("dimension", [32, 200])
def test_autocast_and_matmul_precision_are_ignored(backend, dimension):
    scores = PairwiseScores(torch.randn(140, dimension) / 8, torch.randn(128, dimension), torch.randn(128))
    matrix, keys = compute_dense(scores)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(keys.device.type, torch.bfloat16), allow_dimension(dimension):
            mean = reduce_pairwise(scores, "mean").mean
    finally:
        torch.set_float32_matmul_precision(precision)
    assert_close(mean.double(), matrix.softmax(1) @ keys, rtol=0, atol=1e-5)
