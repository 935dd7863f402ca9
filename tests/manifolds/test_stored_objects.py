"""format_2/ holds geodesic paths, `FlowMatching` objects and an exported program, saved at aa9fb15."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm

DIRECTORY = Path(__file__).parent / "format_2"


@pytest.fixture
def stored():
    return torch.load(DIRECTORY / "values.pt", weights_only=False)


def test_pickled_paths_give_the_stored_values(stored):
    assert len(stored["paths"]) == 6
    for path, noise, data, expected in stored["paths"]:
        for candidate in (path, path.reversed().reversed()):
            assert_close(fm.sample_path(noise, data, stored["t"], path=candidate), expected)


@pytest.mark.parametrize("index", [0, 1])
def test_pickled_products_train_and_sample(stored, index):
    flow, noise, data, output, expected_loss, expected_samples = stored["products"][index]
    assert_close(flow.compute_loss(lambda x, t: output, data, noise=noise, t=stored["t"]), expected_loss)
    assert_close(flow.sample(lambda x, t: output, noise, steps=3), expected_samples)


def test_exported_program_gives_the_stored_values(stored):
    assert_close(torch.export.load(DIRECTORY / "exported.pt2").module()(*stored["inputs"]), stored["outputs"])
