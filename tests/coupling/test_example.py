"""Training on optimal pairs reproduces the documented results."""

import re

import torch

from examples import semidiscrete
from examples.couplings import compare_conditional_couplings, compare_couplings
from fmkernels.cli.main import main


def test_optimal_pairs_sample_well_in_one_step(tmp_path):
    distances = compare_couplings(300, tmp_path / "couplings.png")
    assert distances["ot"][0] < 0.5 < 1.5 < distances["independent"][0]
    assert (tmp_path / "couplings.png").read_bytes().startswith(b"\x89PNG")


def test_conditional_pairs_are_unbiased_and_sample_well_in_few_steps(tmp_path):
    distances = compare_conditional_couplings(300, tmp_path / "conditional.png")
    independent, plain, conditional = map(torch.tensor, distances.values())
    assert (conditional[:2] < 0.6 * independent[:2]).all()
    assert abs(conditional[-1] - independent[-1]) < 0.08 and plain[-1] > 3 * independent[-1]


def test_the_demo_learns_both_modes_from_optimal_pairs(tmp_path, capsys):
    assert main(["demo", "--coupling", "ot", "--steps", "300", "--output", str(tmp_path / "demo.png")]) == 0
    left_percent, _, near_mode_percent = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)[:3])
    assert 44 < left_percent < 56 and near_mode_percent > 85


def test_the_demo_learns_both_modes_from_semidiscrete_pairs(tmp_path, capsys):
    options = ["--coupling", "semidiscrete", "--steps", "300", "--output", str(tmp_path / "demo.png")]
    assert main(["demo", *options]) == 0
    left_percent, _, near_mode_percent = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)[:3])
    assert 42 < left_percent < 58 and near_mode_percent > 85


def test_the_digits_example_pairs_at_decreasing_cost():
    noise, pairing_functions = torch.randn(64, 64), semidiscrete.make_pairing_functions(torch.randn(300, 64))
    independent, minibatch, whole_set = (
        (pair(noise) - noise).square().mean() for pair in pairing_functions.values()
    )
    assert independent > minibatch > whole_set


def test_the_digits_example_reports_each_coupling(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(semidiscrete, "SAMPLE_COUNT", 40)
    monkeypatch.setattr(semidiscrete, "HELD_OUT_COUNT", 1760)
    monkeypatch.setattr(semidiscrete, "EULER_STEPS", (1, 2))
    distances = semidiscrete.compare_couplings(20, tmp_path / "semidiscrete.png")
    assert f"| semi-discrete | {distances['semi-discrete'][0]:.2f} |" in capsys.readouterr().out
    assert (tmp_path / "semidiscrete.png").read_bytes().startswith(b"\x89PNG")
