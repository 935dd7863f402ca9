"""Trains a small action-chunk policy by flow matching, and times it with and without a CUDA graph.

    python examples/action_policy.py

A point robot must reach a goal, and passes an obstacle on the left or on the right. The demonstrations are
bimodal, so a regression policy would average them and drive straight into the obstacle.
"""

import argparse

import torch
from torch import nn
from torch.utils.benchmark import Timer

import fmkernels as fm

HORIZON, DETOUR = 16, 0.5


class ActionPolicy(nn.Module):
    """A transformer decoder on an action chunk. It attends to [B, N, observation_size] observations."""

    def __init__(self, action_size=2, observation_size=2, horizon=HORIZON, width=64, depth=2, head_count=4):
        super().__init__()
        self.action_embedding, self.time_embedding = nn.Linear(action_size, width), nn.Linear(1, width)
        self.observation_embedding = nn.Linear(observation_size, width)
        self.position_embedding = nn.Parameter(0.5 * torch.randn(horizon, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerDecoderLayer(width, head_count, 4 * width, **options) for _ in range(depth)
        )
        self.output_layer = nn.Linear(width, action_size)

    def forward(self, x, t, observations):
        hidden = (
            self.action_embedding(x)
            + self.position_embedding
            + self.time_embedding(t[:, None, None].to(x.dtype))
        )
        memory = self.observation_embedding(observations)
        for block in self.blocks:
            hidden = block(hidden, memory)
        return self.output_layer(hidden)


def create_demonstrations(count, device):
    """Returns [count, 1, 2] goals on the unit circle, and [count, HORIZON, 2] waypoints from the origin."""
    angles = 2 * torch.pi * torch.rand(count, 1, device=device)
    goals, normals = (
        torch.stack([angles.cos(), angles.sin()], -1),
        torch.stack([-angles.sin(), angles.cos()], -1),
    )
    sides = 2 * torch.randint(2, (count, 1, 1), device=device) - 1
    progress = torch.linspace(0, 1, HORIZON, device=device)[:, None]
    return goals, progress * goals + sides * DETOUR * (torch.pi * progress).sin() * normals


def train_policy(policy, steps, device, batch_size=64):
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        goals, actions = create_demonstrations(batch_size, device)
        noise, t = fm.lazy_noise(actions), fm.sample_time(batch_size, device=device)
        loss = fm.flow_matching_loss(policy(fm.interpolate(noise, actions, t), t, goals), noise, actions, t)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    policy.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="training steps (default: %(default)s)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    policy = ActionPolicy().to(args.device)
    train_policy(policy, args.steps, args.device)
    sampler = fm.GraphSampler(policy, steps=10)

    goals, actions = create_demonstrations(256, args.device)
    noise = torch.randn_like(actions)
    waypoints = sampler(noise, model_kwargs={"observations": goals})
    goal_distance = (waypoints[:, -1] - goals[:, 0]).norm(dim=-1)
    clearance = (waypoints - goals / 2).norm(dim=-1).amin(1)  # The obstacle is halfway to the goal.
    is_success = (goal_distance < 0.15) & (clearance > DETOUR / 2)
    print(f"{is_success.float().mean():.0%} of the chunks reach the goal and avoid the obstacle")

    x, model_kwargs = noise[:1], {"observations": goals[:1]}
    sampler.check(x, model_kwargs=model_kwargs)  # This raises on any device if a capture would fail.
    solvers = {
        "without a graph": lambda: fm.sample(policy, x, steps=10, model_kwargs=model_kwargs),
        "with GraphSampler": lambda: sampler(x, model_kwargs=model_kwargs),
    }
    for name, solve in solvers.items():
        timer = Timer("solve().cpu()", globals={"solve": solve}, num_threads=torch.get_num_threads())
        print(f"latency at batch size 1, {name}: {timer.timeit(20).mean * 1e3:.2f} ms")
    if args.device.type != "cuda":
        print("CUDA graphs require a GPU: on this device, GraphSampler runs fm.sample")


if __name__ == "__main__":
    main()
