"""How the categorical kernels address [..., V] logits: as one row of V columns for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def compute_row_offset(
    token: tl.tensor, inner_count: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor
) -> tl.tensor:
    outer_index, inner_index = (token // inner_count).to(tl.int64), (token % inner_count).to(tl.int64)
    return outer_index * outer_stride + inner_index * inner_stride


def view_as_rows(logits: Tensor) -> Tensor:
    """Returns nonempty [..., V] logits as [outer, inner, V]. This copies only if two strides cannot index
    the tokens: slices along the sequence or the vocabulary are views."""
    if logits.ndim == 3:
        return logits
    inner_count, expected_stride = 1, None
    for size, stride in zip(logits.shape[-2::-1], logits.stride()[-2::-1]):
        if size == 1:
            continue
        if expected_stride is not None and stride != expected_stride:
            break
        inner_count, expected_stride = inner_count * size, stride * size
    return logits.reshape(-1, inner_count, logits.shape[-1])
