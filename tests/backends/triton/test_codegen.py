"""The generated source. To accept a change to it, run these tests with FMKERNELS_UPDATE_GOLDEN=1."""

import os
from pathlib import Path

import pytest
import torch

import fmkernels as fm
from fmkernels.backends.triton import elementwise, source
from fmkernels.formula import coefficient, field, program, store
from fmkernels.ops import plan_cache, run
from tests.conftest import force_backend

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def run_loss():
    pred, data = torch.zeros(2, 4, 1024, dtype=torch.bfloat16)
    noise = fm.lazy_noise(data, seed=0)
    fm.flow_matching_loss(pred.requires_grad_(), noise, data, torch.rand(4)).backward()


def run_sliced_step():
    x, velocity = torch.zeros(3, 5, 7), torch.zeros(3, 5, 9)[..., :7]
    fm.euler_step(x, velocity, torch.rand(3))


def run_transposed_sample_loss():
    fm.regression_loss(torch.zeros(2, 40, 24).mT, torch.zeros(2, 24, 40), reduction="sample")


@pytest.fixture
def print_kernels(monkeypatch, capsys):
    """A function that returns what the print switch shows for a call, with an NVIDIA GPU's fast math."""
    monkeypatch.setenv("FMKERNELS_PRINT_KERNELS", "1")
    plan_cache.clear_plans()
    monkeypatch.setattr(source, "_define_kernel", source._define_kernel.__wrapped__)
    monkeypatch.setattr(elementwise, "_supports_fast_math", lambda: True)
    monkeypatch.setattr(elementwise.ElementwiseKernel, "__call__", lambda kernel, values: 0)
    monkeypatch.setattr(elementwise.ElementwiseKernel, "precompile", lambda kernel: None)

    def call_and_read(function):
        with force_backend("triton"):
            function()
        return capsys.readouterr().err

    return call_and_read


@pytest.mark.parametrize("function", [run_loss, run_sliced_step, run_transposed_sample_loss])
def test_source_matches_the_golden_file(print_kernels, function):
    text, file = print_kernels(function), GOLDEN_DIRECTORY / f"{function.__name__.removeprefix('run_')}.txt"
    if os.environ.get("FMKERNELS_UPDATE_GOLDEN") == "1":
        file.write_text(text)
    assert text == file.read_text()


def test_architecture_page_shows_the_current_loss_kernel():
    kernels = (GOLDEN_DIRECTORY / "loss.txt").read_text().split("\n\n")
    (forward,) = (text for text in kernels if "def flow_matching_loss_forward_kernel" in text)
    assert forward in (Path(__file__).parents[3] / "docs/architecture.md").read_text()


def test_input_names_cannot_collide_with_the_kernels_own():
    names = ["index", "tl", "lambda", "a b", "a_b", "2", "v3", "float", "index_ptr", "result_0"]
    value = sum((weight * field(name) for weight, name in enumerate(names, 1)), coefficient("block_index"))
    with force_backend("triton"):
        operands = {name: torch.full((3,), 10.0**-index) for index, name in enumerate(names[:4])}
        operands |= {name: torch.ones(3) for name in names[4:]} | {"block_index": 100.0}
        (result,) = run(program(store(value, field("index"))), operands)
    assert result.tolist() == pytest.approx([146.234] * 3)
