"""Writes docs/api.md from the public signatures and the first line of each docstring."""

import inspect
import re
import textwrap
from pathlib import Path

import fmkernels as fm

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# By the prefix of the defining module. The first match counts.
SECTIONS = {
    "[MeanFlow and attention](mean-flow.md)": ("attention", "mean_flow"),
    "[Riemannian flows](manifolds.md)": ("manifolds",),
    "[Discrete flows](discrete.md)": ("discrete",),
    "[Training](training.md)": ("training", "ops"),
    "[Paths](training.md#probability-paths)": ("paths",),
    "[Sampling](sampling.md)": ("sampling",),
    "[Couplings](couplings.md)": ("coupling",),
    "[The exact vector field](field.md)": ("field",),
    "[Backends](numerics.md#backends)": ("backends",),
}
FEATURE_SECTION_COUNT = 3  # These match first, and are listed last.

HEADER = """# API reference

Every public name with its parameters, for `import fmkernels as fm`. `help(fm.flow_matching_loss)` gives the shapes, the errors and an example. `fm.reference` has the losses, steps, samplers, fields and pairings in plain PyTorch, with the same signatures, and the classes of `fmkernels.dropin` are listed under [migration](migration.md).
"""  # noqa: E501

COMMANDS = """## Commands

| Command | Does |
|---|---|
| `python -m fmkernels demo` | trains on a two-mode toy problem, samples, and saves `demo.png`; see `--help` |
| `python -m fmkernels check` | compares each op with the reference, and names the backend |
"""


def format_entry(name, function, indent=""):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    summary = " ".join(inspect.getdoc(function).split("\n\n")[0].split())
    signature = str(inspect.Signature(parameters)).replace(repr(fm.LinearPath()), "LinearPath()")
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", signature)
    return textwrap.indent(f"- `{name}{signature}`\\\n  {summary}", indent)


def list_public_methods(value):
    """Yields the methods that document a result, also those inherited from a class that is not public."""
    if not inspect.isclass(value):
        return
    public_classes = [public for _, public in list_public_objects() if inspect.isclass(public)]
    listed_bases = [base for base in value.__mro__[1:] if base in public_classes]
    for name, method in inspect.getmembers(value, inspect.isfunction):
        is_public = (name[0] != "_" and name != "forward") or name == "__call__"
        is_listed = any(getattr(base, name, None) is method for base in listed_bases)
        is_ours = method.__module__.startswith("fmkernels.")
        if is_public and is_ours and not is_listed and "Returns:" in (method.__doc__ or ""):
            yield name, method


def format_public_object(name, value):
    # Every path inherits the same methods, so they are listed once.
    is_other_path = inspect.isclass(value) and issubclass(value, fm.paths.Path) and value is not fm.LinearPath
    methods = [] if is_other_path else list_public_methods(value)
    entries = [format_entry(f".{method_name}", method, "  ") for method_name, method in methods]
    return "\n".join([format_entry(name, value), *entries])


def list_public_objects():
    for name in fm.__all__:
        value = getattr(fm, name)
        if not inspect.ismodule(value):
            yield name, value
        elif value is not fm.reference:
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)


def render_page():
    entries = {title: [] for title in SECTIONS}
    for name, value in sorted(list_public_objects(), key=lambda item: item[0].lower()):
        module = value.__module__.removeprefix("fmkernels.")
        title = next(title for title, prefixes in SECTIONS.items() if module.startswith(prefixes))
        entries[title].append(format_public_object(name, value))
    sections = [f"## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in entries.items()]
    return "\n".join([HEADER, *sections[FEATURE_SECTION_COUNT:], *sections[:FEATURE_SECTION_COUNT], COMMANDS])


if __name__ == "__main__":
    PAGE.write_text(render_page())
