"""Every differentiable op takes inference tensors, such as the latents or tokens of a frozen encoder."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fmkernels as fm

SPHERE = fm.manifolds.Sphere()


def make_inputs():
    """Returns the tensors that need no gradient, by name."""
    noise, data = SPHERE.sample_uniform((2, 4, 3))
    tokens, noisy_tokens = torch.randint(3, (2, 4))
    return {
        **{"noise": noise, "data": data, "t": 0.1 + 0.8 * torch.rand(4), "weight": torch.rand(4)},
        **{"mask": torch.tensor([True, True, False, True]), "tokens": tokens, "noisy_tokens": noisy_tokens},
    }


def make_learned_path(w):
    return fm.AffinePath(lambda t: t ** (2 + w[0, 0].tanh()), lambda t: 1 - t)


def make_learned_curve(w):
    return fm.CurvePath(lambda t, noise, data: (1 - t) * noise + t * data + t * (1 - t) * (w * data).sin())


def compute_attention_tangent(w, x):
    query = w[None, None]
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(query, query)
        output = fm.scaled_dot_product_attention(dual, query, query, x.mask[None])
        return torch.autograd.forward_ad.unpack_dual(output).tangent


# Each case is a function of a [4, 3] tensor that requires a gradient, and of the inputs.
CASES = {
    "loss": lambda w, x: fm.flow_matching_loss(w, x.noise, x.data, x.t),
    "loss with lazy noise": lambda w, x: fm.flow_matching_loss(w, x.lazy_noise, x.data, x.t),
    "loss with options": lambda w, x: fm.flow_matching_loss(
        w, x.noise, x.data, x.t, weight=x.weight, mask=x.mask, weighting="cosmap", reduction="sample"
    ),
    "regression_loss": lambda w, x: fm.regression_loss(w, x.data, delta=x.weight, penalty="huber"),
    "learned path": lambda w, x: fm.interpolate(x.noise, x.data, x.t, path=make_learned_path(w)),
    "learned curve": lambda w, x: sum(fm.sample_path(x.noise, x.data, x.t, path=make_learned_curve(w))),
    "geodesic loss": lambda w, x: fm.flow_matching_loss(
        w, x.noise, x.data, x.t, path=fm.GeodesicPath(SPHERE), mask=x.mask
    ),
    "geodesic": lambda w, x: fm.interpolate(x.noise, x.data, w[:, 0].sigmoid(), path=fm.GeodesicPath(SPHERE)),
    "manifold maps": lambda w, x: SPHERE.exp(x.data, SPHERE.project_tangent(x.data, w)),
    "convert": lambda w, x: fm.convert(w, x.data, x.t, source="velocity", to="data"),
    "euler_step": lambda w, x: fm.euler_step(x.data, w, x.t, uncond=x.noise, guidance=x.weight),
    "shift_time": lambda w, x: fm.shift_time(x.t, w[:, 0].exp(), fm.LinearPath().reversed()),
    "conditional_velocity": lambda w, x: fm.conditional_velocity(w, x.data, x.t),
    "marginal_velocity": lambda w, x: fm.marginal_velocity(w, x.data, x.t),
    "marginal_log_prob": lambda w, x: fm.marginal_log_prob(x.noise, x.data, x.t, path=make_learned_path(w)),
    "discrete loss": lambda w, x: fm.discrete.generalized_kl_loss(
        w, x.tokens, x.noisy_tokens, x.t, weight=x.weight, mask=x.mask
    ),
    "discrete loss with a head": lambda w, x: fm.discrete.masked_cross_entropy(
        x.data, x.tokens, x.noisy_tokens, x.t, mask_token=1, mask=x.mask, head=lambda hidden: hidden @ w.T
    ),
    "attention": compute_attention_tangent,
    "FlowMatching": lambda w, x: fm.FlowMatching().compute_loss(
        lambda x_t, t: w * x_t * t[:, None], x.data, noise=x.noise, t=x.t, mask=x.mask
    ),
    "MeanFlow": lambda w, x: fm.MeanFlow().compute_loss(
        lambda x_t, r, t: w[0] * x_t, x.data, mask=x.mask, weight=x.weight, generator=torch.Generator()
    ),
    "mean_flow_loss": lambda w, x: fm.mean_flow_loss(
        lambda x_t, r, t: w * x_t * t[:, None], x.noise, x.data, torch.ones(4), x.t
    ),
}


@pytest.mark.parametrize("route", ["kernel", "reference", "dispatcher"])
@pytest.mark.parametrize("name", CASES)
def test_gradient_equals_that_for_normal_tensors(name, route):
    w, normal = torch.randn(4, 3, requires_grad=True), make_inputs()
    with torch.inference_mode():
        inference = {key: tensor.clone() for key, tensor in normal.items()}
        inference["lazy_noise"] = fm.lazy_noise(w, seed=1)
    normal["lazy_noise"] = fm.lazy_noise(w, seed=1)
    gradients = []
    for inputs in (normal, inference):
        with (
            fm.use_backend("reference" if route == "reference" else None),
            FlopCounterMode(display=False) if route == "dispatcher" else contextlib.nullcontext(),
        ):
            result = CASES[name](w, SimpleNamespace(**inputs))
        with torch.inference_mode():
            inference["data"].mul_(1 if inputs is normal else torch.nan)  # The encoder reuses its buffer.
        gradients += torch.autograd.grad(3 * result.square().sum(), w)
    assert_close(*gradients, rtol=0, atol=0)
