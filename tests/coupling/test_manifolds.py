"""Pairing on manifolds, on their products, and with padding."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmkernels as fm
from fmkernels.coupling import solvers
from fmkernels.manifolds import SO3, Euclidean, FlatTorus, PoincareBall, Sphere
from tests.coupling.optimality import assert_minimum_cost, assert_optimal, parametrize_solvers
from tests.helpers.largest_tensor import LargestTensorMode

MANIFOLDS = {
    "euclidean": (Euclidean(), (3,)),
    "torus": (FlatTorus(3.0), (2,)),
    "sphere": (Sphere(), (3,)),
    "large sphere": (Sphere(), (40,)),
    "quaternions": (SO3(), (4,)),
    "matrices": (SO3(), (3, 3)),
}


def draw_points(name, *batch_shape):
    manifold, point_shape = MANIFOLDS[name]
    if isinstance(manifold, (Euclidean, FlatTorus)):
        return 5 * torch.randn(*batch_shape, *point_shape)
    return manifold.sample_uniform((*batch_shape, *point_shape))


def compute_costs(manifold, noise, data, mask=None):
    """Sums the squared norms of the logarithmic map, with the data as rows."""
    with fm.use_backend("reference"):
        squares = manifold.log(data.double()[:, None], noise.double()[None]).square()
    if mask is not None:
        squares = squares.where(mask[(slice(None), None, ..., *[None] * (squares.ndim - mask.ndim - 1))], 0)
    return squares.detach().flatten(2).sum(2).cpu()


@parametrize_solvers
@pytest.mark.parametrize("name", MANIFOLDS)
@settings(max_examples=6)
@given(st.integers(0, 2**31), st.integers(1, 40), st.sampled_from([(), (5,), (2, 3)]), st.booleans())
def test_matches_scipy(backend, name, seed, size, point_counts, has_mask):
    torch.manual_seed(seed)
    manifold, (noise, data) = MANIFOLDS[name][0], draw_points(name, 2, size, *point_counts)
    mask = torch.rand(size, *point_counts[:1]) < 0.7 if has_mask else None
    cost = compute_costs(manifold, noise, data, mask)
    if has_mask:
        data[~mask] = math.nan
    for ops in (fm, fm.reference):
        assert_minimum_cost(cost, ops.ot_permutation(noise, data, manifold=manifold, mask=mask))


@parametrize_solvers
@pytest.mark.parametrize("name", MANIFOLDS)
def test_near_ties_are_resolved_in_float64(backend, name, monkeypatch):
    """The data are copies of three samples that differ only by rounding, and some noise is their antipode."""
    if backend != "reference":
        monkeypatch.delattr(solvers, "compute_factor_costs")  # The native solver needs no fallback.
    manifold, noise, data = MANIFOLDS[name][0], draw_points(name, 70, 3), draw_points(name, 3, 3)
    data = data[torch.arange(70) % 3] * (1 + 2e-7 * torch.randn_like(noise))
    if isinstance(manifold, Sphere):
        noise[:9] = -data[:9] + 1e-4 * torch.randn_like(data[:9])
    index = fm.ot_permutation(noise, data, manifold=manifold, mask=True)
    assert_minimum_cost(compute_costs(manifold, noise, data), index, 1e-11)


@pytest.mark.parametrize("name", MANIFOLDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtypes_layouts_and_long_samples(name, dtype):
    manifold, points = MANIFOLDS[name][0], draw_points(name, 300, 2, 7).to(dtype).requires_grad_()
    noise, data = points.movedim(0, 2)
    mask = torch.rand(7, 300) < 0.9
    index = fm.ot_permutation(noise, data, manifold=manifold, mask=mask)
    assert_minimum_cost(compute_costs(manifold, noise, data, mask), index)


@parametrize_solvers
@pytest.mark.parametrize("name", MANIFOLDS)
def test_tight_clusters(backend, name):
    manifold, centers = MANIFOLDS[name][0], draw_points(name, 3).double().repeat_interleave(8, 0)
    tangents = 1e-8 * torch.randn(2, *manifold.get_tangent_shape(centers.shape), dtype=torch.float64)
    with fm.use_backend("reference"):
        noise, data = manifold.exp(centers, tangents)
    index = fm.ot_permutation(noise, data, manifold=manifold, mask=True)
    assert_minimum_cost(compute_costs(manifold, noise, data), index, 1e-6)


def test_poincare_ball():
    ball, (noise, data) = PoincareBall(4.0), 0.28 * (2 * torch.rand(2, 30, 2, 3) - 1)
    cost = ball.distance(data.double()[:, None], noise.double()).square().sum(2)
    for pair in (fm.ot_permutation, torch.compile(fm.ot_permutation, fullgraph=True, backend="eager")):
        assert_minimum_cost(cost, pair(noise, data, manifold=ball))
    with pytest.raises(ValueError, match="data must be finite and lie on PoincareBall"):
        fm.ot_permutation(noise, 3 * data, manifold=ball)


def test_worked_examples():
    noise = SO3().sample_uniform((20, 4))
    assert fm.ot_permutation(noise, -noise.flip(0), manifold=SO3()).tolist() == list(range(19, -1, -1))
    noise, data = torch.tensor([0.05, 0.5]), torch.tensor([0.4, 0.95])
    assert fm.ot_permutation(noise, data).tolist() == [0, 1]
    assert fm.ot_permutation(noise, data, manifold=FlatTorus(1.0)).tolist() == [1, 0]


@pytest.mark.parametrize("container", [tuple, lambda values: dict(zip("abc", values))])
def test_product_with_masks_groups_and_conditions(container):
    names = ["matrices", "euclidean", "torus"]
    manifolds, masks = [MANIFOLDS[name][0] for name in names], [torch.rand(30, 4) < 0.8, None, None]
    noises, datas = zip(*[draw_points(name, 2, 30, 4) for name in names])
    arguments = {"manifold": container(manifolds), "mask": container(masks)}
    index = fm.ot_permutation(container(noises), container(datas), **arguments)
    assert_minimum_cost(sum(map(compute_costs, manifolds, noises, datas, masks)), index)

    arguments |= {"groups": torch.arange(30) % 2, "conditions": torch.randn(30), "eligible_fraction": 0.2}
    expected = fm.reference.ot_permutation(container(noises), container(datas), **arguments)
    assert not torch.equal(expected, torch.arange(30))
    for pair in (fm.ot_permutation, torch.compile(fm.ot_permutation, fullgraph=True, backend="aot_eager")):
        assert torch.equal(pair(container(noises), container(datas), **arguments), expected)


def test_containers_of_flat_tensors_are_joined():
    noise, data = torch.randn(2, 30, 5)
    assert_optimal(noise, data, fm.ot_permutation(noise.split([2, 3], 1), data.split([2, 3], 1)))


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_no_tensor_holds_every_pair_of_points(backend_name, monkeypatch):
    monkeypatch.setattr(
        "fmkernels.coupling.exact.needs_dispatcher", lambda *_: False
    )  # The mode must see inside.
    noise, data = draw_points("quaternions", 2, 96, 64)
    with fm.use_backend(backend_name), LargestTensorMode() as largest:
        fm.ot_permutation(noise, data, manifold=SO3())
    assert 0 < largest.size < 96 * 96 * 64 / 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MANIFOLDS)
def test_gpu_tensors(name):
    noise, data = draw_points(name, 2, 64, 30)
    manifold = MANIFOLDS[name][0]
    for options in ({}, {"mask": torch.rand(64, 30) < 0.7}, {"conditions": torch.randn(64, 3)}):
        expected = fm.ot_permutation(noise, data, manifold=manifold, **options)
        options = {key: value.cuda() for key, value in options.items()}
        index = fm.ot_permutation(noise.cuda(), data.cuda(), manifold=manifold, **options)
        assert index.is_cuda and torch.equal(index.cpu(), expected)


@pytest.mark.parametrize(
    "error, message, make_arguments",
    [
        (ValueError, r"data must be finite and lie on SO3\(\)", lambda x: {"data": 2 * x}),
        (ValueError, "noise must be finite and lie on", lambda x: {"noise": x * math.nan}),
        (ValueError, "noise .* mask of any sample", lambda x: {"noise": x * x[0, :, None], "mask": x[0] > 0}),
        (ValueError, r"data must have shape \[..., 4\]", lambda x: {"noise": x[:, :2], "data": x[:, :2]}),
        (ValueError, "data needs a batch dimension", lambda x: {"noise": x[0], "data": x[0]}),
        (ValueError, "mask has shape", lambda x: {"mask": x[0, :3] > 0}),
        (TypeError, "mask must be boolean", lambda x: {"mask": x[0]}),
        (TypeError, "manifold must be a manifold", lambda x: {"manifold": "so3"}),
        (TypeError, "manifold must be a manifold", lambda x: {"manifold": (SO3(),)}),
        (TypeError, "noise must be a tuple of length 2", lambda x: {"data": (x, x)}),
        (
            ValueError,
            r"data\[1\] must have the batch size",
            lambda x: {"noise": (x, x[1:]), "data": (x, x[1:])},
        ),
        (
            ValueError,
            r"manifold\['b'\] is unexpected",
            lambda x: {"noise": {"a": x}, "data": {"a": x}, "manifold": {"b": SO3()}},
        ),
    ],
)
def test_invalid_arguments(error, message, make_arguments):
    points = torch.eye(4)
    with pytest.raises(error, match=message):
        fm.ot_permutation(**{"noise": points, "data": points, "manifold": SO3()} | make_arguments(points))
