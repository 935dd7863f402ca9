"""The registered ops that programs exported in format version 1 call."""

from torch import Tensor

from fmkernels.field.chunked import ChunkedFunction
from fmkernels.field.mixture import CHUNK_ELEMENTS
from fmkernels.ops.library import register_op


def _attend(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    logits = queries @ keys.mT
    return logits.softmax(1) @ keys, logits.logsumexp(1)


def _make_attention(keys: Tensor) -> ChunkedFunction:
    return ChunkedFunction(_attend, (True, False), (True, True), max(CHUNK_ELEMENTS // keys.shape[0], 1))


register_op(
    "posterior(Tensor queries, Tensor keys, str precision) -> (Tensor, Tensor)",
    lambda queries, keys, _: _make_attention(keys)(queries, keys),
)
register_op(
    "posterior_backward(Tensor queries, Tensor keys, Tensor of_mean, Tensor of_total) -> (Tensor, Tensor)",
    lambda queries, keys, *grad_outputs: _make_attention(keys).make_vjp((True, True))(
        queries, keys, *grad_outputs
    ),
)
