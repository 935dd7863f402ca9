"""`FlowMatching` objects and paths of format 2 load, and give the values that they gave when they were saved.

Release aa9fb15 wrote the fixture. It has each kind of path, manifold, time distribution and loss option.
"""

import pickle
from pathlib import Path

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import fmkernels as fm


def model(x, t):
    return tree_map(lambda x: torch.tanh(x[..., :3] if x.ndim == 2 else x[..., 0]) * t[:, None], x)


def test_pickled_flow_matching_gives_its_saved_values():
    entries = pickle.loads((Path(__file__).parent / "format_2/flow_matching.pickle").read_bytes())
    assert len({type(entry["flow"].path) for entry in entries}) == 9
    for entry in entries:
        for flow in (entry["flow"], pickle.loads(pickle.dumps(entry["flow"]))):
            assert type(flow) is fm.FlowMatching
            generator = torch.Generator().manual_seed(1)
            loss = flow.compute_loss(model, entry["data"], noise=entry["noise"], generator=generator)
            times = flow.sample_time(3, generator=generator)
            assert_close((loss, times), (entry["loss"], entry["times"]), msg=f"{flow!r} changed")
