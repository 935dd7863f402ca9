"""GraphSampler against sampling loops over the eager model and over its "reduce-overhead" compilation."""

import functools
import sys
import time

import torch

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from bench.networks import DiT
from examples.action_policy import ActionPolicy

EAGER, REDUCE_OVERHEAD, HAND_CAPTURE = "eager loop", "compiled reduce-overhead loop", "loop captured by hand"
POLICY, COMPILED_POLICY = "10 steps, policy", "10 steps, torch.compile policy"
POLICY_SIZE = "12 layers, bf16 [1,50,32]"


def run_loop(model, x, steps, model_kwargs):
    for index in range(steps):
        t = torch.full((len(x),), index / steps, device=x.device)
        x = torch.add(x, model(x, t, **model_kwargs), alpha=1 / steps)
    return x


def capture_loop(model, x, steps, model_kwargs):
    """Returns a replay of `run_loop` that copies no input and checks nothing, which is the lower bound."""
    graph = torch.cuda.CUDAGraph()
    run_loop(model, x, steps, model_kwargs)
    with torch.cuda.graph(graph):
        result = run_loop(model, x, steps, model_kwargs)

    def replay():
        graph.replay()
        return result

    return replay


def create_policy_problem(device):
    with device:
        model = ActionPolicy(
            action_size=32, observation_size=512, horizon=50, width=512, depth=12, head_count=8
        )
        x, observations = torch.randn(1, 50, 32), torch.randn(1, 256, 512)
    return model.bfloat16(), x.bfloat16(), {"observations": observations.bfloat16()}


def create_dit_problem(device):
    with device:
        return DiT(width=384, depth=12), torch.randn(8, 3, 32, 32), {}


def build_solve(create_problem, steps, is_compiled, device):
    """Every call ends with a synchronization, so the time is a request's latency, not its throughput."""
    model, x, model_kwargs = create_problem(device)
    model.eval().requires_grad_(False)
    sampler = fm.GraphSampler(torch.compile(model) if is_compiled else model, steps=steps)
    compile_with_graphs = functools.cache(lambda: torch.compile(model, mode="reduce-overhead"))
    get_replay = functools.cache(lambda: capture_loop(model, x, steps, model_kwargs))
    solvers = {
        OURS: lambda: sampler(x, model_kwargs=model_kwargs),
        EAGER: lambda: run_loop(model, x, steps, model_kwargs),
        REDUCE_OVERHEAD: lambda: run_loop(compile_with_graphs(), x, steps, model_kwargs),
        HAND_CAPTURE: lambda: get_replay()(),
    }
    durations = {}

    @torch.no_grad()
    def solve(name):
        start = time.perf_counter()
        result = solvers[name]()
        torch.cuda.synchronize(device)
        durations.setdefault(name, time.perf_counter() - start)
        return result

    with torch.no_grad():
        expected = solvers[EAGER]().float()

    def check_result(name, first_result):
        print(f"first call, {name}: {durations[name]:.2f} s", file=sys.stderr)
        for result in (first_result, solve(name)):
            assert (result - expected).norm() < 0.03 * expected.norm()

    return Workload({name: functools.partial(solve, name) for name in solvers}, check_result)


CASES = [
    Case(operation, size, baselines, functools.partial(build_solve, *arguments), ["cuda"])
    for operation, size, baselines, arguments in [
        (POLICY, POLICY_SIZE, [EAGER, HAND_CAPTURE, REDUCE_OVERHEAD], (create_policy_problem, 10, False)),
        (COMPILED_POLICY, POLICY_SIZE, [EAGER, REDUCE_OVERHEAD], (create_policy_problem, 10, True)),
        ("20 steps, DiT", "12 layers, fp32 [8,3,32,32]", [EAGER], (create_dit_problem, 20, False)),
    ]
]
TARGETS = [
    Target(POLICY, [POLICY_SIZE], [EAGER], 8, "cuda"),
    Target(POLICY, [POLICY_SIZE], [REDUCE_OVERHEAD], 1, "cuda"),
    Target(COMPILED_POLICY, [POLICY_SIZE], [REDUCE_OVERHEAD], 1, "cuda"),
]
