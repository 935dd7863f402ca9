"""SemiDiscreteCoupling on memory-mapped files: memory, pickling, and the documented DataLoader recipe."""

import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fmkernels as fm
from examples.semidiscrete_loader import PairedBatches


@pytest.fixture
def path(tmp_path):
    np.save(
        tmp_path / "images.npy", np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype="uint8")
    )
    return tmp_path / "images.npy"


def load_with_potentials(data, **options):
    """The tests of storage need no converged fit."""
    coupling = fm.SemiDiscreteCoupling(data, **options)
    coupling.set_extra_state(coupling.get_extra_state() | {"is_fitted": True})
    return coupling


def assert_same_pairs(coupling, other):
    noise = torch.randn(50, *coupling.sample_shape)
    assert torch.equal(coupling.pair(noise), other.pair(noise))


VIEWS = {
    "whole": lambda array: array,
    "base class": np.asarray,
    "slice": lambda array: array[3::2],
    "reversed": lambda array: array[::-1],
    "channels first": lambda array: array.transpose(0, 3, 1, 2),
    "cropped": lambda array: array[:, 2:, :-2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_pickle_refers_to_the_file(path, view, mode):
    data = VIEWS[view](np.load(path, mmap_mode=mode))
    coupling = load_with_potentials(data)
    stored = pickle.dumps(coupling)
    assert len(stored) < 20_000 < data.nbytes
    assert_same_pairs(pickle.loads(stored), load_with_potentials(data.copy()))


@pytest.mark.parametrize("projection_dim", [None, 2])
def test_channels_last_data_is_not_copied(path, projection_dim):
    data = np.load(path, mmap_mode="r").transpose(0, 3, 1, 2)
    coupling = load_with_potentials(data, projection_dim=projection_dim)
    assert (coupling.target.points if projection_dim else coupling.target.keys).data_ptr() == data.ctypes.data
    contiguous = fm.SemiDiscreteCoupling(np.ascontiguousarray(data), projection_dim=projection_dim)
    contiguous.load_state_dict(coupling.state_dict())
    assert_same_pairs(coupling, contiguous)


@pytest.mark.parametrize("change", ["deleted", "replaced", "written in memory"])
def test_a_pickle_holds_data_that_the_file_does_not(path, change):
    data = np.load(path, mmap_mode="c" if change == "written in memory" else "r")
    if change == "written in memory":
        data[0] = 0
    coupling = load_with_potentials(data)
    if change != "written in memory":
        path.unlink()
    if change == "replaced":
        np.save(path, data[::-1])
    stored = pickle.dumps(coupling)
    assert data.nbytes < len(stored) < 1.3 * data.nbytes
    assert_same_pairs(pickle.loads(stored), coupling)


def test_loading_checks_the_file(path):
    data = np.load(path)
    stored = pickle.dumps(load_with_potentials(np.load(path, mmap_mode="r")))
    for contents in (None, data[:5], data[::-1]):
        path.unlink(missing_ok=True)
        if contents is not None:
            np.save(path, contents)
            os.utime(path, ns=(0, 0))
        with pytest.raises(ValueError, match=r"images\.npy, which no longer holds it"):
            pickle.loads(stored)
    np.save(path, data)
    assert_same_pairs(pickle.loads(stored), load_with_potentials(data))


def read_anonymous_memory():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_constructor_needs_a_few_chunks_of_memory(tmp_path, monkeypatch):
    np.save(tmp_path / "large.npy", np.random.default_rng(0).integers(256, size=(8000, 3072), dtype="uint8"))
    readings, flatten_points = [read_anonymous_memory()], fm.coupling.costs.flatten_points

    def measure_and_flatten(points):
        readings.append(read_anonymous_memory())
        return flatten_points(points)

    monkeypatch.setattr(fm.coupling.costs, "flatten_points", measure_and_flatten)
    fm.SemiDiscreteCoupling(np.load(tmp_path / "large.npy", mmap_mode="r"))
    assert (
        len(readings) > 100 and max(readings) - readings[0] < 20e6
    )  # The data has 25 MB, 197 MB as float64.


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_the_data_loader_recipe_with_two_workers(path, start_method):
    images, labels = np.load(path, mmap_mode="r"), torch.arange(24) % 2
    coupling = fm.SemiDiscreteCoupling(images, groups=labels, projection_dim=4).fit(progress=False)
    batches = PairedBatches(coupling, path, labels, batch_size=32, batch_count=4)
    assert len(pickle.dumps(batches)) < coupling.target.axes.nbytes + 10_000
    loader = DataLoader(batches, None, num_workers=2, multiprocessing_context=start_method, timeout=300)
    noise, data, batch_labels = map(torch.cat, zip(*loader))
    assert len(noise) == len(noise.unique(dim=0)) == 128
    assert torch.equal(data, torch.from_numpy(images[coupling.pair(noise, groups=batch_labels)]))
