"""The registered ops that programs exported in format version 1 call."""

import torch
from torch import Tensor

from fmkernels.field.chunked import ChunkedFunction
from fmkernels.field.mixture import CHUNK_ELEMENTS


def _attend(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    logits = queries @ keys.mT
    return logits.softmax(1) @ keys, logits.logsumexp(1)


def _make_attention(keys: Tensor) -> ChunkedFunction:
    return ChunkedFunction(_attend, (True, False), (True, True), max(CHUNK_ELEMENTS // keys.shape[0], 1))


_library = torch.library.Library("fmkernels", "FRAGMENT")
_library.define("posterior(Tensor queries, Tensor keys, str precision) -> (Tensor, Tensor)")
_library.define(
    "posterior_backward(Tensor queries, Tensor keys, Tensor of_mean, Tensor of_total) -> (Tensor, Tensor)"
)
_library.impl(
    "posterior", lambda queries, keys, _: _make_attention(keys)(queries, keys), "CompositeImplicitAutograd"
)
_library.impl(
    "posterior_backward",
    lambda queries, keys, *grad_outputs: _make_attention(keys).make_vjp((True, True))(
        queries, keys, *grad_outputs
    ),
    "CompositeImplicitAutograd",
)
