"""The fused ops give the loss and gradient of each public training loop, in its dtypes and layouts."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.accuracy import to_float64
from tests.helpers.loops import LOOPS, REVERSED, run_step


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("is_lazy", [False, True], ids=["tensor_noise", "lazy_noise"])
def test_loop(fast_backend, name, is_lazy):
    loop = LOOPS[name]
    shape = (min(loop.shape[0], 3), *(min(size, 21) for size in loop.shape[1:]))
    tensors = loop.make_tensors(shape)
    if is_lazy:
        tensors["noise"] = fm.lazy_noise(tensors["data"])
    expected = run_step(loop.eager, {key: to_float64(x) for key, x in tensors.items()})
    actual = run_step(loop.fused, tensors)
    assert [x.dtype for x in actual] == [loop.dtype, torch.float32, loop.dtype]
    for actual_value, expected_value in zip(actual, expected):
        # One rounding to the result's dtype, plus fp32 arithmetic error.
        rtol, atol = torch.finfo(actual_value.dtype).eps, 1e-6 * expected_value.abs().max().item()
        assert_close(actual_value.double(), expected_value, rtol=rtol, atol=atol)


def test_loops_keep_their_original_layouts():
    assert not LOOPS["SiT cosine"].make_tensors((2, 4, 3, 3))["pred"].is_contiguous()
    assert LOOPS["F5-TTS"].make_tensors((2, 6, 5))["data"].stride() == (30, 1, 6)


def test_meanflow_jvp_passes_through_the_ops():
    layer, (noise, data) = torch.nn.Linear(3, 3), torch.randn(2, 4, 3)
    t = torch.rand(4)
    r = t * torch.rand(4)

    def model(x, r, t):
        return torch.tanh(layer(x)) * (t - r)[:, None] + t[:, None]

    x_t, velocity = torch.lerp(data, noise, t[:, None]), noise - data
    u, du_dt = torch.func.jvp(model, (x_t, r, t), (velocity, torch.zeros(4), torch.ones(4)))
    eager = LOOPS["MeanFlow"].eager(
        *(x[..., None, None] for x in (u, noise, data)), t, r, du_dt.detach()[..., None, None]
    )[1]

    # The total derivative along the path, with x_t made inside the JVP.
    u, du_dt = torch.func.jvp(
        lambda t: model(fm.interpolate(noise, data, t, path=REVERSED), r, t), (t,), (torch.ones(4),)
    )
    fused = LOOPS["MeanFlow"].fused(u, noise, data, t, r, du_dt.detach())[1]
    assert_close(fused, eager)
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in (fused, eager)))


@pytest.mark.parametrize("scheme", ["logit_normal", "mode", "sigma_sqrt", "cosmap", "none"])
@pytest.mark.parametrize("precondition_outputs", [True, False])
def test_sd3_recipe_matches_the_diffusers_training_script(scheme, precondition_outputs):
    utils = pytest.importorskip("diffusers.training_utils")
    scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler(shift=3.0)
    pred, noise, data = torch.randn(3, 2000, 2)

    torch.manual_seed(1)
    u = utils.compute_density_for_timestep_sampling(scheme, 2000, 0.5, 2.0, 1.29)
    sigmas = scheduler.sigmas[(u * 1000).long()]
    x_t = torch.lerp(data.double(), noise.double(), sigmas[:, None].double())
    residual = x_t - sigmas[:, None].double() * pred - data if precondition_outputs else pred - (noise - data)
    expected = utils.compute_loss_weighting_for_sd3(scheme, sigmas) * residual.float().square().mean(1)

    torch.manual_seed(1)
    options = {"mean": 0.5, "std": 2.0} if scheme == "logit_normal" else {}
    u = fm.sample_time(
        2000, distribution=scheme if scheme in ("logit_normal", "mode") else "uniform", **options
    )
    t = fm.shift_time((1000 - (1000 * u).floor()) / 1000, 3.0, REVERSED)
    options = {"weighting": scheme} if scheme in ("sigma_sqrt", "cosmap") else {}
    weight = t**2 if precondition_outputs else None
    actual = fm.flow_matching_loss(
        pred, noise, data, t, path=REVERSED, weight=weight, reduction="sample", **options
    )
    assert_close(t, sigmas)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
