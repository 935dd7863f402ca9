"""Programs as JSON strings: the form in which a `torch.library` op takes one, and torch.export saves it.

Format version 3 is an object with the keys "version", "name", "roles", "nodes", "results" and
"component_shapes". Version 2 has no vector fields, so it lacks the last key and a result's last item.
Version 1 is the list [roles, nodes, results], with other names for some ops, result kinds and dtypes.
"""

import functools
import json

from fmkernels._torch_compat import mark_constant
from fmkernels.formula.graph import (
    COMPUTE_DTYPE,
    INPUT_DTYPE,
    Node,
    Program,
    Result,
    intern_program,
    programs_by_id,
)

FORMAT_VERSION = 3


def serialize(program: Program | str) -> str:
    """Returns the JSON form of `program`. Under torch.compile, `formula` has already serialized it."""
    # torch.compile cannot pass an object to a constant function, but it guards on its id.
    return program if isinstance(program, str) else _serialize_by_id(id(program))


@mark_constant
def _serialize_by_id(program_id: int) -> str:
    return _encode(programs_by_id[program_id])


@functools.cache
def _encode(program: Program) -> str:
    nodes = [[node.op, *(node.arguments or [node.name or node.value])] for node in program.nodes]
    content = {"name": program.name, "roles": dict(program.roles), "nodes": nodes, "results": program.results}
    content["component_shapes"] = dict(program.component_shapes)
    return json.dumps({"version": FORMAT_VERSION, **content}, separators=(",", ":"))


def _migrate_version_1(roles: dict, nodes: list, results: list) -> dict[str, object]:
    kinds, dtypes = {"total": "sum", "per_sample": "sample_sum"}, {"": COMPUTE_DTYPE, "like": INPUT_DTYPE}
    return {
        "name": "elementwise",
        "roles": roles,
        "nodes": [["propagate_nan" if op == "guard" else op, *rest] for op, *rest in nodes],
        "results": [
            [kinds.get(kind, kind), node, dtypes.get(dtype, dtype), *rest]
            for kind, node, dtype, *rest in results
        ],
    }


def _decode_node(op: str, *rest: str | float) -> Node:
    if op == "input":
        return Node(op, name=str(rest[0]))
    return Node(op, value=float(rest[0])) if op == "constant" else Node(op, tuple(map(int, rest)))


@functools.cache
def deserialize(serialized_program: str) -> Program:
    """Returns the program that this or an earlier release serialized."""
    content = json.loads(serialized_program)
    if isinstance(content, list):
        content = _migrate_version_1(*content)
    elif content["version"] > FORMAT_VERSION:
        raise ValueError(
            f"the program has format version {content['version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade fmkernels"
        )
    nodes = tuple(_decode_node(*node) for node in content["nodes"])
    results = tuple(Result(*result[:5], *map(tuple, result[5:])) for result in content["results"])
    shapes = {name: tuple(shape) for name, shape in content.get("component_shapes", {}).items()}
    return intern_program(content["name"], content["roles"], nodes, results, shapes)
