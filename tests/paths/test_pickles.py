"""Paths pickled by format version 1 load, and give the values that they gave then.

The fixture was written by commit 4f754db. It pairs each kind of path with its results on `make_inputs()`.
"""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm


def quadratic_curve(t, noise, data, z):
    """The pickled `CurvePath` refers to this function by name."""
    return (1 - t) * noise + t * t * data + t * (1 - t) * z


def make_inputs():
    """noise, data, t and z."""
    return torch.tensor([[1.0, -2.0], [5.0, 0.5], [0.25, 0.6], [0.3, -1.0]])


@pytest.fixture
def stored():
    return pickle.loads((Path(__file__).parent / "data/format_version_1.pickle").read_bytes())


def test_paths_load(stored):
    noise, data, t, z = make_inputs()
    assert len({type(path) for path, _ in stored["paths"]}) == 8
    for path, expected in stored["paths"]:
        for candidate in (path, path.reversed().reversed(), pickle.loads(pickle.dumps(path))):
            actual = fm.sample_path(noise, data, t, path=candidate, z=z if path.needs_z else None)
            assert_close(torch.stack(actual), torch.tensor(expected))


def test_flow_matching_dropins_load(stored):
    for path, expected in stored["dropin_paths"]:
        sample = path.sample(*make_inputs()[:3])
        assert_close(torch.stack([sample.x_t, sample.dx_t]), torch.tensor(expected))
    assert stored["wrapper"].new_scheduler(0.0).sigma_t == 1
