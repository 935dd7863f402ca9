"""Hypothesis strategies for tensors of many shapes, strides and dtypes."""

import math

import torch
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 100, 130, 600, 9000]


def shapes(max_element_count):
    sizes = st.lists(st.sampled_from(SIZES), min_size=1, max_size=5)

    def shrink_shape(shape):
        while math.prod(shape) > max_element_count:
            shape[shape.index(max(shape))] //= 3
        return tuple(shape)

    return sizes.map(shrink_shape)


@st.composite
def strided_views(draw, values, may_expand=True):
    """The same values inside a larger buffer of NaNs, which exposes an out-of-bounds read."""
    kind = draw(
        st.sampled_from(["contiguous", "contiguous", "permuted", "permuted", "sliced", "stepped", "expanded"])
    )
    if not values.ndim:
        return values
    axis = draw(st.integers(0, values.ndim - 1))
    if kind == "expanded" and may_expand:
        return values.narrow(axis, 0, 1).expand(values.shape)
    order = draw(st.permutations(range(values.ndim))) if kind != "contiguous" else range(values.ndim)
    sizes, strides, count = list(values.shape), [0] * values.ndim, 1
    for dim in reversed(order):
        step = 2 if kind == "stepped" and dim == axis else 1
        strides[dim] = count * step
        count *= sizes[dim] * step + (3 if kind == "sliced" and dim == axis else 0)
    offset = draw(st.sampled_from([64, 64, 65, 67]))
    buffer = torch.full(
        (count + 2 * offset,), torch.nan if values.is_floating_point() else 1, dtype=values.dtype
    )
    return buffer.as_strided(sizes, strides, offset).copy_(values)


@st.composite
def fields(draw, shape, may_expand=True):
    return draw(strided_views(torch.randn(shape).to(draw(st.sampled_from(DTYPES))), may_expand))


@st.composite
def coefficients(draw, shape, boolean=False):
    """Values in (0, 1) that align with `shape` from the left."""
    sizes = [size if draw(st.booleans()) or not axis else 1 for axis, size in enumerate(shape)]
    values = torch.rand(sizes[: draw(st.sampled_from([1, 1, *range(len(shape) + 1)]))])
    return draw(
        strided_views(
            values < 0.7 if boolean else values.to(draw(st.sampled_from([torch.float32] * 3 + DTYPES)))
        )
    )
