"""Programs as graphs and as strings. format_1/ holds files that release 0.1.0 saved, on torch 2.11."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fmkernels.formula import coefficient, field, program, propagate_nan, reduce_sum, store, time
from fmkernels.formula.serialization import deserialize, serialize
from fmkernels.ops import run

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"


def build_example():
    value = propagate_nan(field("x") - 2 * field("y"), time("t"))
    total = reduce_sum(value * value, per_sample=True, divisor=coefficient("count"))
    return program(store(value, field("x"), torch.bfloat16), total, name="example")


def test_program_prints_its_graph():
    assert repr(build_example()).splitlines() == [
        "example(t: time, y: field, x: field, count: coefficient):",
        "    %2 = propagate_nan(-2.0, t)",
        "    %5 = fma(%2, y, x)",
        "    %6 = mul(%5, %5)",
        "    return store(%5, dtype=bfloat16, like=x), sample_sum(%6, dtype=compute, divisor=count)",
    ]


def test_program_is_interned_and_immutable():
    example = build_example()
    assert example is build_example() is deserialize(serialize(example))
    with pytest.raises(dataclasses.FrozenInstanceError):
        example.name = "other"
    with pytest.raises(TypeError):
        example.roles["x"] = "mask"


def test_newer_format_is_rejected():
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        deserialize(json.dumps({"version": 99}))


def test_compiled_function_follows_its_program_argument():
    compiled = torch.compile(
        lambda program, x: run(program, {"x": x})[0], fullgraph=True, backend="aot_eager"
    )
    for factor in (2, 3, 4):
        assert compiled(program(store(factor * field("x"), field("x"))), torch.ones(1)) == factor


@pytest.mark.parametrize("name", ["exported.pt2", "exported_fused.pt2"])
def test_format_1_exported_program_loads(name):
    saved = torch.load(FORMAT_1_DIRECTORY / "values.pt", weights_only=False)
    assert_close(torch.export.load(FORMAT_1_DIRECTORY / name).module()(*saved["inputs"]), saved["outputs"])


def test_format_1_lazy_noise_loads():
    saved = torch.load(FORMAT_1_DIRECTORY / "values.pt", weights_only=False)
    assert_close(saved["noise"].tensor(), saved["outputs"][-1])
