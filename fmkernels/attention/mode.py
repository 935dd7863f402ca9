"""Redirects the attention calls of an unmodified model to `fm.scaled_dot_product_attention`."""

import types
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fmkernels.attention.functional import scaled_dot_product_attention


def _rebind_globals(function: Callable, **replacements: Callable) -> Callable:
    """Returns a copy of `function` that sees other values for some global names."""
    namespace = function.__globals__ | replacements
    del namespace["__name__"]  # torch.compile would look the names up in the module of that name.
    return types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


# A mode is inactive inside a function that it intercepts, so it would miss the attention call inside
# nn.MultiheadAttention. `has_torch_function` would hand the original to an outer mode, such as torch.device.
_multi_head_attention_forward = _rebind_globals(
    F.multi_head_attention_forward,
    scaled_dot_product_attention=scaled_dot_product_attention,
    has_torch_function=lambda tensors: False,
)

ATTENTION_REPLACEMENTS: dict[Callable, Callable] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.multi_head_attention_forward: _multi_head_attention_forward,
}


class ReplacementMode(TorchFunctionMode):
    """A context in which each torch function that is a key of `replacements` runs as its value."""

    def __init__(self, replacements: Mapping[Callable, Callable]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self.replacements.get(function, function)(*args, **(kwargs or {}))


def enable_attention_jvp() -> AbstractContextManager:
    """Makes torch's attention run as `fm.scaled_dot_product_attention`, in this thread.

    It covers any model that calls `torch.nn.functional.scaled_dot_product_attention`, such as those of timm
    and diffusers, and `nn.MultiheadAttention` with `need_weights=False`, as in `nn.Transformer`.

    Returns:
        A context manager. It patches no module, and has no effect after it exits.

    >>> layer = torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0, batch_first=True)
    >>> x = torch.randn(1, 5, 8)
    >>> with fm.enable_attention_jvp():
    ...     output, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
    >>> tangent.shape
    torch.Size([1, 5, 8])
    """
    return ReplacementMode(ATTENTION_REPLACEMENTS)
