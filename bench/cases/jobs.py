"""Whole training steps, from sampling the noise to the Adam update, against plain PyTorch."""

import copy
import functools

import torch
import torch.nn.functional as F

import fmkernels as fm
from bench.harness import OURS, Case, Target, Workload
from bench.networks import DiT, Policy
from fmkernels.cli.demo import toy

PLAIN, PLAIN_GRAPH = "plain PyTorch", "plain PyTorch, CUDA graph"


def compute_fused_loss(network, data, *conditions):
    noise, t = fm.lazy_noise(data), fm.sample_time(data.shape[0], device=data.device)
    return fm.flow_matching_loss(network(fm.interpolate(noise, data, t), t, *conditions), noise, data, t)


def compute_plain_loss(network, data, *conditions):
    noise, t = torch.randn_like(data), torch.rand(data.shape[0], device=data.device)
    x_t = torch.lerp(noise, data, t.view(-1, *[1] * (data.ndim - 1)))
    return F.mse_loss(network(x_t, t, *conditions), data - noise)


class TrainingStep:
    """A callable that trains its own copy of `network` for one step, and returns the loss."""

    def __init__(self, compute_loss, network, *batch, capturable=False):
        self.compute_loss, self.batch = compute_loss, batch
        self.network = copy.deepcopy(network).to(batch[0].device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), fused=True, capturable=capturable)

    def __call__(self):
        self.optimizer.zero_grad()
        loss = self.compute_loss(self.network, *self.batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class CapturedTrainingStep:
    """A TrainingStep that is replayed from a CUDA graph."""

    def __init__(self, compute_loss, network, *batch):
        # The graph holds raw addresses, so the network and the optimizer must live as long as it does.
        self.step = TrainingStep(compute_loss, network, *batch, capturable=True)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                self.step()
        torch.cuda.current_stream().wait_stream(stream)
        self.step.network.load_state_dict(network.state_dict())
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.loss = self.step()

    def __call__(self):
        self.graph.replay()
        return self.loss


def build_training_step(create_problem, mode, device):
    network, *batch = (part.to(device) for part in create_problem())
    ours, plain = compute_fused_loss, compute_plain_loss
    if mode == "compiled":
        ours, plain = (torch.compile(function, dynamic=False) for function in (ours, plain))
    step_type = CapturedTrainingStep if mode == "CUDA graph" else TrainingStep
    steps = {OURS: step_type(ours, network, *batch), PLAIN: TrainingStep(plain, network, *batch)}
    if mode == "CUDA graph":
        steps[PLAIN_GRAPH] = CapturedTrainingStep(plain, network, *batch)
    expected_loss = sum(compute_plain_loss(network, *batch).item() for _ in range(4)) / 4

    def check_result(_, first_loss):
        assert 0.8 < first_loss / expected_loss < 1.2

    return Workload(steps, check_result)


def create_digits_problem():
    from examples import digits

    return digits.Denoiser(), *(tensor[:256] for tensor in digits.load_images())


# Each function returns a network and a batch.
PROBLEMS = {
    ("2-D toy", "[256,2]"): lambda: (toy.Network(), toy.draw_data(256)),
    ("digits", "[256,8,8]"): create_digits_problem,
    ("robot policy", "[256,50,32]"): lambda: (Policy(50 * 32), torch.randn(256, 50, 32)),
    ("small DiT", "[32,3,32,32]"): lambda: (DiT(), torch.randn(32, 3, 32, 32)),
}
CASES, TARGETS = [], []
for (name, size), create_problem in PROBLEMS.items():
    for mode in ("eager", "compiled"):
        operation = name if mode == "eager" else f"{name}, {mode}"
        CASES.append(
            Case(operation, size, [PLAIN], functools.partial(build_training_step, create_problem, mode))
        )
        TARGETS += [Target(operation, [size], [PLAIN], 1, device_type) for device_type in ("cpu", "cuda")]
    if name in ("2-D toy", "small DiT"):
        build = functools.partial(build_training_step, create_problem, "CUDA graph")
        CASES.append(Case(f"{name}, CUDA graph", size, [PLAIN, PLAIN_GRAPH], build, device_types=["cuda"]))
        TARGETS.append(Target(f"{name}, CUDA graph", [size], [PLAIN_GRAPH], 1, "cuda"))
TARGETS.append(Target("2-D toy, CUDA graph", ["[256,2]"], [PLAIN], 11, "cuda"))
CASES.sort(key=lambda case: "compiled" in case.operation)  # A short GPU run reaches the captured steps.
