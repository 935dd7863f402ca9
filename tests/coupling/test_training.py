"""FlowMatching(coupling="ot") pairs inside compute_loss."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.manifolds import SO3, Euclidean


def predict(x, t, **_):
    return {"rotations": x["rotations"][..., 1:], "positions": -x["positions"]} if isinstance(x, dict) else -x


@pytest.mark.parametrize("option", [None, "groups", "conditions", "mask"])
def test_loss_is_that_of_the_paired_noise(fast_backend, option):
    (noise, data), t = torch.randn(2, 64, 5, 2), torch.rand(64)
    values = {
        "groups": torch.arange(64) % 3,
        "conditions": torch.randn(64, 2),
        "mask": torch.rand(64, 5) < 0.7,
    }
    options = {option: values[option]} if option else {}
    index = fm.ot_permutation(noise, data, **options)
    assert not torch.equal(index, torch.arange(64))
    expected = fm.FlowMatching().compute_loss(
        predict, data, noise=noise[index], t=t, mask=options.get("mask")
    )
    assert_close(
        fm.FlowMatching(coupling="ot").compute_loss(predict, data, noise=noise, t=t, **options), expected
    )


def test_drawn_noise_is_paired_and_seeded():
    data, flow = torch.randn(256, 2), fm.FlowMatching(coupling="ot")

    def compute_loss(compute=flow.compute_loss, **options):
        return compute(lambda x, t: 0 * x, data, **options)

    first, again = (compute_loss(generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert first == again < 0.1  # Independent pairs give 2.
    assert compute_loss(noise=fm.lazy_noise(data)) < 0.1
    assert compute_loss(torch.compile(flow.compute_loss, fullgraph=True, backend="eager")) < 0.1
    assert "coupling='ot'" in repr(flow)


def test_the_manifold_comes_from_the_path_and_padding_is_left_out():
    manifold, t, mask = (
        {"rotations": SO3(), "positions": Euclidean()},
        torch.rand(20),
        torch.rand(20, 6) < 0.7,
    )
    noise, data = (
        {"rotations": SO3().sample_uniform((20, 6, 4)), "positions": torch.randn(20, 6, 3)} for _ in range(2)
    )
    for values in data.values():
        values[~mask] = math.nan
    index = fm.ot_permutation(noise, data, manifold=manifold, mask=mask)
    paired, path = {key: values[index] for key, values in noise.items()}, fm.GeodesicPath(manifold)
    expected = fm.FlowMatching(path=path).compute_loss(predict, data, noise=paired, t=t, mask=mask)
    flow = fm.FlowMatching(path=path, coupling="ot")
    assert_close(flow.compute_loss(predict, data, noise=noise, t=t, mask=mask), expected)
    assert flow.compute_loss(predict, data, mask=mask).isfinite()
    noise["positions"][~mask] = math.nan  # Pairing would move this padding to positions that count.
    with pytest.raises(ValueError, match=r"noise\['positions'\] must be finite wherever the mask of any"):
        flow.compute_loss(predict, data, noise=noise, mask=mask)


@dataclasses.dataclass
class Observation:
    state: torch.Tensor


def test_an_undeclared_condition_raises():
    data, labels, flow = torch.randn(8, 2), torch.arange(8), fm.FlowMatching(coupling="ot")
    for model_kwargs, name in [
        ({"y": labels}, r"model_kwargs\['y'\]"),
        ({"extras": {"text": [None, data]}}, r"\['extras'\]\['text'\]\[1\]"),
        ({"observation": Observation(data)}, r"\['observation'\]\.state"),
        ({"cache": SimpleNamespace(layers=[SimpleNamespace(keys=data)])}, r"\.layers\[0\]\.keys"),
        ({"y": labels.numpy()}, r"\['y'\]"),
        ({"prompts": ["a cat"] * 8}, r"\['prompts'\]"),
    ]:
        with pytest.raises(ValueError, match=name + r" has a row for each sample.*conditions=\(\)"):
            flow.compute_loss(predict, data, model_kwargs=model_kwargs)
        for options in ({"groups": labels}, {"conditions": data}, {"conditions": ()}):
            assert flow.compute_loss(predict, data, model_kwargs=model_kwargs, **options).isfinite()
    shared = {"scale": torch.ones(()), "positions": torch.arange(5), "text": torch.ones(1, 8), "flag": True}
    shared |= {"encoder": torch.nn.Linear(8, 8), "config": SimpleNamespace(sizes=[1] * 8)}
    shared["config"].parent = shared["config"]
    assert flow.compute_loss(predict, data, model_kwargs=shared).isfinite()


def test_invalid_options():
    with pytest.raises(ValueError, match="coupling must be one of 'independent', 'ot'"):
        fm.FlowMatching(coupling="sinkhorn")
    for name in ("groups", "conditions"):
        with pytest.raises(ValueError, match=f"{name} requires coupling='ot'"):
            fm.FlowMatching().compute_loss(predict, torch.ones(4, 2), **{name: torch.arange(4)})
