"""Two gloo processes on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fmkernels as fm
from tests.helpers.distributed_checks import CHECKS

ROOT = Path(__file__).parents[2]


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    process = subprocess.run(
        [*command, f"--master-port={port}", *map(str, arguments)],
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=240,
        cwd=ROOT,
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def checks_process():
    return run_torchrun("-m", "tests.helpers.distributed_checks")


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_processes(checks_process, name):
    assert len(re.findall(f"^{re.escape(name)} passed", checks_process.stdout, re.M)) == 2, (
        checks_process.stderr
    )


def test_the_example_resumes_to_the_same_loss(tmp_path):
    def run_example(checkpoint, steps):
        options = ["--checkpoint", tmp_path / checkpoint, "--steps", steps, "--every", 20]
        return run_torchrun("examples/distributed.py", *options).stdout.splitlines()

    uninterrupted = run_example("uninterrupted.pt", 60)
    assert run_example("resumed.pt", 20) + run_example("resumed.pt", 60) == uninterrupted
    first_loss, _, last_loss = (float(line.split()[-1]) for line in uninterrupted)
    assert last_loss < 0.8 * first_loss


def test_a_process_group_needs_torch_distributed():
    with pytest.raises(ValueError, match="init_process_group"):
        fm.gather_batch(torch.ones(2))
