"""The elementary functions, vector fields and row sums, on each backend."""

import math

import pytest
import torch
from torch.testing import assert_close

from fmkernels import formula
from fmkernels.formula import coefficient, field, get_components, program, reduce_sum, stack, store
from fmkernels.formula.serialization import deserialize, serialize
from fmkernels.ops import run

FUNCTIONS = {
    "sin": (formula.sin, torch.sin),
    "cos": (formula.cos, torch.cos),
    "log1p": (formula.log1p, torch.log1p),
    "expm1": (formula.expm1, torch.expm1),
    "round": (formula.round_to_integer, torch.round),
    "atan2": (formula.atan2, torch.atan2),
    "remainder": (formula.remainder, torch.remainder),
}
BINARY_NAMES = ("atan2", "remainder")


def apply_function(name, *tensors):
    fields = [field(name) for name in "ab"[: len(tensors)]]
    return run(program(store(FUNCTIONS[name][0](*fields), fields[0])), dict(zip("ab", tensors)))[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate_over_its_whole_range(backend, name):
    magnitudes = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0, 12, 481), 4000 * torch.rand(200)])
    inputs = [torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan, math.inf, -math.inf])])]
    if name == "atan2":
        inputs.append(inputs[0][torch.randperm(len(inputs[0]))].nan_to_num(math.nan, 0.0, -0.0))
    elif name == "remainder":
        inputs.append(0.1 + 7 * torch.rand_like(inputs[0]))
    actual, expected = apply_function(name, *inputs), FUNCTIONS[name][1](*[x.double() for x in inputs])
    tolerance = 4 * 2.0**-24 * expected.abs() + torch.finfo().tiny
    if name in ("sin", "cos"):
        tolerance += 2e-14 * inputs[0].abs().clamp(max=4096)  # The reduction's pi has finite precision.
    if backend == "triton" and name == "expm1":  # A GPU's exponential rounds x log2(e).
        tolerance *= 1 + inputs[0].clamp(0, 100)
    if backend == "triton" and name == "remainder":  # The interpreter has no fused multiply-add.
        assert ((actual >= 0) & (actual <= inputs[1]))[:-3].all()
        tolerance += 2.0**-23 * inputs[0].abs()
        actual = actual - (inputs[1] * ((actual - expected) / inputs[1]).round()).float()
    is_finite = expected.float().isfinite()
    assert ((actual - expected).abs() <= tolerance)[is_finite].all()
    assert_close(actual[~is_finite], expected.float()[~is_finite], equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_match_torch(backend, name):
    inputs = [(0.1 + 3 * torch.rand(9)).requires_grad_() for _ in range(1 + (name in BINARY_NAMES))]

    def differentiate(result):
        first = torch.autograd.grad((result * inputs[0]).sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(first).square().sum(), inputs)

    assert_close(
        differentiate(apply_function(name, *inputs)),
        differentiate(FUNCTIONS[name][1](*inputs)),
        rtol=1e-5,
        atol=1e-5,
    )


def build_matrix_vector_product(row_count, column_count):
    matrix, vector = field("matrix", (row_count, column_count)), field("vector", (column_count,))
    entries, scale = iter(get_components(matrix)), coefficient("scale")
    rows = [scale * sum(next(entries) * x for x in get_components(vector)) for _ in range(row_count)]
    product = store(stack(rows), vector, component_shape=(row_count,))
    return program(product, reduce_sum(rows[0], per_sample=True), name="multiply")


@pytest.mark.parametrize(
    ("batch_shape", "sizes", "dtype", "layout"),
    [
        ((2100,), (3, 3), torch.float32, "contiguous"),
        ((2, 1100), (2, 4), torch.bfloat16, "contiguous"),
        ((2, 50), (5, 2), torch.float16, "sliced"),
        ((20, 17), (3, 3), torch.float32, "transposed"),
        ((4, 33), (4, 4), torch.float32, "expanded"),
        ((1,), (2, 3), torch.float32, "contiguous"),
    ],
)
def test_vector_fields_in_any_layout(backend, batch_shape, sizes, dtype, layout):
    def make_tensor(*shape):
        if layout == "transposed":
            return torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
        if layout == "sliced":
            return torch.randn(*shape[:-1], shape[-1] + 2, dtype=dtype)[..., 1:-1]
        return torch.randn(1 if layout == "expanded" else shape[0], *shape[1:], dtype=dtype).expand(shape)

    inputs = [
        make_tensor(*batch_shape, *sizes),
        make_tensor(*batch_shape, sizes[1]),
        torch.rand(batch_shape[0]),
    ]
    matrix, vector, scale = inputs = [x.requires_grad_() for x in inputs]
    actual = run(build_matrix_vector_product(*sizes), {"matrix": matrix, "vector": vector, "scale": scale})
    product = (matrix.float() * vector.float()[..., None, :]).sum(-1)
    product = product * scale.reshape(-1, *[1] * len(batch_shape))
    expected = [product, product[..., 0].reshape(len(scale), -1).sum(1)]
    assert_close(list(actual), expected, rtol=1e-5, atol=1e-5)
    upstream = [torch.randn_like(x) for x in expected]
    for gradients in zip(*[torch.autograd.grad(x, inputs, upstream) for x in (actual, expected)]):
        assert_close(*gradients, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)


def test_vector_fields_are_validated_and_serialized():
    multiply = build_matrix_vector_product(2, 3)
    assert deserialize(serialize(multiply)) is multiply
    with pytest.raises(ValueError, match=r"matrix has shape \[5, 3, 3\], which does not end in \[2, 3\]"):
        run(multiply, {"matrix": torch.ones(5, 3, 3), "vector": torch.ones(5, 3), "scale": 1.0})
    with pytest.raises(ValueError, match=r"vector has shape \[5, 2\]"):
        run(multiply, {"matrix": torch.ones(5, 2, 3), "vector": torch.ones(5, 2), "scale": 1.0})
