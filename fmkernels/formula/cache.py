"""The `formula` decorator: builds a program once for each set of options, also under torch.compile."""

import functools
from collections.abc import Callable, Hashable
from typing import cast

from torch.compiler import is_dynamo_compiling

from fmkernels._torch_compat import mark_constant
from fmkernels.formula.graph import Program
from fmkernels.formula.serialization import deserialize, serialize


def _flatten_option(option: object) -> tuple[type | None, object]:
    """Returns (constructor, literal), since a constant function takes only literals and classes."""
    if isinstance(option, Program):
        return Program, serialize(option)
    if isinstance(option, tuple) and type(option) is not tuple:
        return type(option), tuple(option)
    return None, option


def _unflatten_option(constructor: type | None, literal: object) -> object:
    if constructor is Program and isinstance(literal, str):
        return deserialize(literal)
    return constructor(*literal) if constructor is not None and isinstance(literal, tuple) else literal


def _serialize_programs(result: object) -> object:
    """torch.compile cannot hold a `Program` as a constant, and only passes it on to a torch.library op."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_serialize_programs, result))
    return serialize(result) if isinstance(result, Program) else result


def formula[Builder: Callable](builder: Builder) -> Builder:
    """Caches a function that builds a program from positional options.

    An option is a literal (bool, string, dtype, tuple of those), a flat NamedTuple of literals, or a
    `Program`. The result is a `Program`, a literal, or a (named) tuple of those. Under torch.compile the call
    is a constant, and its programs are serialized: pass them to `ops.run` without reading their attributes.
    """
    build_cached = functools.cache(builder)

    @mark_constant
    def build_constant(*flattened: tuple[type | None, object]) -> object:
        return _serialize_programs(build_cached(*[_unflatten_option(*option) for option in flattened]))

    def build(*options: Hashable) -> object:
        if is_dynamo_compiling():
            return build_constant(*[_flatten_option(option) for option in options])
        return build_cached(*options)

    return cast(Builder, build)
