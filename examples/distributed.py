"""Trains on several processes with DDP, on optimal pairs of the global batch, and resumes from checkpoints.

    torchrun --nproc-per-node 2 examples/distributed.py --checkpoint toy.pt

Run it again with more --steps to resume from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

# Imported after init_process_group, as DDP would, this keeps the group's threads alive, and they can
# abort the process as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

import fmkernels as fm
from fmkernels.cli.demo.toy import Network, draw_data

BATCH_SIZE = 128


def compute_loss(step, model, device):
    # A seed for each step and rank: ranks draw different noise, and a checkpoint needs no generator state.
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    data = draw_data(BATCH_SIZE, device)
    noise, t = torch.randn_like(data), fm.sample_time(BATCH_SIZE, device=device)
    noise = fm.gather_batch(noise)[fm.ot_permutation(noise, data, process_group=dist.group.WORLD)]
    return fm.flow_matching_loss(model(fm.interpolate(noise, data, t), t), noise, data, t)


def save_checkpoint(state, checkpoint):
    """Writes atomically, so that a crash leaves the previous checkpoint intact."""
    temporary_path = checkpoint.with_name(checkpoint.name + ".partial")
    torch.save(state, temporary_path)
    temporary_path.replace(checkpoint)


def train_network(steps, checkpoint, every, device):
    torch.manual_seed(0)
    network = Network().to(device)
    model = DistributedDataParallel(network)
    optimizer, completed_steps = torch.optim.Adam(model.parameters(), lr=3e-3), 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimiser"])
        completed_steps = state["step"]
    for step in range(completed_steps + 1, steps + 1):
        loss = compute_loss(step, model, device)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % every == 0 or step == steps:
            mean_loss = fm.gather_batch(loss[None]).mean()
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean_loss:.6f}")
                save_checkpoint(
                    {"network": network.state_dict(), "optimiser": optimizer.state_dict(), "step": step},
                    checkpoint,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, default="toy.pt")
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 2 examples/distributed.py")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    train_network(**vars(args))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
