"""The launches, torch ops and allocations of a repeated call, counted on a mock driver."""

import json

import pytest

from tests.helpers.subprocesses import run_python

FORWARD, BACKWARD = "flow_matching_loss_forward_kernel", "flow_matching_loss_backward_kernel"
REDUCE = "reduce_partials_kernel"


@pytest.fixture(scope="module")
def counts():
    return json.loads(run_python("-m", "bench.host_time", "--counts").stdout)


# "ones_like" creates autograd's initial gradient.
@pytest.mark.parametrize(
    ("size", "operation", "kernels", "torch_ops", "allocations"),
    [
        ("one block", "sample_time", [], ["empty", "uniform_"], 1),
        ("many blocks", "interpolate", ["interpolate_kernel"], [], 1),
        ("one block", "loss", [FORWARD], [], 2),
        ("many blocks", "loss", [FORWARD, REDUCE], [], 3),
        ("many blocks", "loss and gradient", [FORWARD, REDUCE, BACKWARD], ["ones_like"], 4),
        ("many blocks", "guided Euler step", ["euler_step_kernel"], [], 1),
    ],
)
def test_repeated_call_only_allocates_and_launches(counts, size, operation, kernels, torch_ops, allocations):
    expected = {"kernels": kernels, "jit_calls": 0, "torch_ops": torch_ops, "allocations": allocations}
    assert counts[size][operation] == expected


def test_fixed_step_solve_launches_one_kernel_and_no_torch_op_for_each_step(counts):
    solve = counts["many blocks"]["50 Euler steps"]
    assert (len(solve["kernels"]), solve["jit_calls"]) == (50, 0)
    assert len(solve["torch_ops"]) < 20, solve["torch_ops"]
    assert solve["allocations"] < 55
