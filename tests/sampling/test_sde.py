import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import LINEAR, REVERSED, MixtureModel, sine_model

ONES = [[1.0] * 3] * 2


def make_flow_grpo_distribution(x, v, t, t_next, eta):
    """The distribution of the next state, as Flow-GRPO writes it.

    Its guard for t=1 also covers the steps whose drift would flip the sign of x.
    """
    t, t_next = (torch.as_tensor(value).double().reshape(-1, 1, 1) for value in (t, t_next))
    step = t_next - t
    flips_sign = eta**2 * -step / 2 >= 1 - t
    s = eta * (t / (1 - torch.where(flips_sign, t_next, t))).sqrt()
    mean = x * (1 + s**2 * step / (2 * t)) + v * step * (1 + s**2 * (1 - t) / (2 * t))
    return Normal(mean, s * (-step).sqrt())


@pytest.mark.parametrize(("t", "t_next"), [(1.0, 0.9), (0.5, 0.25), ([1.0, 0.3], [0.8, 0.0])])
def test_equals_flow_grpo(backend, t, t_next):
    t, t_next = (torch.tensor(value) if isinstance(value, list) else value for value in (t, t_next))
    x, v = torch.randn(2, 3, 5), torch.randn(2, 3, 5).bfloat16()
    noise, step = fm.lazy_noise(x), make_flow_grpo_distribution(x, v, t, t_next, 0.7)
    x_next, log_density = fm.sde_step(x, v, t, t_next, eta=0.7, path=REVERSED, noise=noise)
    assert_close(x_next, (step.mean + step.stddev * noise.tensor()).float())
    assert_close(log_density, step.log_prob(x_next).mean((1, 2)).float())


@given(st.sampled_from([None, torch.bfloat16]), st.booleans(), st.floats(0.05, 0.95), st.floats(0.1, 1.5))
def test_scoring_drawn_state_reproduces_density_and_gradient(dtype, is_recorded, t, eta):
    x, v = torch.randn(2, 3, 5), torch.randn(2, 3, 5, requires_grad=True)
    with torch.set_grad_enabled(is_recorded):
        x_next, drawn = fm.sde_step(x, v, t, t / 2, eta=eta, path=REVERSED, dtype=dtype)
    stored = x_next.detach()
    returned, scored = fm.sde_step(x, v, t, t / 2, eta=eta, path=REVERSED, x_next=stored)
    assert returned is stored and stored.dtype == (dtype or torch.float32) and torch.equal(drawn, scored)
    (expected,) = torch.autograd.grad(
        make_flow_grpo_distribution(x, v, t, t / 2, eta).log_prob(stored).mean((1, 2)).sum(), v
    )
    for density in [scored, drawn][: 1 + is_recorded]:
        assert_close(torch.autograd.grad(density.sum(), v)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "path", [LINEAR, fm.VPPath().reversed(), fm.CosinePath(), fm.PolynomialPath(2)], ids=repr
)
@pytest.mark.parametrize(
    "noise_scale", [{"eta": 1.0}, {"diffusion": lambda t: 0.5 + t}], ids=["eta", "diffusion"]
)
def test_steps_preserve_marginals(path, noise_scale):
    """On one normal the step is affine, so the mean and variance follow exactly from three points."""
    model = MixtureModel([[1.5]], 0.5, path)
    start, end = (0.7, 0.4) if path.is_reversed else (0.3, 0.7)
    first, last = path.schedule(start), path.schedule(end)
    mean, variance = 1.5 * first.alpha, (0.5 * first.alpha) ** 2 + first.beta**2
    noise = torch.tensor([[0.0], [0.0], [1.0]])
    for t, t_next in itertools.pairwise(torch.linspace(start, end, 200).tolist()):
        x = torch.tensor([[mean], [mean + 1], [mean]])
        v = model(x, torch.tensor([t]))
        mean, shifted_mean, noisy_mean = fm.sde_step(x, v, t, t_next, path=path, noise=noise, **noise_scale)[
            0
        ][:, 0].tolist()
        variance = (shifted_mean - mean) ** 2 * variance + (noisy_mean - mean) ** 2
    assert (mean, variance) == pytest.approx(
        (1.5 * last.alpha, (0.5 * last.alpha) ** 2 + last.beta**2), abs=0.01
    )


def test_sample_matches_loop_of_steps():
    x = state = torch.randn(2, 5)
    generator = torch.Generator().manual_seed(3)
    for t, t_next in itertools.pairwise([1.0, 0.75, 0.5, 0.25, 0.0]):
        v = sine_model(state, torch.full((2,), t))
        state, _ = fm.sde_step(state, v, t, t_next, eta=0.7, path=REVERSED, generator=generator)
    assert_close(
        fm.sample(sine_model, x, steps=4, eta=0.7, path=REVERSED, generator=generator.manual_seed(3)), state
    )


