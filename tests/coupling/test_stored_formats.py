"""The state dicts and pickles of SemiDiscreteCoupling that release 0.2.0 wrote load, and pair as they did."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import fmkernels as fm

FORMAT_2 = Path(__file__).parent / "format_2"
CASE_NAMES = [
    "plain",
    "merged duplicates",
    "merged clusters",
    "merged projection",
    "groups, reg and projection",
    "float64",
    "memory map",
    "memory map with projection",
]


def load_case(name):
    return torch.load(FORMAT_2 / "state_dicts.pt", weights_only=True)[name]


def assert_pairs_as_stored(coupling, case):
    for candidate in (coupling, pickle.loads(pickle.dumps(coupling))):
        generator = torch.Generator().manual_seed(1)
        index = candidate.pair(case["noise"], groups=case["groups"], generator=generator)
        assert torch.equal(index, case["index"])
        torch.testing.assert_close(candidate.potentials, case["potentials"])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_state_dict(name):
    case = load_case(name)
    arguments = case["arguments"]
    if isinstance(arguments["data"], str):
        arguments["data"] = np.load(FORMAT_2 / arguments["data"], mmap_mode="r")
    coupling = fm.SemiDiscreteCoupling(**arguments)
    coupling.load_state_dict(case["state_dict"])
    assert_pairs_as_stored(coupling, case)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_pickle(name):
    coupling, case = pickle.loads((FORMAT_2 / "couplings.pickle").read_bytes())[name], load_case(name)
    assert_pairs_as_stored(coupling, case)
    coupling.load_state_dict(case["state_dict"])
    assert_pairs_as_stored(coupling.fit(progress=False), case)
