"""SemiDiscreteCoupling: marginals, optimality, saved state and invalid input."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from torch.testing import assert_close
from tqdm.auto import tqdm

import fmkernels as fm
from tests.coupling.optimality import compute_distances, solve_with_scipy


def fit_coupling(data, threshold=0.05, **options):
    return fm.SemiDiscreteCoupling(data, **options).fit(threshold=threshold, progress=False)


def measure_chi_squared(coupling, weights, label=None, sample_count=30_000):
    """The plug-in estimate on fresh noise, whose bias is len(weights) / sample_count."""
    groups = None if label is None else torch.full((sample_count,), label)
    index = coupling.pair(torch.randn(sample_count, *coupling.sample_shape), groups=groups)
    frequencies, weights = index.bincount(minlength=len(weights)) / sample_count, weights / weights.sum()
    assert frequencies[weights == 0].sum() == 0
    return ((frequencies - weights).square() / weights)[weights > 0].sum().item()


def test_worked_value(fast_backend):
    coupling = fit_coupling(torch.tensor([-1.0, 3.0]), 1e-4, weights=torch.tensor([0.25, 0.75]))
    assert coupling.potentials.diff().item() == pytest.approx(2.69796, abs=0.06)
    assert coupling.pair(torch.tensor([-0.7, -0.65])).tolist() == [0, 1]


@settings(max_examples=6)
@given(
    st.integers(0, 2**31), st.integers(1, 40), st.sampled_from([(), (2,), (3, 4)]), st.sampled_from([0, 0.5])
)
def test_marginal_matches_any_weights(fast_backend, seed, point_count, sample_shape, reg):
    torch.manual_seed(seed)
    weights = torch.rand(point_count) * (torch.arange(point_count) % 5 != 1)
    coupling = fit_coupling(torch.randn(point_count, *sample_shape), weights=weights, reg=reg)
    assert measure_chi_squared(coupling, weights) == pytest.approx(coupling.chi_squared, abs=0.015)
    assert coupling.chi_squared < 0.05


RAW_DATA = {
    "wine": lambda: load_wine().data,
    "tiny": lambda: 1e-30 * torch.randn(40, 3),
    "huge": lambda: 1e200 * torch.randn(40, 3, dtype=torch.float64),
    "offset": lambda: 1e6 + torch.randn(40, 3),
    "outlier": lambda: torch.cat([torch.randn(39, 3), torch.full((1, 3), 1e6)]),
    "uint8": lambda: torch.randint(256, (40, 2, 4), dtype=torch.uint8),
    "bf16": lambda: torch.randn(40, 3).bfloat16(),
    "near duplicates": lambda: torch.randn(8, 3).repeat(5, 1) + 1e-7 * torch.randn(40, 3),
    "float64 near duplicates": lambda: torch.randn(8, 3).repeat(5, 1) + 1e-15 * torch.randn(40, 3).double(),
    "all equal": lambda: torch.ones(40, 3),
}


@pytest.mark.parametrize("name", RAW_DATA)
def test_raw_data_needs_no_tuning(fast_backend, name):
    data = RAW_DATA[name]()
    with fm.use_backend(None):  # Some of these need float64, which has no Triton kernel.
        coupling = fm.SemiDiscreteCoupling(data).to(torch.empty(0).device).fit(progress=False)
        assert measure_chi_squared(coupling, torch.ones(len(data))) < 0.06


@pytest.mark.parametrize(
    "offset, dtype, options",
    [
        (2e4, torch.float32, {"groups": True}),
        (1e5, torch.float32, {}),
        (1e9, torch.float64, {"groups": True, "projection_dim": 2}),
    ],
)
def test_distant_clusters_keep_their_distinct_points(offset, dtype, options):
    labels, corners = torch.arange(200) % 4, torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], dtype=dtype)
    residuals, noise = torch.randn(200, 2, dtype=dtype), torch.randn(4000, 2)
    options = options | {"groups": labels} if options else {}
    coupling = fit_coupling(offset * corners[labels] + residuals, **options)
    index = coupling.pair(noise, groups=labels.repeat(20) if options else None)
    assert len(index.unique()) > 195
    for label in range(4):
        rows = labels[index] == label
        assert torch.corrcoef(torch.stack([noise[rows, 0], residuals[index[rows], 0]]))[0, 1] > 0.85


def test_a_few_rounding_differences_keep_a_large_data_set_in_float32():
    data = torch.randn(3000, 8)
    data[1] = data[0].nextafter(data[2])
    target = fm.SemiDiscreteCoupling(data).target
    assert target.dtype == torch.float32 and target.representatives.tolist() == [0, 0, *range(2, 3000)]


def test_pairs_are_optimal_and_follow_the_potentials(fast_backend):
    data, noise = torch.randn(30, 4), torch.randn(100, 4)
    coupling = fit_coupling(data)
    index = coupling.pair(noise)
    assert torch.equal(index, (noise @ data.T + coupling.potentials).argmax(1))
    cost = compute_distances(noise, data[index])
    assert cost.trace() <= cost.gather(1, solve_with_scipy(cost)[:, None]).sum() + 1e-6


def test_regularized_pairs_follow_the_softmax(fast_backend):
    data, weights, noise = torch.randn(6, 2), torch.rand(6) + 0.2, torch.randn(1, 2)
    coupling = fit_coupling(data, weights=weights, reg=2.0)
    expected = ((noise @ data.T + coupling.potentials) / 2.0 + weights.log()).softmax(1)[0]
    assert_close(coupling.pair(noise.expand(40_000, 2)).bincount() / 40_000, expected, rtol=0, atol=0.01)


def test_duplicates_share_their_mass_by_weight(fast_backend):
    data, weights = torch.tensor([0.0, 5.0, -0.0, 5.0, 0.0, 5.0]), torch.tensor([1.0, 0, 2, 3, 1, 3])
    assert measure_chi_squared(fit_coupling(data, 1e-3, weights=weights), weights) < 2e-3


def test_each_group_is_paired_with_all_the_noise(fast_backend):
    labels = torch.tensor([7, -3, 100]).repeat(10)
    data = torch.randn(5, 2).repeat(6, 1) + (labels[:, None] == 7) * 50
    coupling = fit_coupling(data, groups=labels)
    for label in (7, -3, 100):
        assert measure_chi_squared(coupling, (labels == label).float(), label) < 0.055
    assert torch.equal(labels[coupling.pair(torch.randn(30, 2), groups=labels)], labels)


def test_projection_keeps_the_marginal_and_the_principal_components(fast_backend):
    data = torch.randn(40, 3) @ torch.randn(3, 200) + 0.01 * torch.randn(40, 200)
    projected, full = (fit_coupling(data, 0.01, projection_dim=dimension) for dimension in (3, None))
    assert measure_chi_squared(projected, torch.ones(40), sample_count=10_000) < 0.02
    noise = torch.randn(500, 200)
    assert (projected.pair(noise) == full.pair(noise)).float().mean() > 0.85


def test_memory_mapped_data_is_streamed(fast_backend, tmp_path, monkeypatch):
    for module in ("ops.pairwise", "coupling.semidiscrete.fitting"):
        monkeypatch.setattr(f"fmkernels.{module}.KEY_CHUNK_ELEMENTS", 64)
    np.save(tmp_path / "data.npy", np.random.default_rng(0).normal(size=(40, 4)).astype("float16"))
    data = np.load(tmp_path / "data.npy", mmap_mode="r")
    coupling = fm.SemiDiscreteCoupling(data).to(torch.empty(0).device).fit(progress=False)
    assert coupling.target.keys.data_ptr() == data.ctypes.data
    assert measure_chi_squared(coupling, torch.ones(40)) < 0.055


@pytest.mark.parametrize("projection_dim", [None, 2])
def test_state_dict_round_trip(fast_backend, tmp_path, projection_dim):
    data, noise = torch.randn(20, 3), torch.randn(200, 3)
    saved = torch.nn.ModuleList([fit_coupling(data, projection_dim=projection_dim)])
    expected = saved[0].pair(noise)
    torch.save(saved.half().state_dict(), tmp_path / "fit.pt")
    loaded = torch.nn.ModuleList([fm.SemiDiscreteCoupling(data.double(), projection_dim=projection_dim)])
    loaded.load_state_dict(torch.load(tmp_path / "fit.pt", weights_only=True))
    assert torch.equal(loaded[0].pair(noise), expected)
    assert loaded[0].chi_squared == saved[0].chi_squared


def test_state_of_another_coupling_is_rejected():
    data = torch.randn(20, 3)
    state, edited = fit_coupling(data).state_dict(), data.clone()
    edited[7, 1] += 1e-6
    for name, arguments in [
        ("data", {"data": edited}),
        ("data", {"data": data.flip(0)}),
        ("data", {"data": data[:10]}),
        ("weights", {"weights": torch.rand(20)}),
        ("groups", {"groups": torch.arange(20) % 2}),
        ("reg", {"reg": 0.1}),
        ("projection_dim", {"projection_dim": 2}),
    ]:
        coupling = fm.SemiDiscreteCoupling(**{"data": data} | arguments)
        with pytest.raises(ValueError, match=f"different .*{name}"):
            coupling.load_state_dict(state)
        assert not coupling.is_fitted
    state["_extra_state"]["format_version"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        fm.SemiDiscreteCoupling(data).load_state_dict(state)


def test_unfinished_fits_raise_and_resume(monkeypatch, capsys):
    data = torch.randn(1, 2) * torch.logspace(0, 2, 40)[:, None]
    coupling = fm.SemiDiscreteCoupling(data)
    with pytest.raises(RuntimeError, match="far above threshold"):
        coupling.fit(max_iterations=1)
    assert "iteration 24, chi-squared" in capsys.readouterr().err

    def interrupt(progress_bar):
        if coupling.fit_progress[0].iteration_count == 60:
            raise KeyboardInterrupt

    potentials = coupling.potentials
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "update", interrupt)
        coupling.fit()
    assert not torch.equal(coupling.potentials, potentials)
    with pytest.raises(RuntimeError, match="call fit"):
        coupling.pair(torch.randn(1, 2))

    capsys.readouterr()
    resumed = fm.SemiDiscreteCoupling(data)
    resumed.load_state_dict(coupling.state_dict())
    assert resumed.fit_progress == coupling.fit_progress and torch.equal(
        resumed.potentials, coupling.potentials
    )
    assert measure_chi_squared(resumed.fit(progress=False), torch.ones(40)) < 0.055
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("has_options", [False, True])
def test_default_device_and_grad_mode_are_ignored(has_options):
    data, noise, labels = torch.randn(6, 3).repeat(2, 1), torch.randn(12, 3), torch.arange(12) % 2
    options = (
        {"groups": labels, "weights": torch.rand(12), "projection_dim": 2, "reg": 0.1} if has_options else {}
    )
    results = []
    for context in (torch.device("meta"), torch.inference_mode()):
        torch.manual_seed(1)
        with context:
            results.append(fit_coupling(data, **options).pair(noise, groups=options.get("groups")))
    assert torch.equal(*results)


def test_fit_is_seeded():
    data = torch.randn(10, 3)
    first, again, other = (
        fm.SemiDiscreteCoupling(data)
        .fit(generator=torch.Generator().manual_seed(seed), progress=False)
        .potentials
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_pair_compiles_and_reads_no_values():
    labels, noise = torch.arange(12) % 2, torch.randn(12, 3, requires_grad=True)
    coupling = fit_coupling(torch.randn(6, 3).repeat(2, 1), groups=labels, projection_dim=2)
    results = []
    for pair in (coupling, torch.compile(coupling, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(pair(noise, groups=labels))
    assert_close(*results)
    assert coupling.pair(noise[:0], groups=labels[:0]).shape == (0,)
    assert coupling.to("meta").pair(noise.to("meta"), groups=labels.to("meta")).shape == (12,)


@pytest.mark.parametrize(
    "error, message, make_arguments",
    [
        (ValueError, "data must not be empty", lambda: {"data": torch.ones(0, 2)}),
        (ValueError, "data must be finite", lambda: {"data": torch.tensor([1, math.nan])}),
        (TypeError, "data must be a tensor", lambda: {"data": [1.0, 2.0]}),
        (ValueError, "weights must be non-negative", lambda: {"weights": torch.tensor([1.0, -1.0])}),
        (ValueError, "weights must be non-negative", lambda: {"weights": torch.zeros(2)}),
        (ValueError, "weights must be finite", lambda: {"weights": torch.tensor([1, math.inf])}),
        (ValueError, "weights must have shape", lambda: {"weights": torch.ones(3)}),
        (ValueError, "groups must have shape", lambda: {"groups": torch.arange(3)}),
        (
            ValueError,
            "groups has no data.* 1",
            lambda: {"groups": torch.arange(2), "weights": torch.eye(2)[0]},
        ),
        (ValueError, "reg must be at least 0", lambda: {"reg": -1}),
        (ValueError, "projection_dim must be at most", lambda: {"projection_dim": 3}),
    ],
)
def test_invalid_constructor_arguments(error, message, make_arguments):
    with pytest.raises(error, match=message):
        fm.SemiDiscreteCoupling(**{"data": torch.eye(2)} | make_arguments())


def test_invalid_pair_arguments():
    labels, noise = torch.arange(2), torch.ones(2, 2)
    coupling = fm.SemiDiscreteCoupling(torch.eye(2), groups=labels)
    with pytest.raises(RuntimeError, match="call fit"):
        coupling.pair(noise, groups=labels)
    coupling.fit(progress=False)
    for message, arguments in [
        (r"noise must have samples of shape \[2\]", {"noise": torch.ones(2, 3)}),
        ("noise must be finite", {"noise": noise * math.nan}),
        ("noise is on device meta", {"noise": noise.to("meta")}),
        ("groups must be passed", {"groups": None}),
        ("groups must have shape", {"groups": labels[:1]}),
        ("groups contains the label 2", {"groups": labels + 1}),
    ]:
        with pytest.raises(ValueError, match=message):
            coupling.pair(**{"noise": noise, "groups": labels} | arguments)


@pytest.mark.parametrize(("offset", "reg"), [(2**40, 0.0), (0, 1e-40)])
def test_fits_integers_and_reg_outside_the_float32_range(offset, reg):
    coupling = fm.SemiDiscreteCoupling(torch.tensor([30, 10, 20]) + offset, reg=reg).fit(progress=False)
    assert coupling.pair(torch.tensor([-2.0, 0.0, 2.0])).tolist() == [1, 2, 0]


def test_accepts_numpy_arrays_in_any_layout():
    data = np.array([4, 3, 2, 1], ">f4")[::-1]
    coupling = fm.SemiDiscreteCoupling(data, weights=np.ones(4), groups=np.array([0, 0, 1, 1]))
    noise, groups = torch.tensor([[-2.0, 2.0, -2.0, 2.0], [0, 0, 1, 1]], device="cpu")
    assert coupling.fit(progress=False).pair(noise, groups=groups.long()).tolist() == [0, 1, 2, 3]
