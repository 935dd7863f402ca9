"""The theory of flow matching. Each test also shows that a slightly wrong velocity would fail it."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.cli.demo.toy import compute_exact_velocity, draw_data
from fmkernels.cli.demo.training import train_network
from tests.helpers.paths import AFFINE_PATHS

POINTS = torch.tensor([[-2.0], [0.5], [2.0]], dtype=torch.float64)


@pytest.mark.parametrize("name", AFFINE_PATHS)
@pytest.mark.parametrize(("is_reversed", "data_std"), [(False, 0.0), (True, 0.5)])
def test_the_continuity_equation(name, is_reversed, data_std):
    options = {
        "path": AFFINE_PATHS[name].reversed() if is_reversed else AFFINE_PATHS[name],
        "data_std": data_std,
    }
    data, x = torch.randn(5, 2).double(), torch.randn(20, 2).double()
    t = (0.2 + 0.6 * torch.rand(20).double()).requires_grad_()

    def compute_density(x, t):
        return fm.marginal_log_prob(x, data, t, **options).exp()

    (density_derivative,) = torch.autograd.grad(compute_density(x, t).sum(), t)
    flux_divergence = fm.divergence(
        lambda x, t: compute_density(x, t)[:, None] * fm.marginal_velocity(x, data, t, **options), x, t
    )
    assert (density_derivative + flux_divergence).abs().max() < 1e-10 < 1e-3 < density_derivative.abs().max()


@pytest.mark.parametrize("name", ["linear", "cosine", "vp"])
def test_the_two_losses_differ_by_a_constant_and_share_their_gradient(name):
    """Expectations over the noise are taken by quadrature, so that they are exact."""
    grid = torch.linspace(-8, 8, 801, dtype=torch.float64)
    noise, data = grid.repeat(3)[:, None], POINTS.repeat_interleave(len(grid), 0)
    options = {"weight": (-0.5 * noise**2).softmax(0), "reduction": "sum"}
    x_t = fm.interpolate(noise, data, 0.6, path=AFFINE_PATHS[name])

    def compute_loss_differences(velocity_field):
        actual = []
        for _ in range(2):
            weights = torch.randn(3, dtype=torch.float64, requires_grad=True)
            pred = weights[0] * torch.tanh(weights[1] * x_t + weights[2])
            conditional = fm.flow_matching_loss(pred, noise, data, 0.6, path=AFFINE_PATHS[name], **options)
            difference = conditional - fm.regression_loss(pred, velocity_field, **options)
            actual.append((difference.item(), torch.autograd.grad(difference, weights)[0].abs().max().item()))
        return actual

    (first, max_gradient), (second, _) = compute_loss_differences(
        fm.marginal_velocity(x_t, POINTS, 0.6, path=AFFINE_PATHS[name])
    )
    assert first > 0.1 and abs(first - second) < 1e-9 and max_gradient < 1e-9
    assert (
        compute_loss_differences(fm.marginal_velocity(x_t, POINTS, 0.62, path=AFFINE_PATHS[name]))[0][1]
        > 1e-4
    )


@pytest.mark.parametrize(
    "path", [AFFINE_PATHS["linear"], AFFINE_PATHS["cosine"].reversed(), AFFINE_PATHS["linear_vp"]], ids=str
)
def test_flow_maps_noise_quantiles_to_data_quantiles(path):
    quantiles = np.linspace(0.01, 0.99, 99)
    noise = torch.tensor(stats.norm.ppf(quantiles))[:, None]

    def compute_max_quantile_error(data_std):
        def velocity_field(x, t):
            return fm.marginal_velocity(x, POINTS, t, path=path, data_std=data_std)

        samples = fm.sample(velocity_field, noise, steps=200, method="midpoint", path=path)
        return np.abs(stats.norm.cdf(samples.numpy(), POINTS.numpy().T, 0.4).mean(1) - quantiles).max()

    assert compute_max_quantile_error(0.4) < 1e-3 < 5e-3 < compute_max_quantile_error(0.45)


def test_samples_converge_to_the_data_points():
    samples = fm.sample(
        lambda x, t: fm.marginal_velocity(x, POINTS.float(), t), torch.randn(3000, 1), steps=100
    )
    distance, nearest = (samples - POINTS.T).abs().min(1)
    assert distance.max() < 1e-3
    assert_close(nearest.bincount() / 3000, torch.full((3,), 1 / 3), rtol=0, atol=0.03)


def test_a_trained_network_approaches_the_exact_field():
    t = fm.sample_time(4000)
    x = fm.interpolate(torch.randn(4000, 2), draw_data(4000), t)
    expected = compute_exact_velocity(x, t)
    initial_error, final_error = (
        fm.regression_loss(train_network(steps)(x, t), expected) / expected.square().mean()
        for steps in (30, 1500)
    )
    assert final_error < 0.01 < 0.1 < initial_error
