"""Registers the `torch.ops.fmkernels` ops. Saved torch.export programs depend on their names and schemas."""

from collections.abc import Callable, Sequence

import torch

from fmkernels._torch_compat import OpOverload

_library = torch.library.Library("fmkernels", "DEF")

registered_ops: dict[str, OpOverload] = {}
"""Every op by its name. The tests require an opcheck case for each."""


def register_op(
    schema: str,
    implementation: Callable,
    *,
    fake: Callable | None = None,
    backward: Callable | None = None,
    setup_context: Callable | None = None,
    vmap: Callable | None = None,
    dispatch_keys: Sequence[str] = (),
    with_keyset: bool = False,
    tags: Sequence[torch.Tag] = (),
) -> OpOverload:
    """Defines an op, and returns its default overload.

    Args:
        schema: The name and signature, such as "assign(Tensor cost) -> Tensor".
        implementation: Computes the op. It must neither write its inputs nor return a view of one.
        fake: Allocates results with the real shapes and strides. Tracers then treat the op as opaque.
            Without it, they decompose the op into the torch ops that `implementation` calls.
        backward, setup_context: As for `torch.library.register_autograd`.
        vmap: As for `torch.library.register_vmap`.
        dispatch_keys: Replaces the composite dispatch key that `fake` selects.
        with_keyset: Whether `implementation` takes the dispatch key set as its first argument.
        tags: Further tags, such as `torch.Tag.cudagraph_unsafe`.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = registered_ops[name] = getattr(torch.ops.fmkernels, name).default
    for key in dispatch_keys or ["CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd"]:
        _library.impl(name, implementation, key, with_keyset=with_keyset)
    if fake:
        torch.library.register_fake(op, fake, lib=_library)
    if backward:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    if vmap:
        torch.library.register_vmap(op, vmap, lib=_library)
    return op
