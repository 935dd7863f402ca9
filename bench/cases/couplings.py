"""Exact pairing against torchcfm, SciPy and lap, and a whole training step with it."""

import functools

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import fmkernels as fm
from bench.cases.jobs import TrainingStep
from bench.harness import OURS, Case, Target, Workload
from bench.point_clouds import make_difficult_point_clouds
from fmkernels.cli.demo.toy import Network, draw_data

PAIRING, DIFFICULT, STEP = "pairing", "pairing difficult point clouds", "OT training step"
BASELINES = ["torchcfm", "scipy", "lap"]
SPEEDUPS = {(256, 2): 8, (256, 64): 8, (1024, 2): 15, (1024, 64): 15, (4096, 2): 10, (4096, 64): 10}
SPEEDUPS |= {(256, 3072): 2, (1024, 3072): 2}
# At 4096 points each baseline takes seconds a call, so only the fastest one runs.
FASTEST_BASELINES = {(4096, 2): ["torchcfm"], (4096, 64): ["lap"]}


def compute_host_costs(noise, data, dtype):
    """Squared distances by one matrix product: NumPy's on the CPU, where it is faster than torch's."""
    if not data.is_cpu:
        return torch.cdist(data.to(dtype), noise.to(dtype)).square_().cpu().numpy()
    noise, data = noise.to(dtype).numpy(), data.to(dtype).numpy()
    cost = data @ noise.T
    cost *= -2
    cost += np.einsum("ij,ij->i", data, data)[:, None]
    cost += np.einsum("ij,ij->i", noise, noise)
    return cost


def build_pairing(noise, data, dtype):
    """`dtype` is that of the baselines' costs. Each implementation returns noise and data indices."""
    import lap
    from torchcfm import OTPlanSampler

    sampler = OTPlanSampler("exact")

    mode = "use_mm_for_euclid_dist" if data.shape[1] > 64 else "donot_use_mm_for_euclid_dist"
    exact_cost = torch.cdist(data.double(), noise.double(), compute_mode=mode).square_().cpu()
    optimum = exact_cost[linear_sum_assignment(exact_cost)].sum().item()

    def check_result(name, pairs):
        # torchcfm draws pairs with replacement, and the others' costs are rounded.
        tolerance = {OURS: 1e-6, "torchcfm": 1.0}.get(name, 1e-3)
        total = (noise[pairs[0]].double() - data[pairs[1]].double()).square().sum()
        assert abs(total - optimum) <= tolerance * optimum

    # The gathers are left out: torch's threads and NumPy's would contend, and slow the baselines.
    implementations = {
        OURS: lambda: (fm.ot_permutation(noise, data), ...),
        "torchcfm": lambda: sampler.sample_map(sampler.get_map(noise, data), len(data)),
        "scipy": lambda: (linear_sum_assignment(compute_host_costs(noise, data, dtype))[1], ...),
        "lap": lambda: (lap.lapjv(compute_host_costs(noise, data, dtype), return_cost=False)[0], ...),
    }
    return Workload(implementations, check_result)


def build_gaussians(size, dimension, device):
    return build_pairing(*torch.randn(2, size, dimension, device=device), torch.float32)


def build_digits(size, device):
    from examples.digits import load_images

    data = load_images(device)[0][:size].flatten(1)
    return build_pairing(torch.randn_like(data), data, torch.float32)


def build_difficult(name, size, dimension, device):
    """SciPy gets float64 costs here, as it misses the optimum by far without them."""
    noise, data = make_difficult_point_clouds(size, dimension)[name]
    return build_pairing(noise.to(device), data.to(device), torch.float64)


def build_training_step(device):
    """Draws noise, pairs it, and takes one Adam step on a network with three hidden layers of 64."""
    from torchcfm import ExactOptimalTransportConditionalFlowMatcher

    data = draw_data(256, device)
    matcher = ExactOptimalTransportConditionalFlowMatcher()

    def compute_torchcfm_loss(network, data):
        t, x_t, target = matcher.sample_location_and_conditional_flow(torch.randn_like(data), data)
        return torch.nn.functional.mse_loss(network(x_t, t), target)

    def check_result(_, loss):
        assert 0.6 < loss < 1.5  # An untrained network's loss is about 3.2 without the pairing.

    network = Network()
    losses = {OURS: fm.FlowMatching(coupling="ot").compute_loss, "torchcfm": compute_torchcfm_loss}
    return Workload({name: TrainingStep(loss, network, data) for name, loss in losses.items()}, check_result)


CASES = [
    Case(
        PAIRING,
        f"{size} x {dimension}",
        FASTEST_BASELINES.get((size, dimension), BASELINES),
        functools.partial(build_gaussians, size, dimension),
    )
    for size, dimension in SPEEDUPS
]
TARGETS = [
    Target(case.operation, [case.size], case.baselines, speedup)
    for case, speedup in zip(CASES, SPEEDUPS.values())
]

PARITY_CASES = [
    Case(PAIRING, f"digits, {size} x 64", ["scipy"], functools.partial(build_digits, size))
    for size in (256, 1024)
]
PARITY_CASES += [
    Case(
        DIFFICULT,
        f"{name}, 512 x {dimension}",
        ["scipy"],
        functools.partial(build_difficult, name, 512, dimension),
    )
    for name, dimension in [
        ("translated", 2),
        ("scaled", 64),
        ("clustered", 2),
        ("shared clusters", 2),
        ("heavy-tailed", 2),
        ("outliers", 64),
        ("duplicates", 64),
        ("lattice", 3),
        ("half zeros", 2),
    ]
]
CASES += [*PARITY_CASES, Case(STEP, "256 x 2", ["torchcfm"], build_training_step)]
TARGETS += [Target(case.operation, [case.size], case.baselines, 1) for case in PARITY_CASES]
TARGETS += [Target(STEP, ["256 x 2"], ["torchcfm"], 5)]
TARGETS += [Target(PAIRING, ["256 x 64", "256 x 3072", "1024 x 64"], ["torchcfm"], 10, "cuda")]
