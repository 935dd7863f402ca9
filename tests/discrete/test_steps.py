import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete import euler_step, interpolate
from fmkernels.discrete.draw import draw_tokens

PATHS = [fm.LinearPath(), fm.CosinePath().reversed(), fm.PolynomialPath(0.5)]


def assert_frequencies(tokens, expected):
    """Each frequency must be within five standard errors of its probability."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    actual = tokens.flatten().bincount(minlength=len(expected)) / tokens.numel()
    assert ((actual - expected).abs() <= 5 * (expected / tokens.numel()).sqrt()).all(), actual


@pytest.mark.parametrize("path", PATHS, ids=repr)
def test_interpolate_keeps_data_with_probability_kappa(fast_backend, path):
    t = torch.tensor([0.0, 0.3, 1.0])
    x_t = interpolate(0, torch.ones(3, 20_000, dtype=torch.int32), t, path=path)
    assert x_t.dtype == torch.int32
    for row, kappa in zip(x_t, path.schedule(t).alpha.tolist()):
        assert_frequencies(row, [1 - kappa, kappa])


@given(
    st.sampled_from([torch.int64, torch.int16, torch.int8, torch.uint8]),
    st.sampled_from([None, (), (4,), (4, 30)]),
    st.sampled_from([{}, {"path": fm.CosinePath()}, {"path": fm.LinearPath().reversed()}]),
    st.booleans(),
)
def test_interpolate_matches_reference_and_follows_its_generator(dtype, time_shape, options, is_masked):
    limits, t = torch.iinfo(dtype), 0.3 if time_shape is None else torch.rand(time_shape)
    noise, data = torch.randint(limits.min, limits.max, (2, 30, 4), dtype=dtype).mT
    noise = limits.max if is_masked else noise
    actual, expected = (
        ops.interpolate(noise, data, t, **options, generator=torch.Generator().manual_seed(1))
        for ops in (fm.discrete, fm.reference.discrete)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(5,), (5, 7), (5, 300), (5, 3, 2), (5, 0)])
def test_interpolate_draws_the_numbers_of_rand(shape):
    t = torch.tensor([0, 1e-3, 0.5, 0.9, 1])
    torch.manual_seed(1)
    actual = interpolate(0, torch.ones(shape, dtype=torch.int64), t).bool(), torch.rand(3)
    torch.manual_seed(1)
    assert_close(actual, (torch.rand(shape) < t.view(5, *[1] * (len(shape) - 1)), torch.rand(3)))


@settings(max_examples=12)
@given(
    st.integers(2, 70),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from(PATHS),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.sampled_from(["none", "number", "tensor"]),
    st.sampled_from(["none", "mask", "distribution"]),
    st.booleans(),
)
def test_step_matches_reference(
    discrete_backend, size, dtype, path, temperature, guidance, source, per_sample
):
    x, logits = torch.randint(size, (2, 4)), torch.randn(2, size, 5).to(dtype).mT[:, 1:]
    logits[..., 0] = -math.inf
    progress = 0.5 * torch.rand(2) if per_sample else 0.25
    times = [1 - t if path.is_reversed else t for t in (progress, progress + 0.4)]
    options = {"path": path, "temperature": temperature, "frozen": torch.rand(2, 4) < 0.2}
    if guidance != "none":
        options.update(
            uncond=torch.randn(2, 4, size), guidance=2.0 if guidance == "number" else torch.rand(2)
        )
        options["uncond"][0, :, : min(2, size - 1)] = -math.inf
    if source != "none":
        options.update(corrector=1.5, source=0 if source == "mask" else torch.rand(size))
    results = []
    for ops in (fm.discrete, fm.reference.discrete):
        torch.manual_seed(size)
        results.append(ops.euler_step(x, logits, *times, **options))
    assert results[0].equal(results[1])


@settings(max_examples=10)
@given(
    st.sampled_from([3, 40, 1500, 4500]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0.3, 1.0, 4.0]),
    st.sampled_from([None, 1, 2, 30, 10**6]),
    st.sampled_from([1e-3, 0.5, 0.95, 1.0]),
    st.sampled_from([1, 5000]),
)
def test_filtered_masked_step_matches_reference(
    discrete_backend, size, dtype, temperature, top_k, top_p, mask_token
):
    x, logits = torch.tensor([[mask_token, 0, mask_token]]), (3 * torch.randn(1, 3, size)).to(dtype)
    logits[..., 1], logits[0, 0, 3:20] = 9, torch.finfo(dtype).min
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "mask_token": mask_token}
    results = []
    for ops in (fm.discrete, fm.reference.discrete):
        torch.manual_seed(size)
        results.append(ops.euler_step(x, logits, 0.5, 1.0, **options))
    assert results[0].equal(results[1]) and (results[0] != mask_token).all() and results[0][0, 1] == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_p": 0.5}, [1, 1, 1, 1]),
        ({"top_p": 0.8}, [1, 1, 2, 2]),
        ({"top_p": 0.81}, [0, 1, 1, 2]),
        ({"top_k": 2}, [1, 1, 2, 2]),
        ({"top_k": 2, "top_p": 0.6}, [1, 1, 1, 1]),
        ({"top_p": 0.6, "temperature": 0.5}, [1, 1, 1, 1]),
    ],
)
def test_top_k_and_top_p_worked_values(discrete_backend, options, expected):
    logits, quantiles = torch.tensor([0.2, 0.5, 0.3]).log(), torch.tensor([0, 0.62, 0.63, 0.99]).double()
    tokens, _ = draw_tokens(torch.zeros(4).long(), quantiles, logits.expand(4, 3), DrawOptions(**options))
    assert tokens.tolist() == expected


@pytest.mark.parametrize(
    ("score", "expected"),
    [("confidence", [0.2, 0.4]), ("margin", [0.2, 0]), ("entropy", [-1.029653, -1.054920])],
)
def test_scores_use_temperature_1_without_the_mask_token(discrete_backend, score, expected):
    logits = torch.tensor([[0.2, 0.5, 0.3, 0, 7], [0.4, 0.2, 0.4, 0, 1], [math.nan] * 5]).log()
    options = DrawOptions(temperature=3.0, mask_token=4, score=score)
    _, scores = draw_tokens(torch.full((3,), 4), torch.tensor([0, 0, 1]).double(), logits, options)
    assert_close(scores.float(), torch.tensor([*expected, -math.inf]))


@pytest.mark.parametrize(
    ("guidance", "expected"),
    [
        (2.0, [0.5, 0.18, 0.16, 0]),
        (1.0, [0.5, 0.3, 0.2, 0]),
        (0.5, [0, 0.15**0.5, 0.05**0.5, 0]),
        (0.0, [0, 2, 1, 1]),
    ],
)
def test_guidance_of_excluded_columns_ignores_the_offset(discrete_backend, guidance, expected):
    offsets = torch.tensor([[0.0], [10], [-10]])
    logits, uncond = (
        torch.tensor([0.5, 0.3, 0.2, 0]).log() + offsets,
        torch.tensor([0, 0.5, 0.25, 0.25]).log(),
    )
    expected = torch.tensor(expected) / sum(expected)
    for quantile in (0.01, 0.99):
        quantiles, options = torch.full((3,), quantile).double(), DrawOptions(score="confidence")
        tokens, scores = draw_tokens(
            torch.zeros(3).long(), quantiles, logits, options, uncond - offsets / 2, guidance
        )
        assert (tokens == (expected.cumsum(0) < quantile).sum()).all()
        assert_close(scores.float(), expected[tokens])


@pytest.mark.parametrize("is_tensor", [False, True])
def test_step_to_the_data_endpoint_leaves_no_noise(is_tensor):
    path = fm.AffinePath(lambda t: 0.9 * t, lambda t: 1 - 0.9 * t).reversed()
    x, logits = torch.ones(2, 500).long(), torch.tensor([0, -math.inf]).expand(2, 500, 2)
    end = torch.zeros(2) if is_tensor else 0.0
    assert not euler_step(x, logits, 0.5, end, path=path).any()
    assert euler_step(x, logits, end, end, path=path).all()


def test_jump_probability_and_posterior(fast_backend):
    x, logits = torch.full((100, 400), 3), torch.tensor([0.5, 0.3, 0.2, 0.0]).log().expand(100, 400, 4)
    assert_frequencies(euler_step(x, logits, 0.5, 0.75), [0.25, 0.15, 0.1, 0.5])
    assert_frequencies(euler_step(x, logits, 0.5, 1.0, temperature=0.5), [25 / 38, 9 / 38, 4 / 38, 0])
    assert all(euler_step(x, logits, t, t).equal(x) for t in (0.0, 0.5, 1.0, torch.rand(100).round()))


@pytest.mark.parametrize(("t", "t_next"), [(0.0, 0.3), (0.3, 0.6), (0.6, 1.0)])
def test_corrector_preserves_the_marginal(fast_backend, t, t_next):
    data, source = torch.zeros(40_000, dtype=torch.long), torch.tensor([0.2, 0.3, 0.5])
    x = interpolate(source.multinomial(len(data), replacement=True), data, t)
    logits = torch.tensor([1.0, 0.0, 0.0]).log().expand(len(x), 3)
    x_next = euler_step(x, logits, t, t_next, corrector=2.0, source=source)
    assert_frequencies(x_next, t_next * logits[0].exp() + (1 - t_next) * source)
    assert ((x == 0) & (x_next != 0)).any() == (t_next < 1)


def test_draw_resolves_the_tail(discrete_backend):
    """Columns of probability 1e-12, which an fp32 uniform or CDF could never select, in three blocks."""
    logits = torch.full((9001,), -math.inf)
    logits[[1, 4095, 5000, 9000]] = torch.tensor([1e-12, 0.5, 0.5, 1e-12]).log()
    quantiles = torch.tensor([0, 0.9e-12, 1.1e-12, 0.51, 1 - 1.1e-12, 1 - 0.9e-12, 1], dtype=torch.float64)
    actual, _ = draw_tokens(torch.full((7,), 77), quantiles, logits.expand(7, -1), DrawOptions())
    assert actual.tolist() == [1, 1, 4095, 5000, 5000, 9000, 77]


def test_logits_of_tokens_that_stay_are_not_read(discrete_backend):
    x, logits = torch.tensor([[1, 1]], dtype=torch.uint8), torch.tensor([[[math.nan] * 2, [math.inf, 0.0]]])
    actual = euler_step(x, logits, 0.0, 1.0, frozen=torch.tensor([[True, False]]))
    assert_close(actual, torch.tensor([[1, 0]], dtype=torch.uint8))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU this fails a device-side assertion")
@pytest.mark.parametrize("row", [[0.0, math.nan], [math.nan] * 2, [-math.inf] * 2])
def test_invalid_logits_raise(discrete_backend, row, pytestconfig):
    error, message = ValueError, r"logits must have a finite entry.*\[1\]"
    if discrete_backend == "triton" and pytestconfig.getoption("emulate"):
        error, message = AssertionError, "device-side assertion"
    with pytest.raises(error, match=message):
        euler_step(torch.tensor([0, 0]), torch.tensor([[0.0, 0.0], row]), 0.0, 1.0)


def test_nan_in_uncond_raises():
    with pytest.raises(ValueError, match="no NaN"):
        euler_step(
            torch.tensor([0]), torch.zeros(1, 2), 0.0, 1.0, uncond=torch.tensor([[0, math.nan]]), guidance=2.0
        )


def test_ops_compile_as_one_graph():
    def corrupt_and_restore(data, logits, t):
        return euler_step(interpolate(3, data, t), logits, t, 1.0)

    data = torch.randint(3, (2, 9))
    logits = torch.nn.functional.one_hot(data, 4).log()
    compiled = torch.compile(corrupt_and_restore, fullgraph=True, backend="aot_eager")
    assert compiled(data, logits, torch.rand(2)).equal(data)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "x must be a tensor of integer tokens", lambda: {"x": torch.zeros(2)}),
        (ValueError, "x must hold tokens from 0 to 299", lambda: {"x": torch.tensor([0, 300])}),
        (TypeError, "cannot hold all 300 tokens", lambda: {"x": torch.zeros(2, dtype=torch.uint8)}),
        (ValueError, r"\.reversed\(\)", lambda: {"t": 1.0}),
        (ValueError, r"\.reversed\(\)", lambda: {"t": torch.tensor([0.1, 0.7])}),
        (ValueError, "t_next must lie in", lambda: {"t_next": 1.5}),
        (ValueError, "temperature must be at least 0", lambda: {"temperature": -1}),
        (ValueError, r"top_p must lie in \(0, 1\]", lambda: {"top_p": 0}),
        (ValueError, r"top_p must lie in \(0, 1\]", lambda: {"top_p": 1.5}),
        (ValueError, "top_k must be at least 1", lambda: {"top_k": 0}),
        (ValueError, "mask_token must be at least 0", lambda: {"mask_token": -1}),
        (ValueError, "source must be omitted", lambda: {"mask_token": 1, "source": 2}),
        (ValueError, "corrector requires source", lambda: {"corrector": 1}),
        (ValueError, "source must be a token from 0 to 299", lambda: {"corrector": 1, "source": 300}),
        (ValueError, r"source must have shape \[300\]", lambda: {"source": torch.ones(2)}),
        (ValueError, "source must hold finite", lambda: {"source": torch.zeros(300)}),
        (ValueError, "uncond and guidance", lambda: {"guidance": 2.0}),
        (ValueError, "uncond has shape", lambda: {"guidance": 2.0, "uncond": torch.zeros(2, 3)}),
        (TypeError, "frozen must be a boolean", lambda: {"frozen": torch.ones(2)}),
    ],
)
def test_bad_step_input(error, message, change):
    arguments = {"x": torch.tensor([0, 1]), "logits": torch.zeros(2, 300), "t": 0.25, "t_next": 0.5}
    with pytest.raises(error, match=message):
        euler_step(**arguments | change())


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "data must be a tensor of integer", lambda: {"data": torch.zeros(2)}),
        (TypeError, "noise must be a tensor of integer", lambda: {"noise": torch.zeros(2)}),
        (TypeError, "noise must be an integer", lambda: {"noise": 1.0}),
        (ValueError, "noise must be a token from 0 to 255", lambda: {"noise": 256}),
        (TypeError, "cannot hold every token", lambda: {"noise": torch.tensor([256, 0])}),
        (ValueError, r"noise has shape \[1\]", lambda: {"noise": torch.zeros(1, dtype=torch.uint8)}),
        (ValueError, "t must lie in", lambda: {"t": torch.tensor([0.5, 1.001]), "data": torch.eye(2).int()}),
        (
            ValueError,
            "t must lie in",
            lambda: {"t": torch.tensor([0.5, math.nan]), "data": torch.eye(2).int()},
        ),
        (TypeError, "t must be a float", lambda: {"t": torch.tensor([0, 1])}),
    ],
)
def test_bad_interpolate_input(error, message, change):
    with pytest.raises(error, match=message):
        interpolate(**{"noise": 0, "data": torch.zeros(2, dtype=torch.uint8), "t": 0.5} | change())


def test_huge_temperature_draws_no_excluded_token(discrete_backend):
    x, logits = torch.zeros(32, dtype=torch.int64), torch.tensor([-math.inf, 0, 50]).expand(32, 3)
    assert fm.discrete.euler_step(x, logits, 0.0, 1.0, temperature=1e60).unique().tolist() == [1, 2]
