"""Each package imports only from the layers below it, or from its own layer without a cycle."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "fmkernels"
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["dropin"],
    ["reference"],
    ["mean_flow"],
    ["training"],
    ["sampling", "coupling", "field", "discrete", "manifolds", "attention"],
    ["model"],
    ["paths"],
    ["ops"],
    ["backends"],
    ["formula"],
    ["_torch_compat"],
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def find_imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                root, package, *_ = f"{prefix}{alias.name}.".split(".")
                if root == "fmkernels":
                    yield package if package in DEPTHS else "__init__"


def test_imports_go_down_the_layers():
    dependencies = defaultdict(set)
    for file in PACKAGE.rglob("*.py"):
        importer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in set(find_imported_packages(file)) - {importer}:
            assert DEPTHS[imported] >= DEPTHS[importer], f"{file} imports {imported}"
            dependencies[importer].add(imported)
    graphlib.TopologicalSorter(dependencies).prepare()  # Raises on a cycle.
