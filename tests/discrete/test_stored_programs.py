"""A torch.export program that format 2 saved, with `generalized_kl_loss` and a guided `euler_step`."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fmkernels  # noqa: F401  The import registers the ops.

DIRECTORY = Path(__file__).parent / "format_2"


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 saved the program")
def test_program_loads_and_gives_the_same_values():
    values = torch.load(DIRECTORY / "values.pt")
    (logits, *inputs), module = values["inputs"], torch.export.load(DIRECTORY / "exported.pt2").module()
    torch.manual_seed(1)
    loss, tokens = module(logits.requires_grad_(), *inputs)
    assert_close((loss, tokens, torch.autograd.grad(loss, logits)[0]), values["outputs"])