def test_sample_is_stable_near_noise_endpoint():
    model = MixtureModel([[2.0]], 0.5, prediction="noise")
    states = fm.sample(model, torch.randn(4000, 1), steps=20, eta=1.0, prediction="noise", trajectory=True)
    assert states[1].std() < 1.3 and states[-1].mean().item() == pytest.approx(2, abs=0.05)


def test_tokens_with_zero_step_get_no_noise_or_density():
    x, v = torch.randn(2, 2, 3), torch.randn(2, 2, 3, requires_grad=True)
    t, t_next = torch.tensor([[0.0, 0.5]]), torch.tensor([[0.0, 0.4]])
    x_next, density = fm.sde_step(x, v, t, t_next, eta=0.7, path=REVERSED)
    moving = fm.sde_step(x[:, 1], v[:, 1], 0.5, 0.4, eta=0.7, path=REVERSED, x_next=x_next[:, 1])[1]
    assert torch.equal(x_next[:, 0], x[:, 0])
    assert_close(density, moving / 2)
    assert not torch.autograd.grad(density.sum(), v)[0][:, 0].any()
    assert_close(fm.sde_step(x, v, 0.2, 0.5, eta=0.0)[0], x + 0.3 * v)


def test_step_compiles_with_tensor_times():
    x, v, noise = torch.randn(3, 2, 4)
    t = torch.tensor([0.3, 0.6])

    def step(x, v):
        return fm.sde_step(x, v, t, t + 0.1, eta=0.7, noise=noise)

    assert_close(torch.compile(step, fullgraph=True, backend="eager")(x, v), step(x, v))


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, r"t must lie in \[0, 1\]", {"t": 500.0}),
        (ValueError, r"t_next must lie in \[0, 1\]", {"t_next": [0.5, 1.5]}),
        (TypeError, "t must be a float", {"t": [1, 1]}),
        (ValueError, "t has shape", {"t": [0.1] * 3}),
        (ValueError, "eta must be at least 0", {"eta": -1.0}),
        (ValueError, "at most one of", {"noise": ONES, "x_next": ONES}),
        (ValueError, "x_next has shape", {"x_next": [1.0, 1.0]}),
        (ValueError, "dtype", {"x_next": ONES, "dtype": torch.float16}),
        (TypeError, "requires eta or diffusion", {"eta": None}),
        (ValueError, "mutually exclusive", {"diffusion": 1.0}),
        (ValueError, r"eta\(t\) must be at least 0", {"eta": lambda t: -t}),
        (ValueError, "undefined", {"t": 1.0, "path": fm.VPPath()}),
    ],
)
def test_invalid_input_raises(error, message, options):
    options = {
        name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()
    }
    with pytest.raises(error, match=message):
        fm.sde_step(torch.ones(2, 3), torch.ones(2, 3), **{"t": 0.2, "t_next": 0.4, "eta": 1.0, **options})


@given(
    st.sampled_from([LINEAR, REVERSED, fm.CosinePath(), fm.VPPath()]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["eta", "diffusion"]),
    st.sampled_from([0.8, lambda t: 0.2 + t]),
)
def test_step_matches_reference(path, per_token, scoring, name, scale):
    x, v, z = torch.randn(3, 2, 3, 4)
    t = 0.2 + 0.6 * torch.rand(2, 3) if per_token else 0.3
    t_next = torch.tensor([0.1, 0.0] if path.is_reversed else [0.85, 1.0])
    options = {name: scale, "path": path, "x_next" if scoring else "noise": z, "return_distribution": True}
    expected = fm.reference.sde_step(x, v, t, t_next, **options)
    assert_close(fm.sde_step(x, v, t, t_next, **options), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("path", "t", "t_next"), [(LINEAR, 0.001, 0.1), (REVERSED, 0.999999, 0.9)], ids=str)
def test_step_near_noise_endpoint_matches_sample(path, t, t_next, as_tensor):
    model, (x, noise) = MixtureModel([[-2.0, 0.0], [2.0, 0.0]], 0.5, path), torch.randn(2, 2000, 2)
    expected = fm.sample(model, x, times=[t, t_next], eta=0.7, path=path, noise_sampler=lambda x: noise)
    velocity = model(x, torch.tensor([t]))
    times = torch.tensor([[t], [t_next]]) if as_tensor else (t, t_next)
    for module in (fm, fm.reference):
        assert_close(
            module.sde_step(x, velocity, *times, eta=0.7, path=path, noise=noise)[0],
            expected,
            atol=1e-4,
            rtol=0,
        )
    assert expected.std().item() == pytest.approx(0.96, abs=0.04)


