"""The exact field and density: values, derivatives, memory and invalid input."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.field import mixture
from tests.field.marginals import MARGINALS, compute_float64_reference
from tests.helpers.largest_tensor import LargestTensorMode
from tests.helpers.paths import AFFINE_PATHS, ALL_PATHS

MODES = [-2.0, 2.0]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(mixture, "CHUNK_ELEMENTS", 12)


def test_worked_values():
    for op, x, data, t, options, value in [
        (fm.conditional_velocity, 1.52, [2.1], 0.7, {}, 1.93333),
        (fm.marginal_velocity, 1.52, MODES, 0.7, {}, 1.6),
        (fm.marginal_velocity, 0.5, MODES, 0.5, {}, 2.8561),
        (fm.marginal_velocity, -0.5, MODES, 0.25, {"data_std": 0.5}, -0.4623),
    ]:
        assert op(torch.tensor([x]), torch.tensor(data), t, **options).item() == pytest.approx(
            value, abs=5e-5
        )


@settings(max_examples=100)
@given(
    st.sampled_from(MARGINALS),
    st.sampled_from(list(AFFINE_PATHS)),
    st.booleans(),
    st.sampled_from([(), (2,), (3, 2, 4)]),
    st.sampled_from([0.0, 0.3]),
    st.sampled_from([(), (1,), (9,), None]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_matches_dense_float64_reference(op, name, is_reversed, shape, data_std, time_shape, dtype):
    torch.manual_seed(0)
    options = {
        "path": AFFINE_PATHS[name].reversed() if is_reversed else AFFINE_PATHS[name],
        "data_std": data_std,
    }
    t = 0.4 if time_shape is None else 0.05 + 0.9 * torch.rand(time_shape)
    x, data = torch.randn(9, *shape, dtype=dtype), torch.randn(13, *shape, dtype=dtype)
    actual, expected = (
        getattr(fm, op)(x, data, t, **options),
        compute_float64_reference(op, x, data, t, **options),
    )
    assert actual.dtype == torch.promote_types(dtype, torch.float32)
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("name", AFFINE_PATHS)
def test_conditional_velocity_equals_path_velocity(backend, name):
    path, (noise, data), t = (
        AFFINE_PATHS[name].reversed(),
        torch.randn(2, 3, 4),
        torch.tensor([0.2, 0.5, 0.9]),
    )
    x_t, velocity = fm.sample_path(noise, data, t, path=path)
    assert_close(fm.conditional_velocity(x_t, data, t, path=path), velocity, rtol=1e-5, atol=1e-5)


def test_one_data_point_broadcasts_over_the_batch():
    x, point = torch.randn(5, 3), torch.randn(3)
    for data in (point, point[None]):
        assert_close(fm.conditional_velocity(x, data, 0.3), fm.marginal_velocity(x, point[None], 0.3))


@pytest.mark.parametrize("time_to_data", [0.3, 1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("centers", [(0.0,), (1e4,), (-100.0, 100.0)], ids=str)
@pytest.mark.parametrize("path", [fm.LinearPath(), fm.LinearPath().reversed()], ids=["forward", "reversed"])
def test_no_cancellation_far_from_the_origin_or_near_the_data(path, centers, time_to_data):
    # Each point has a neighbor within about one noise standard deviation, so no weight is 0 or 1.
    data = (torch.randn(50, 2) + torch.tensor(centers).repeat(50)[:50, None]).repeat(2, 1)
    data += time_to_data * torch.randn(100, 2)
    t = torch.full((100,), time_to_data if path.is_reversed else 1 - time_to_data)
    x = fm.interpolate(torch.randn(100, 2), data, t, path=path)
    for op in [*MARGINALS, "conditional_velocity"]:
        actual = getattr(fm, op)(x, data, t, path=path).double()
        assert_close(actual, compute_float64_reference(op, x, data, t, path=path), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("outliers", [[1e9], [-1e30], [1e9] * 7, [1e6, -1e12, 1e18, 1e18, 1e18]], ids=str)
def test_outliers_do_not_affect_the_other_points(outliers):
    data = torch.tensor([*MODES, *outliers])
    assert fm.marginal_velocity(torch.tensor([0.1]), data, 0.5).item() == pytest.approx(1.31980, abs=2e-5)
    inputs = [x.requires_grad_() for x in (torch.tensor([0.1, -0.7]), data, torch.tensor([0.5, 0.3]))]
    for op in MARGINALS:
        actual, expected = getattr(fm, op)(*inputs), compute_float64_reference(op, *inputs).float()
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))


@pytest.mark.parametrize("outlier_count", [0, 9])
def test_compiled_gradients(small_chunks, outlier_count):
    data = torch.cat([torch.randn(6, 2), torch.full((outlier_count, 2), 1e9)])
    inputs = [x.requires_grad_() for x in (torch.randn(5, 2), data, 0.8 * torch.rand(5))]

    def compute_loss(*inputs):
        return fm.marginal_velocity(*inputs).square().sum() + fm.marginal_log_prob(*inputs).sum()

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(loss(*inputs), inputs) for loss in (compiled, compute_loss)))


@pytest.mark.parametrize("op", MARGINALS)
@pytest.mark.parametrize("name", AFFINE_PATHS)
def test_default_device_is_ignored(op, name):
    x, data = torch.randn(2, 4, 3)
    for t in (0.5, torch.tensor(0.5), torch.rand(4)):
        with torch.device("meta"):
            actual = getattr(fm, op)(x, data, t, path=AFFINE_PATHS[name])
        assert torch.equal(actual, getattr(fm, op)(x, data, t, path=AFFINE_PATHS[name]))


def test_ops_of_format_version_1():
    queries, keys = (torch.randn(size, 3, dtype=torch.float64, requires_grad=True) for size in (4, 5))
    expected = (queries @ keys.T).softmax(1) @ keys, (queries @ keys.T).logsumexp(1)
    assert_close(torch.ops.fmkernels.posterior(queries, keys, "mean"), expected)
    grad_outputs = [torch.randn_like(output) for output in expected]
    gradients = torch.ops.fmkernels.posterior_backward(queries, keys, *grad_outputs)
    assert_close(gradients, torch.autograd.grad(expected, (queries, keys), grad_outputs))


def test_sharp_posteriors_in_many_dimensions():
    data, t = torch.randn(200, 64), torch.linspace(0.01, 0.99, 200)
    data[100:] = data[:100] + (1 - t[100:, None]) * torch.randn(100, 64) / 4
    x = fm.interpolate(torch.randn(200, 64), data, t)
    for op in MARGINALS:
        assert_close(
            getattr(fm, op)(x, data, t).double(),
            compute_float64_reference(op, x, data, t),
            rtol=1e-5,
            atol=1e-4,
        )


@pytest.mark.parametrize("name", AFFINE_PATHS)
@pytest.mark.parametrize("end", [0.0, 1.0])
def test_endpoints_equal_their_limits(name, end):
    x, options = torch.randn(4, dtype=torch.float64), {"path": AFFINE_PATHS[name], "data_std": 0.5}
    for op in MARGINALS[(name, end) == ("root", 0.0) :]:
        limit = compute_float64_reference(op, x, torch.tensor(MODES), abs(end - 1e-14), **options)
        for t in (end, torch.full((4,), end)):
            assert_close(getattr(fm, op)(x, torch.tensor(MODES), t, **options), limit, rtol=0, atol=1e-5)


@pytest.mark.parametrize("op", MARGINALS)
def test_derivatives_of_any_order(small_chunks, op):
    shapes = [(5, 2), (4, 2), (5,)]
    inputs = [(0.1 + 0.6 * torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]

    def function(x, data, t):
        return getattr(fm, op)(x, data, t, path=fm.CosinePath(), data_std=0.2)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("op", MARGINALS)
def test_function_transforms(small_chunks, op):
    x, data, t = torch.randn(5, 2), torch.randn(4, 2), 0.8 * torch.rand(5)
    jacrev, jacfwd = torch.func.jacrev, torch.func.jacfwd
    for transform in [
        jacrev,
        lambda f: jacfwd(jacfwd(f)),
        lambda f: jacrev(jacrev(f)),
        lambda f: jacfwd(jacrev(f)),
        lambda f: lambda x: torch.vmap(f)(torch.stack([x, 2 * x])),
    ]:
        actual, expected = (
            transform(lambda x, ops=ops: getattr(ops, op)(x, data, t))(x) for ops in (fm, fm.reference)
        )
        assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("is_readable", "max_size"), [(True, 20_000), (False, 2 * 20_000)])
def test_no_matrix_is_allocated_or_saved_through_double_backward(monkeypatch, is_readable, max_size):
    """If the values cannot be read, as on a GPU, a chunk has a centered copy of the 2-D data for each row."""
    if is_readable:
        monkeypatch.setattr("fmkernels.field.posterior.get_readable_values", lambda tensor: tensor)
    monkeypatch.setattr(mixture, "CHUNK_ELEMENTS", 20_000)
    x, data, saved_sizes = torch.randn(400, 2, requires_grad=True), torch.randn(500, 2), []
    with LargestTensorMode() as largest:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved_sizes.append(x.numel()) or x, lambda x: x
        ):
            velocity = fm.marginal_velocity(x, data, 0.5)
        (gradient,) = torch.autograd.grad(velocity.square().sum(), x, create_graph=True)
        gradient.square().sum().backward()
    assert 0 < largest.size <= max_size
    assert 0 < sum(saved_sizes) < 400 * 500 / 10


def test_checkpointing_and_autocast():
    x, data = torch.randn(6, 2, requires_grad=True), torch.randn(9, 2)
    expected = fm.marginal_velocity(x, data, 0.5)
    with torch.autocast("cpu"):
        actual = torch.utils.checkpoint.checkpoint(fm.marginal_velocity, x, data, 0.5, use_reentrant=False)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


def test_empty_batch_and_nan_row():
    assert fm.marginal_velocity(torch.empty(0, 2), torch.ones(3, 2), 0.5).shape == (0, 2)
    for op in MARGINALS:
        assert getattr(fm, op)(torch.tensor([math.nan, 1.0]), torch.tensor(MODES), 0.5).isnan().tolist() == [
            True,
            False,
        ]
        assert getattr(fm, op)(
            torch.ones(2), torch.tensor(MODES), torch.tensor([1, 0.5])
        ).isnan().tolist() == [True, False]


@pytest.mark.parametrize("op", [*MARGINALS, "conditional_velocity"])
@pytest.mark.parametrize(
    ("make_overrides", "error", "message"),
    [
        (lambda: {"t": 1.0}, ValueError, "t inside"),
        (lambda: {"t": 0.0, "path": AFFINE_PATHS["affine"].reversed()}, ValueError, "t inside"),
        (lambda: {"t": torch.full((2,), 500.0)}, ValueError, r"t must lie in \[0, 1\]"),
        (lambda: {"t": torch.ones(2, dtype=torch.int64)}, TypeError, "t must be a float"),
        (lambda: {"t": torch.rand(3)}, ValueError, "t has shape"),
        (lambda: {"path": ALL_PATHS["curve"]}, ValueError, "path must have the form"),
        (lambda: {"path": ALL_PATHS["bridge"]}, ValueError, "path must have the form"),
        (lambda: {"data": torch.ones(2, 4)}, ValueError, r"\[2, 4\]"),
        (lambda: {"data": torch.ones(0, 3)}, ValueError, "data"),
        (lambda: {"x": [1.0]}, TypeError, "x must be"),
    ],
)
def test_invalid_input(op, make_overrides, error, message):
    with pytest.raises(error, match=message):
        getattr(fm, op)(**{"x": torch.ones(2, 3), "data": torch.ones(2, 3), "t": 0.5} | make_overrides())


def test_invalid_marginal_velocity_input():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="data_std must be at least 0"):
        fm.marginal_velocity(x, x, 0.5, data_std=-1)
    with pytest.raises(ValueError, match="one time for each sample"):
        fm.marginal_velocity(x, x, torch.rand(2, 3))
    with pytest.raises(ValueError, match="infinite at t=0"):
        fm.marginal_velocity(x, x, 0.0, path=AFFINE_PATHS["root"])
