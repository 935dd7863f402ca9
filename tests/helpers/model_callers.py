"""Every public function that calls a user's model, and one network that all of them can call."""

import functools
from types import SimpleNamespace

import torch
from torch import nn

import fmkernels as fm
from fmkernels.dropin.flow_matching import path as dropin_path
from fmkernels.dropin.flow_matching import solver as dropin_solver
from fmkernels.dropin.flow_matching.utils.manifolds import Sphere

WIDTH, HIDDEN_WIDTH = 4, 8  # WIDTH is also the vocabulary size.


class Network(nn.Module):
    """Maps [B, L, WIDTH] points or [B, L] tokens, and any number of times, to [B, L, WIDTH].

    `run_block(block, hidden)` calls the middle layers, so that a set-up can checkpoint them or add dropout.
    """

    def __init__(self, run_block=nn.Module.__call__):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.embed, self.project = nn.Linear(WIDTH, HIDDEN_WIDTH), nn.Linear(HIDDEN_WIDTH, WIDTH)
            self.block = nn.Sequential(
                nn.LayerNorm(HIDDEN_WIDTH), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.Tanh()
            )
        self.run_block = run_block

    def forward(self, x, *times, condition=1.0):
        hidden = self.embed(x if x.is_floating_point() else torch.eye(WIDTH)[x])
        for frequency, t in enumerate(times, 1):
            hidden = hidden + (frequency * t).sin().reshape(-1, 1, 1)
        return condition * self.project(self.run_block(self.block, hidden))


def make_inputs(seed=0):
    """Returns the arguments of the functions. A test checks that none of the tensors is modified."""
    generator = torch.Generator().manual_seed(seed)
    noise, data = torch.randn(2, 4, 3, WIDTH, generator=generator)
    t = 0.1 + 0.4 * torch.rand(4, generator=generator)
    tokens = torch.randint(WIDTH, (4, 3), generator=generator)
    return SimpleNamespace(noise=noise, data=data, t=t, r=t + 0.3, tokens=tokens, generator=generator)


def sample_with_discrete_dropin(model, x):
    path = dropin_path.MixtureDiscreteProbPath(dropin_path.scheduler.PolynomialConvexScheduler(1.0))

    def compute_probabilities(x, t):
        return model(x, t).float().softmax(-1)

    with torch.random.fork_rng([]):  # The drop-in takes no generator.
        torch.manual_seed(0)
        return dropin_solver.MixtureDiscreteEulerSolver(compute_probabilities, path, WIDTH).sample(
            x.tokens, 0.5
        )


def pass_positionally(model):
    """The drop-ins pass x and t by keyword."""
    return lambda x, t: model(x, t)


GUIDED = {"guidance": 3.0, "model_kwargs": {"condition": 2.0}, "uncond_kwargs": {"condition": 0.5}}
sample = functools.partial(fm.sample, steps=3)

# Each is a function of the model and of `make_inputs()`. A loss is differentiated, and all of its model calls
# must see the same random numbers. A new public function needs one line here.
LOSSES = {
    "FlowMatching.compute_loss": lambda m, x: fm.FlowMatching().compute_loss(m, x.data, noise=x.noise, t=x.t),
    "mean_flow_loss": lambda m, x: fm.mean_flow_loss(m, x.noise, x.data, x.r, x.t),
    "MeanFlow.compute_loss": lambda m, x: fm.MeanFlow().compute_loss(m, x.data, generator=x.generator),
    "MeanFlow.compute_loss, guided": lambda m, x: fm.MeanFlow(
        equal_probability=0.6, guidance=1.0, mixing=0.5, improved=True
    ).compute_loss(
        m,
        x.data,
        model_kwargs={"condition": x.r[:, None, None]},
        uncond_kwargs={"condition": 1.0},
        generator=x.generator,
    ),
    "discrete.generalized_kl_loss": lambda m, x: fm.discrete.generalized_kl_loss(
        x.data, x.tokens, x.tokens.flip(0), x.t, head=m
    ),
    "discrete.masked_cross_entropy": lambda m, x: fm.discrete.masked_cross_entropy(
        x.data, x.tokens.flip(0), x.tokens, x.t, mask_token=0, head=m
    ),
}
SOLVERS = {
    "sample": lambda m, x: sample(m, x.noise),
    "sample, guided": lambda m, x: sample(m, x.noise, method="heun", **GUIDED),
    "sample, multistep": lambda m, x: sample(m, x.noise, method="dpmpp_2m", prediction="data"),
    "sample, stochastic": lambda m, x: sample(m, x.noise, eta=1.0, generator=x.generator),
    "FlowMatching.sample": lambda m, x: fm.FlowMatching().sample(m, x.noise, steps=2, method="rk4"),
    "GraphSampler": lambda m, x: fm.GraphSampler(m, dependencies=(), steps=2)(x.noise),
    "log_likelihood": lambda m, x: fm.log_likelihood(m, x.data, steps=2, probes=2, generator=x.generator),
    "divergence": lambda m, x: fm.divergence(m, x.data, x.t, exact=True),
    "mean_flow_sample": lambda m, x: fm.mean_flow_sample(m, x.noise, steps=2),
    "MeanFlow.sample": lambda m, x: fm.MeanFlow().sample(m, x.noise, 2, **GUIDED),
    "discrete.sample": lambda m, x: fm.discrete.sample(m, x.tokens, steps=3, generator=x.generator, **GUIDED),
    "discrete.sample, ordered": lambda m, x: fm.discrete.sample(
        m, x.tokens, steps=2, mask_token=0, order="margin", block_size=2, generator=x.generator, **GUIDED
    ),
    "discrete.sample, head": lambda m, x: fm.discrete.sample(
        lambda tokens, t: x.data, x.tokens, steps=3, mask_token=0, head=m, generator=x.generator
    ),
    "ODESolver.sample": lambda m, x: dropin_solver.ODESolver(pass_positionally(m)).sample(
        x.noise, 0.5, "midpoint"
    ),
    "ODESolver.compute_likelihood": lambda m, x: dropin_solver.ODESolver(
        pass_positionally(m)
    ).compute_likelihood(x.data, lambda x: -x.square().sum((1, 2)), 0.5, exact_divergence=True),
    "RiemannianODESolver.sample": lambda m, x: dropin_solver.RiemannianODESolver(
        Sphere(), pass_positionally(m)
    ).sample(x.noise, 0.5, method="midpoint"),
    "MixtureDiscreteEulerSolver.sample": sample_with_discrete_dropin,
}
FUNCTIONS = LOSSES | SOLVERS


def evaluate_function(name, model, network, inputs):
    """Returns the function's result and, for a loss, the gradient of each of `network`'s parameters."""
    network.zero_grad()
    result = FUNCTIONS[name](model, inputs)
    if name not in LOSSES or not torch.is_grad_enabled():
        return result, []
    result.backward()
    return result.detach(), [parameter.grad for parameter in network.parameters()]
