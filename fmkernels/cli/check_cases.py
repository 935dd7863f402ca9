"""The cases of `python -m fmkernels check`. Each takes a device, and returns its error over its tolerance."""

import functools
import itertools
import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import fmkernels as fm
from fmkernels.cli.check_errors import compare_with_reference, compute_error, get_largest_error

SHAPES = [(257, 2), (4, 3, 16, 16), (3, 5, 701)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Each takes `fm` or `fm.reference`, three tensors of one shape, and [B] times.
ELEMENTWISE_OPS: dict[str, Callable[[ModuleType, Tensor, Tensor, Tensor, Tensor], object]] = {
    "interpolate": lambda ops, a, b, c, t: ops.interpolate(a, b, t),
    "target_velocity": lambda ops, a, b, c, t: ops.target_velocity(
        a, b, t, path=fm.LinearPath(0.1).reversed()
    ),
    "sample_path": lambda ops, a, b, c, t: ops.sample_path(fm.lazy_noise(a, seed=1), a, t),
    "flow_matching_loss": lambda ops, a, b, c, t: ops.flow_matching_loss(
        a, b, c, t, weight=t, reduction="sum"
    ),
    "fused_flow_matching": lambda ops, a, b, c, t: ops.fused_flow_matching(a, fm.lazy_noise(a, seed=2), b, t),
    "regression_loss": lambda ops, a, b, c, t: ops.regression_loss(a, b, mask=c > 0, reduction="sample"),
    "paths and penalties": lambda ops, a, b, c, t: ops.flow_matching_loss(
        a, b, c, t, path=fm.CosinePath().blurred(0.1), z=b, penalty="huber", weighting="cosmap"
    ),
    "convert": lambda ops, a, b, c, t: ops.convert(
        a, b, t, source="velocity", to="data", path=fm.CosinePath()
    ),
    "conditional_velocity": lambda ops, a, b, c, t: ops.conditional_velocity(a, b, t),
    "marginal_velocity": lambda ops, a, b, c, t: ops.marginal_velocity(a, b, t / 2, data_std=0.5),
    "marginal_log_prob": lambda ops, a, b, c, t: ops.marginal_log_prob(a, b, t / 2, data_std=0.5),
    "euler_step": lambda ops, a, b, c, t: ops.euler_step(a, b, t, uncond=c, guidance=3.0),
    "sde_step": lambda ops, a, b, c, t: ops.sde_step(a, b, t / 2 + 0.2, 0.9, eta=0.7, noise=c)[0],
    "sde_step, scoring": lambda ops, a, b, c, t: ops.sde_step(a, b, t / 2 + 0.2, 0.9, eta=0.7, x_next=c)[1],
    "guided UniPC": lambda ops, a, b, c, t: ops.sample(
        lambda x, t: b,
        a.detach(),
        steps=3,
        method="unipc",
        guidance=fm.Guidance(t, zero_star=True),
        uncond=lambda x, t: c,
    ),
    "inpainting": lambda ops, a, b, c, t: ops.sample(
        lambda x, t: b, a.detach(), times=[0, 0.3, 0.7], inpaint=fm.Inpaint(c, c > 0)
    ),
}


def _check_elementwise_op(op: Callable, device: torch.device) -> float:
    errors = []
    for shape, dtype in itertools.product(SHAPES, DTYPES):
        tensors = [*(torch.randn(shape).to(dtype) for _ in range(3)), fm.sample_time(shape[0])]
        errors.append(compare_with_reference(op, tensors, device))
    return get_largest_error(errors)


def _check_lazy_noise(device: torch.device) -> float:
    """Backends may differ by 1e-3, because a GPU uses a fast logarithm."""
    noise = fm.lazy_noise(torch.empty(20_001, device=device))
    actual = noise.tensor()
    with fm.use_backend("reference"):
        return compute_error(actual, noise.tensor(), 1e-3)


def _check_sample(device: torch.device) -> float:
    """Ten Euler steps of dx/dt = x multiply x by 1.1^10."""
    return compute_error(fm.sample(lambda x, t: x, torch.ones(3, 2, device=device), steps=10), 1.1**10, 1e-5)


def _check_assign(device: torch.device) -> float:
    """The optimum for random costs is unique, so the permutations must be equal."""
    cost = torch.rand(3, 67, 67)
    return compute_error(fm.assign(cost.to(device)), fm.reference.assign(cost), 0.5)


def _check_ot_permutation(device: torch.device) -> float:
    errors = []
    for shape in [(129, 2), (33, 3, 8, 8)]:
        noise, data = torch.randn(2, *shape)
        actual = fm.ot_permutation(noise.to(device), data.to(device))
        errors.append(compute_error(actual, fm.reference.ot_permutation(noise.double(), data.double()), 0.5))
    rotations, conditions = fm.manifolds.SO3().sample_uniform((2, 65, 5, 4)), torch.randn(65, 2)
    for manifold in (None, fm.manifolds.SO3()):
        actual = fm.ot_permutation(*rotations.to(device), conditions=conditions, manifold=manifold)
        expected = fm.reference.ot_permutation(*rotations, conditions=conditions, manifold=manifold)
        errors.append(compute_error(actual, expected, 0.5))
    return get_largest_error(errors)


def _check_sinkhorn_plan(device: torch.device) -> float:
    """Compares with 200 iterations of Sinkhorn's algorithm in float64."""
    noise, data = torch.randn(2, 65, 3)
    expected = (-torch.cdist(noise.double(), data.double()).square() / 2).exp()
    for dim in [0, 1] * 200:
        expected = expected / (len(data) * expected.sum(dim, keepdim=True))
    actual = fm.sinkhorn_plan(noise.to(device), data.to(device), reg=2.0, tolerance=1e-5)
    return compute_error(actual, expected, 1e-4 * expected.max())


def _check_sample_pairs(device: torch.device) -> float:
    """The frequency of each row must be within five standard errors of its probability."""
    probabilities, draw_count = torch.tensor([0.1, 0.0, 0.6, 0.3]), 10_000
    index = fm.sample_pairs(probabilities[:, None].repeat(1, draw_count).to(device))
    frequencies = index.cpu().bincount(minlength=4) / draw_count
    return compute_error(frequencies, probabilities, 5 * (probabilities / draw_count).sqrt() + 1e-9)


def _check_sinkhorn_pairs(device: torch.device) -> float:
    """For well-separated points and a small `reg`, every draw is the exact pairing."""
    data, order = 3 * torch.randn(65, 24), torch.randperm(65)
    noise = data + 0.1 * torch.randn_like(data)
    return compute_error(
        fm.sinkhorn_pairs(noise.to(device), data[order].to(device), reg=1.0, iterations=4), order, 0.5
    )


def _check_semi_discrete_coupling(device: torch.device) -> float:
    """Each noise must get the data point with the best score, and the points must be used about equally."""
    data, noise = torch.randn(65, 24), torch.randn(20_000, 24)
    coupling = fm.SemiDiscreteCoupling(data.to(device)).fit(progress=False)
    index = coupling.pair(noise.to(device)).cpu()
    scores = noise.double() @ data.double().T + coupling.potentials.cpu()
    chi_squared = len(data) * (index.bincount() / len(noise)).square().sum().item() - 1
    score_error = compute_error(scores.gather(1, index[:, None])[:, 0], scores.amax(1), 1e-4)
    return get_largest_error([score_error, chi_squared / 0.07])


def _check_geodesic_path(device: torch.device) -> float:
    """The points are in the positive orthant, away from antipodes, where the geodesic is ill-conditioned."""
    errors = []
    for manifold, size in [
        (fm.manifolds.Sphere(), 9),
        (fm.manifolds.FlatTorus(), 3),
        (fm.manifolds.SO3(), 4),
        (fm.manifolds.PoincareBall(0.1), 3),
    ]:
        noise, data = torch.nn.functional.normalize(torch.rand(2, 33, 5, size), dim=-1)
        t, path = fm.sample_time(33), fm.GeodesicPath(manifold)
        actual = fm.sample_path(noise.to(device), data.to(device), t.to(device), path=path)
        expected = fm.reference.sample_path(noise.double(), data.double(), t.double(), path=path)
        errors += [compute_error(*pair, 1e-5) for pair in zip(actual, expected)]
        distances = fm.reference.geodesics.compute_distance(manifold, noise.double(), data.double())
        errors.append(compute_error(manifold.distance(noise.to(device), data.to(device)), distances, 1e-5))
    return get_largest_error(errors)


def _check_divergence(device: torch.device) -> float:
    """The Jacobian of an elementwise model is diagonal, so Hutchinson's estimator is exact too."""
    x = torch.randn(33, 2, 5)
    actual = [fm.divergence(lambda x, t: x.sin(), x.to(device), 0.5, exact=exact) for exact in (True, False)]
    return compute_error(torch.stack(actual), x.double().cos().sum((1, 2)), 1e-5)


def _check_log_likelihood(device: torch.device) -> float:
    """The flow dx/dt = x maps N(0, 1) to N(0, e^2)."""
    x = torch.randn(33, 3)
    expected = torch.distributions.Normal(0.0, math.e).log_prob(x.double()).sum(1)
    actual = [fm.log_likelihood(lambda x, t: x, x.to(device), steps=steps) for steps in (16, None)]
    return compute_error(torch.stack(actual), expected, 1e-4)


def _check_generalized_kl_loss(device: torch.device) -> float:
    def compute_loss(ops: ModuleType, logits: Tensor, data: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return ops.discrete.generalized_kl_loss(logits[:, 1:], data, x_t, t, mask=data > 0, reduction="none")

    errors = []
    for vocabulary_size, dtype in [(18, torch.float32), (9001, torch.bfloat16)]:
        noise, data = torch.randint(vocabulary_size, (2, 3, 7))
        logits, t = (3 * torch.randn(3, 8, vocabulary_size)).to(dtype), 0.9 * torch.rand(3)
        x_t = fm.discrete.interpolate(noise, data, t)
        errors.append(compare_with_reference(compute_loss, [logits, data, x_t, t], device))
    return get_largest_error(errors)


def _check_masked_cross_entropy(device: torch.device) -> float:
    def compute_loss(ops: ModuleType, hidden: Tensor, weight: Tensor, data: Tensor, x_t: Tensor) -> Tensor:
        head = torch.nn.Linear(16, 5001, bias=False, device="meta")
        del head.weight
        head.weight = weight
        options = {"mask_token": 7, "exclude_mask_token": True, "reduction": "sum"}
        return ops.discrete.masked_cross_entropy(hidden, data, x_t, 0.5, head=head, **options)

    data = torch.randint(8, 5001, (3, 7))
    inputs = [torch.randn(3, 7, 16), torch.randn(5001, 16) / 4, data, fm.discrete.interpolate(7, data, 0.5)]
    return compare_with_reference(compute_loss, inputs, device)


def _check_discrete_sample(device: torch.device) -> float:
    """With one seed, the tokens must be equal, except for a rare draw at a rounded boundary of the CDF."""
    logits, results = 3 * torch.randn(4, 64, 300, device=device), []
    if device.type == "mps":  # The reference needs float64.
        tokens = fm.discrete.sample(lambda x, t: logits, logits.argmin(-1), steps=4, temperature=0)
        return compute_error(tokens, logits.argmax(-1), 0.5)
    for ops in (fm.discrete, fm.reference.discrete):
        torch.manual_seed(0)
        x = ops.interpolate(0, logits.argmax(-1), 0.25)
        chain = ops.sample(lambda x, t: logits, x, times=[0.25, 0.5, 0.75], corrector=0.5, source=0)
        options = {"mask_token": 0, "order": "confidence", "block_size": 32, "top_k": 50, "top_p": 0.9}
        results.append(torch.stack([chain, ops.sample(lambda x, t: logits, x, steps=4, **options)]))
    return (results[0] != results[1]).sum().item() / 1.5


def _check_graph_sampler(device: torch.device) -> float:
    """On a GPU the second and third calls are replays, with new inputs and new noise."""
    layer, errors = torch.nn.Linear(8, 8, device=device), []

    def model(x: Tensor, t: Tensor) -> Tensor:
        return layer(x) * t[:, None]

    sampler = fm.GraphSampler(model, dependencies=[layer], steps=4, eta=0.5)
    for seed in range(3):
        x, results = torch.randn(4, 8, device=device), []
        for solve in (sampler, functools.partial(fm.sample, model, steps=4, eta=0.5)):
            torch.manual_seed(seed)
            results.append(solve(x))
        errors.append(compute_error(results[0], results[1], 1e-5))
    return get_largest_error(errors)


def _check_attention_jvp(device: torch.device) -> float:
    """The tolerance, relative to the largest value, allows for bf16 probabilities and for TF32 products."""
    errors = []
    for dtype, is_causal, tolerance in [(torch.bfloat16, False, 2e-2), (torch.float32, True, 3e-3)]:
        inputs, results = torch.randn(6, 2, 3, 131, 64).to(dtype), []
        for ops, tensors in [(fm, inputs.to(device)), (fm.reference, inputs.double())]:
            attend = functools.partial(ops.scaled_dot_product_attention, is_causal=is_causal)
            results.append(torch.func.jvp(attend, tensors[:3].unbind(), tensors[3:].unbind()))
        errors += [compute_error(a, b, tolerance * b.abs().max()) for a, b in zip(*results)]
    return get_largest_error(errors)


def _check_mean_flow(device: torch.device) -> float:
    def compute_loss_and_sample(
        ops: ModuleType, scale: Tensor, noise: Tensor, data: Tensor, t: Tensor
    ) -> tuple:
        def model(x: Tensor, r: Tensor, t: Tensor) -> Tensor:
            return (scale * x + (t - r)[:, None]).sin()

        loss = ops.mean_flow_loss(model, noise, data, (1 + t) / 2, t, reduction="sample")
        return loss, ops.mean_flow_sample(model, noise, steps=2)

    tensors = [torch.rand(7), *torch.randn(2, 33, 7), fm.sample_time(33)]
    return compare_with_reference(compute_loss_and_sample, tensors, device)


CHECKS: dict[str, Callable[[torch.device], float]] = {
    **{name: functools.partial(_check_elementwise_op, op) for name, op in ELEMENTWISE_OPS.items()},
    "lazy_noise": _check_lazy_noise,
    "sample": _check_sample,
    "assign": _check_assign,
    "ot_permutation": _check_ot_permutation,
    "sinkhorn_plan": _check_sinkhorn_plan,
    "sample_pairs": _check_sample_pairs,
    "sinkhorn_pairs": _check_sinkhorn_pairs,
    "SemiDiscreteCoupling": _check_semi_discrete_coupling,
    "GeodesicPath": _check_geodesic_path,
    "divergence": _check_divergence,
    "log_likelihood": _check_log_likelihood,
    "attention JVP": _check_attention_jvp,
    "MeanFlow": _check_mean_flow,
    "GraphSampler": _check_graph_sampler,
    "discrete.generalized_kl_loss": _check_generalized_kl_loss,
    "discrete.masked_cross_entropy": _check_masked_cross_entropy,
    "discrete.sample": _check_discrete_sample,
}
