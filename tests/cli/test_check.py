import re

import pytest
import torch

import fmkernels as fm
from fmkernels.cli import check
from fmkernels.cli.main import main


def test_check_passes_and_names_the_backend(capsys):
    assert main(["check"]) == 0
    assert re.match("backend: (cpu|triton)", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("euler_step", lambda result: result * 1.0001),
        ("euler_step", lambda result: result * torch.nan),
        ("assign", lambda result: result.roll(1, -1)),
        ("ot_permutation", lambda result: result.argsort()),
        ("sinkhorn_plan", lambda result: result * 1.001),
        ("sample_pairs", lambda result: result.clamp(max=2)),
        ("divergence", lambda result: result * 1.0001),
        ("log_likelihood", lambda result: result + 0.001),
    ],
)
def test_check_fails_on_a_mismatch(monkeypatch, capsys, name, corrupt):
    op = getattr(fm, name)
    monkeypatch.setattr(fm, name, lambda *args, **options: corrupt(op(*args, **options)))
    monkeypatch.setattr(check, "CHECKS", {name: check.CHECKS[name]})
    assert main(["check"]) == 1
    assert re.search(f"{name} +MISMATCH", capsys.readouterr().out)


def test_check_continues_after_an_exception(monkeypatch, capsys):
    monkeypatch.setattr(check, "CHECKS", {"first": lambda device: 1 / 0, "second": lambda device: 0.0})
    assert main(["check"]) == 1
    assert re.search("first +ERROR +ZeroDivisionError.*\nsecond +ok", capsys.readouterr().out)
