"""torch.export programs of format 2 load, and give the values that they gave when they were saved.

Release aa9fb15 wrote format_2/ on torch 2.11. `each_op` calls every op that it registered.
"""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fmkernels.ops.library import registered_ops

DIRECTORY = Path(__file__).parent / "format_2"
SCHEMAS = (DIRECTORY / "schemas.txt").read_text().splitlines()


def test_released_schemas_are_unchanged():
    assert set(SCHEMAS) <= {str(op._schema) for op in registered_ops.values()}


@pytest.mark.parametrize("name", ["each_op", "public_functions", "decomposed"])
def test_exported_program_gives_its_saved_values(name):
    saved, program = torch.load(DIRECTORY / "values.pt")[name], torch.export.load(DIRECTORY / f"{name}.pt2")
    if name == "each_op":
        schemas = {str(getattr(node.target, "_schema", "")) for node in program.graph.nodes}
        assert set(SCHEMAS) <= schemas
    assert_close(program.module()(*saved["inputs"]), saved["outputs"])