@pytest.mark.parametrize("noise_scale", [{"eta": 0.7}, {"diffusion": 1.0}, {"eta": lambda t: 0.7}])
@pytest.mark.parametrize(("path", "t", "t_next"), [(LINEAR, 1.0, 0.96), (REVERSED, 0.2, 0.4)], ids=str)
def test_step_toward_noise_raises(path, t, t_next, noise_scale):
    x, message = torch.ones(2, 3), r"path=.*\.reversed\(\)"
    for times in ((t, t_next), (torch.tensor([0.5, t]), torch.tensor([0.5, t_next]))):
        with pytest.raises(ValueError, match=message):
            fm.sde_step(x, x, *times, path=path, **noise_scale)
    with pytest.raises(ValueError, match=message):
        fm.sample(sine_model, x, times=[t, t_next], path=path, **noise_scale)


def test_step_toward_noise_is_nan_where_times_cannot_be_read():
    x, t_next = torch.ones(2, 3), torch.tensor([[0.6, 0.4]])
    x_next, log_density = torch.vmap(lambda t_next: fm.sde_step(x, x, 0.5, t_next, eta=0.7, noise=x))(t_next)
    assert x_next[0].isnan().tolist() == [[False] * 3, [True] * 3]
    assert log_density[0].isnan().tolist() == [False, True]


def test_step_accepts_rounding_error_in_last_time():
    x = torch.randn(2, 3)
    expected = fm.sde_step(x, x, 0.5, 1.0, eta=0.7, noise=x)
    for t_next in (1 + 2e-16, torch.tensor(1 + 1.2e-7)):
        assert_close(fm.sde_step(x, x, 0.5, t_next, eta=0.7, noise=x), expected)


def test_float_times_keep_gradient_of_learnable_schedule():
    x, v, x_next = torch.randn(3, 2, 4, dtype=torch.float64)

    def compute_log_density(exponent):
        path = fm.AffinePath(lambda t: t**exponent, lambda t: 1 - t)
        return fm.sde_step(x, v, 0.4, 0.5, eta=0.7, path=path, x_next=x_next)[1]

    assert torch.autograd.gradcheck(
        compute_log_density, torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    )


@pytest.mark.parametrize(("path", "dynamic"), [(LINEAR, None), (fm.CosinePath(), True)], ids=repr)
def test_step_compiles_with_float_times(path, dynamic):
    x, v, noise = torch.randn(3, 2, 4)

    def step(t, t_next, eta):
        return fm.sde_step(x, v, t, t_next, eta=eta, path=path, noise=noise)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="eager")
    for arguments in [(0.0, 0.2, 0.7), (0.2, 0.5, 0.6), (0.5, 0.9, 0.5)]:
        assert_close(compiled(*arguments), step(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sample_returns_log_densities_that_rescoring_reproduces(backend, dtype):
    x, times = torch.randn(2, 8).to(dtype), [1.0, 0.7, 0.3, 0.0]
    options = {"eta": lambda t: 0.3 + 0.4 * t, "path": REVERSED}
    states, log_densities = fm.sample(
        sine_model, x, times=times, trajectory=True, return_log_density=True, **options
    )
    assert log_densities.shape == (3, 2)
    for index, (t, t_next) in enumerate(itertools.pairwise(times)):
        velocity = sine_model(states[index], torch.full((2,), t))
        expected = fm.sde_step(states[index], velocity, t, t_next, x_next=states[index + 1], **options)[1]
        assert_close(log_densities[index], expected)


def test_log_density_excludes_frozen_padding():
    x, frozen = torch.randn(2, 5), torch.arange(5)[None] >= 3
    options = {"steps": 3, "eta": 0.7, "noise_sampler": torch.cos, "return_log_density": True}
    assert_close(
        fm.sample(sine_model, x, frozen=frozen, **options)[1], fm.sample(sine_model, x[:, :3], **options)[1]
    )


def test_last_step_may_be_deterministic():
    x = torch.randn(2, 3)
    velocity, options = sine_model(x, torch.full((2,), 0.5)), {"times": [0.5, 1.0], "diffusion": 0.3}
    mean = fm.sde_step(x, velocity, 0.5, 1.0, diffusion=0.3, return_distribution=True)[2]
    assert_close(fm.sample(sine_model, x, last_step="mean", **options), mean)
    assert_close(fm.sample(sine_model, x, last_step="euler", **options), x + 0.5 * velocity)
