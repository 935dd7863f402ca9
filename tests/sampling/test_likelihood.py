import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import LINEAR, METHODS, REVERSED, MixtureModel, RecordingModel, sine_model

CENTERS = [[-2.0, 0.0], [2.0, 1.0]]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.booleans())
def test_divergence_equals_jacobian_trace(shape, per_sample):
    x, size = torch.randn(shape), math.prod(shape[1:])
    matrix, t = torch.randn(size, size), torch.rand(shape[0]) if per_sample else 0.5

    def model(x, t):
        return (t[:, None] * x.reshape(-1, size) @ matrix).tanh().view(x.shape)

    jacobian = torch.autograd.functional.jacobian(lambda x: model(x, t * torch.ones(len(x))), x)
    expected = jacobian.view(x.numel(), -1).diagonal().view(-1, size).sum(1)
    assert_close(fm.divergence(model, x, t), expected)


def test_hutchinson_estimator_is_unbiased():
    matrix, x = torch.eye(100) + 0.1 * torch.randn(100, 100), torch.randn(2000, 100)

    def model(x, t):
        return x @ matrix

    one, many = fm.divergence(model, x, 0.5, exact=False), fm.divergence(model, x, 0.5, probes=16)
    assert one.mean().item() == pytest.approx(matrix.trace().item(), abs=1)
    assert (one.std() / many.std()).item() == pytest.approx(4, rel=0.1)
    assert_close(fm.divergence(model, x[:2], 0.5, exact=True), matrix.trace().expand(2))
    first, second = (
        fm.divergence(model, x, 0.5, probes=1, generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second)


def test_divergence_of_models_with_no_graph():
    x, bias = torch.randn(2, 3), torch.ones(2, 3, requires_grad=True)
    assert not fm.divergence(lambda x, t: torch.ones_like(x), x, 0.5).any()
    assert not fm.divergence(lambda x, t: 2 * bias, x, 0.5).any()
    with pytest.raises(ValueError, match="has no gradient"):
        fm.divergence(torch.no_grad()(sine_model), x, 0.5)


@pytest.mark.parametrize("method", METHODS)
def test_log_likelihood_matches_gaussian_mixture(method):
    model, x = (
        MixtureModel(CENTERS, 0.7, REVERSED),
        torch.tensor(CENTERS).repeat(3, 1) + 0.7 * torch.randn(6, 2),
    )
    steps, tolerance = {"euler": (200, 0.05), "rk4": (20, 1e-3), "dopri5": (None, 1e-3)}.get(
        method, (60, 0.03)
    )
    actual = fm.log_likelihood(model, x, steps=steps, method=method, path=REVERSED)
    assert_close(actual, model.log_prob(x).float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("prediction", ["velocity", "data", "noise", "score"])
@pytest.mark.parametrize(
    "path", [LINEAR, fm.CosinePath(), fm.LinearVPPath().reversed(), fm.PolynomialPath(0.5)], ids=repr
)
def test_log_likelihood_for_any_path_and_prediction(path, prediction):
    model, x = MixtureModel(CENTERS, 0.7, path, prediction), torch.tensor(CENTERS) + 0.5 * torch.randn(2, 2)
    actual = fm.log_likelihood(model, x, path=path, prediction=prediction)
    assert_close(actual, model.log_prob(x).float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_log_likelihood_in_high_dimension_with_custom_source(dtype):
    """Rademacher probes give the trace of a diagonal Jacobian exactly."""
    x, source = torch.randn(2, 3, 8, 8).to(dtype), torch.distributions.Laplace(0.0, 2.0)
    model = RecordingModel(lambda x, t: 0.5 * x)
    with torch.inference_mode():
        actual = fm.log_likelihood(
            model, x.clone(), steps=4, probes=1, source=lambda z: source.log_prob(z).sum((1, 2, 3))
        )
    expected = source.log_prob(x.double() * math.exp(-0.5)).sum((1, 2, 3)) - 0.5 * 192
    assert_close(actual, expected.to(torch.promote_types(dtype, torch.float32)), rtol=1e-4, atol=0)
    assert {tensor.dtype for tensor in model.inputs[::2]} == {dtype}


def test_log_likelihood_is_differentiable():
    rate, x = torch.tensor(0.3, requires_grad=True), torch.tensor([[1.5]], requires_grad=True)
    assert not fm.log_likelihood(lambda x, t: rate * x, x, steps=5).requires_grad
    actual = fm.log_likelihood(lambda x, t: rate * x, x, steps=5, differentiable=True)
    expected = torch.distributions.Normal(0.0, rate.exp()).log_prob(x)
    assert_close(*(torch.autograd.grad(value.sum(), (rate, x)) for value in (actual, expected)))


@pytest.mark.parametrize("prediction", ["velocity", "data"])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_default_source_has_the_noise_scale_of_the_path(is_reversed, prediction):
    path = fm.AffinePath(lambda t: t, lambda t: 5 * (1 - t))
    path = path.reversed() if is_reversed else path
    model, x = MixtureModel(CENTERS, 0.7, path, prediction), torch.tensor(CENTERS) + 0.5 * torch.randn(2, 2)
    actual = fm.log_likelihood(model, x, path=path, prediction=prediction, rtol=1e-4, atol=1e-4)
    assert_close(actual, model.log_prob(x).float(), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("path", "std"),
    [
        (fm.LinearPath().blurred(0.75), 1.25),
        (fm.BridgePath(0.0).reversed(), 1.0),
        (fm.CurvePath(lambda t, noise, data: 3 * (1 - t) * noise + t * data).reversed(), 3.0),
    ],
    ids=["blurred", "bridge", "curve"],
)
def test_default_source_of_non_affine_paths(path, std):
    x = torch.randn(3, 2)
    actual = fm.log_likelihood(lambda x, t: 0 * x, x, steps=1, path=path)
    assert_close(actual, torch.distributions.Normal(0.0, std).log_prob(x).sum(1))


@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_log_likelihood_has_the_gradient_of_a_learned_schedule(prediction):
    def compute_log_likelihood(scale):
        path = fm.AffinePath(lambda t: t, lambda t: scale * (1 - t) + 0.1 * t)
        x = torch.tensor([[0.5, -1.0]], dtype=torch.float64)
        return fm.log_likelihood(
            sine_model, x, steps=2, path=path, prediction=prediction, differentiable=True
        )

    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compute_log_likelihood, scale)


def call_divergence(model, x, **options):
    return fm.divergence(model, x, 0.5, **options)


def call_log_likelihood(model, x, **options):
    return fm.log_likelihood(model, x, steps=2, **options)


@pytest.mark.parametrize("function", [call_divergence, call_log_likelihood])
def test_default_is_never_an_estimate(function):
    x = torch.randn(2, 65)
    with pytest.raises(ValueError, match=r"65 elements.*exact=True.*probes="):
        function(sine_model, x)
    assert torch.equal(function(sine_model, x[:, :64]), function(sine_model, x[:, :64], exact=True))


BATCH_DEPENDENT_MODELS = {
    "batch norm": lambda x, t: torch.nn.functional.batch_norm(x, None, None, training=True),
    "one element": lambda x, t: x + x[:, :1].mean() * torch.tensor([0.0, 0.0, 1.0]),
    "first sample": lambda x, t: x - x[0],
    "neighbor": lambda x, t: x * x.roll(1, 0),
    "early times": lambda x, t: x + (t[:, None] < 0.6) * x.mean(0),
}


@pytest.mark.parametrize("function", [call_divergence, call_log_likelihood])
@pytest.mark.parametrize("batch_size", [3, 300])
@pytest.mark.parametrize("name", BATCH_DEPENDENT_MODELS)
def test_batch_dependent_model_is_rejected(name, batch_size, function):
    with torch.inference_mode(), pytest.raises(ValueError, match="depends on other samples"):
        function(BATCH_DEPENDENT_MODELS[name], torch.randn(batch_size, 3))


@given(st.integers(2, 32), st.randoms(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_dependent_pair_in_a_small_batch_is_detected(batch_size, random, dtype):
    mixing = torch.eye(batch_size, dtype=dtype)
    mixing[tuple(random.sample(range(batch_size), 2))] = 1e-4
    with pytest.raises(ValueError, match="depends on other samples"):
        fm.divergence(lambda x, t: mixing @ x, torch.randn(batch_size, 2, dtype=dtype), 0.5)


@pytest.mark.parametrize(("gradient_noise", "expected_pass_count"), [(0.0, 2), (1e-6, 12)])
def test_independence_check_takes_two_passes_if_backward_is_deterministic(
    gradient_noise, expected_pass_count
):
    gradients = []

    def perturb_gradient(gradient):
        gradients.append(gradient)
        return gradient * (1 + gradient_noise * torch.randn_like(gradient))

    def model(x, t):
        x.register_hook(perturb_gradient)
        return 3 * x

    assert_close(fm.divergence(model, torch.randn(24, 1), 0.5), torch.full((24,), 3.0))
    assert len(gradients) == 1 + expected_pass_count


def test_hutchinson_estimator_is_unbiased_for_a_batch_dependent_model():
    actual = fm.divergence(lambda x, t: x - x.mean(0), torch.randn(4, 2), 0.5, probes=400)
    assert_close(actual, torch.full((4,), 2 * (1 - 1 / 4)), atol=0.12, rtol=0)


def test_model_may_modify_its_arguments():
    def model(x, t, scale):
        t *= 1000
        return x.mul_(scale) * t[:, None] / 1000

    x, t = torch.ones(2, 3), torch.tensor([0.25, 0.5])
    assert_close(fm.divergence(model, x, t, model_kwargs={"scale": 2}), 6 * t)
    expected = fm.log_likelihood(lambda x, t: 2 * x * t[:, None], x, steps=2)
    assert_close(fm.log_likelihood(model, x, steps=2, model_kwargs={"scale": 2}), expected)
    assert x.eq(1).all() and t.tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "from data to noise", {"steps": None, "times": [0, 1]}),
        (ValueError, "conflicts with exact", {"exact": True, "probes": 2}),
        (ValueError, "probes must be at least 1", {"probes": 0}),
        (TypeError, "exact must be", {"exact": "yes"}),
        (ValueError, r"source must return \[2\]", {"source": lambda z: z}),
        (ValueError, "model_output has shape", {"model": lambda x, t: x[:1]}),
        (ValueError, "method must be one of", {"method": "rk45"}),
        (ValueError, "times ends at 0.5.*source=", {"steps": None, "times": [1, 0.5]}),
        (ValueError, "source=", {"path": fm.CurvePath(lambda t, noise, data: noise.tanh() + t * data)}),
        (TypeError, "model_kwargs must be a dict", {"model_kwargs": [1]}),
    ],
)
def test_bad_input(error, message, options):
    with pytest.raises(error, match=message):
        fm.log_likelihood(**{"model": sine_model, "x": torch.ones(2, 3), "steps": 2, **options})


@torch.inference_mode()
def test_conditioning_may_be_an_inference_tensor():
    x, options = torch.zeros(1, 1), {"model_kwargs": {"gain": torch.full((1, 1), 2.0)}}
    assert fm.divergence(lambda x, t, gain: gain * x, x, 0.5, **options).item() == 2
    actual = fm.log_likelihood(lambda x, t, gain: gain * x, x, steps=2, **options)
    assert actual.item() == pytest.approx(-2.9189, abs=1e-4)
