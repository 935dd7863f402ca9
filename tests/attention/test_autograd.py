"""Attention's JVP together with backward passes, other transforms, torch.compile and invalid arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right

import fmkernels as fm
from fmkernels.attention.unfused import draw_dropout_mask
from tests.attention.comparison import assert_jvp_is_accurate, attend_by_formula, compute_jvp, make_inputs


def assert_matches_formula(compute, atol=2e-5):
    """`compute` takes an attention function."""
    torch.testing.assert_close(
        compute(fm.scaled_dot_product_attention), compute(attend_by_formula), rtol=1e-4, atol=atol
    )


def test_without_tangents_it_is_torch_function(attention_backend):
    inputs, _ = make_inputs((1, 2, 9, 8))
    expected = F.scaled_dot_product_attention(**inputs, is_causal=True)
    assert torch.equal(fm.scaled_dot_product_attention(**inputs, is_causal=True), expected)
    with forward_ad.dual_level():
        output, tangent = forward_ad.unpack_dual(fm.scaled_dot_product_attention(**inputs, is_causal=True))
    assert torch.equal(output, expected) and tangent is None


def test_dual_tensors(attention_backend):
    inputs, tangents = make_inputs((1, 2, 9, 8))
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(x, tangents[name]) for name, x in inputs.items()}
        actual = tuple(forward_ad.unpack_dual(fm.scaled_dot_product_attention(**duals)))
    torch.testing.assert_close(actual, compute_jvp(attend_by_formula, inputs, tangents))


@pytest.mark.parametrize("mask_kind", ["causal", "additive"])
@pytest.mark.parametrize("names", [("query", "key", "value"), ("value",)], ids=str)
def test_backward_through_output_and_tangent(attention_backend, mask_kind, names):
    inputs, tangents = make_inputs((2, 2, 40, 8), (2, 1, 60, 8))
    if mask_kind == "additive":
        inputs["attn_mask"] = torch.randn(2, 1, 40, 60)
        inputs["attn_mask"][:, :, 3] = -torch.inf
    tangents = {name: tangents[name] for name in names}
    leaves = [x.requires_grad_() for x in (*inputs.values(), *tangents.values())]
    grad_outputs = list(torch.randn(2, 2, 2, 40, 8))

    def compute_gradients(attend):
        outputs = compute_jvp(attend, inputs, tangents, is_causal=mask_kind == "causal", enable_gqa=True)
        return torch.autograd.grad(outputs, leaves, grad_outputs)

    assert_matches_formula(compute_gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_backward_through_output_is_that_of_torch(attention_backend, dtype):
    """On a GPU, torch's kernels save their log-sum-exp only if they see that an input requires a gradient."""
    inputs, tangents = make_inputs((2, 2, 64, 64), dtype=dtype)
    leaves = [x.requires_grad_() for x in inputs.values()]
    outputs = (
        compute_jvp(fm.scaled_dot_product_attention, inputs, tangents)[0],
        F.scaled_dot_product_attention(**inputs),
    )
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, tangents["query"]) for x in outputs))


def test_tangent_passes_gradcheck_with_shared_inputs():
    def compute_tangent(x, direction):
        return torch.func.jvp(lambda x: fm.scaled_dot_product_attention(x, x, x), (x,), (direction,))[1]

    arguments = [torch.randn(1, 1, 3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(compute_tangent, arguments)
    assert torch.autograd.gradgradcheck(compute_tangent, arguments)


TRANSFORMS = {
    "jvp of jvp": lambda f, x: torch.func.jvp(
        lambda y: torch.func.jvp(f, (y,), (y.cos(),))[1], (x,), (x.sin(),)
    ),
    "outer tangent only": lambda f, x: torch.func.jvp(
        lambda y: torch.func.jvp(lambda s: s * f(y), (x,), (x,))[1], (x,), (x.sin(),)
    ),
    "grad of jvp": lambda f, x: torch.func.grad(
        lambda y: torch.func.jvp(f, (y,), (y.cos(),))[1].square().sum()
    )(x),
    "jvp of vmap": lambda f, x: torch.func.jvp(torch.func.vmap(f), (x[None],), (x.sin()[None],)),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda y: f(y).square().sum())(x),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_nested_transforms(name):
    x = torch.randn(1, 2, 3, 4)
    assert_matches_formula(
        lambda attend: TRANSFORMS[name](lambda y: attend(y, y.sin(), y, is_causal=True), x)
    )


def test_dropout_applies_one_mask_to_output_and_tangent(attention_backend):
    inputs, tangents = make_inputs((1, 1, 64, 64))
    inputs["value"] = torch.eye(64)[None, None]  # The output is then the weights after dropout.
    del tangents["value"]
    output, tangent = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents, dropout_p=0.25)
    is_kept = output != 0
    assert abs(is_kept.float().mean() - 0.75) < 0.03
    expected = [x * is_kept / 0.75 for x in compute_jvp(attend_by_formula, inputs, tangents)]
    torch.testing.assert_close([output, tangent], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_mask_is_that_of_torch(attention_backend, dtype, is_causal):
    """On a GPU, the mask of a fused kernel differs from that of F.dropout."""
    inputs, tangents = make_inputs((2, 2, 40, 16), dtype=dtype)
    results = []
    for attend in (F.scaled_dot_product_attention, fm.scaled_dot_product_attention):
        torch.manual_seed(1)
        with forward_ad.dual_level():
            value = inputs["value"]
            value = (
                value
                if attend is F.scaled_dot_product_attention
                else forward_ad.make_dual(value, tangents["value"])
            )
            output = attend(inputs["query"], inputs["key"], value, None, 0.5, is_causal)
        results.append((output, torch.rand(4)))
    tolerance = 2e-2 if dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_dropout_mask_is_recovered_in_blocks():
    query, key, value = make_inputs((2, 2, 9, 8), (2, 2, 20, 8))[0].values()
    torch.manual_seed(1)
    expected = F.dropout(torch.ones(2, 2, 9, 20), 0.5) != 0, torch.rand(4)
    torch.manual_seed(1)
    actual = draw_dropout_mask(query, key, value, None, 0.5, {}), torch.rand(4)
    torch.testing.assert_close(actual, expected)


def test_backward_through_tangent_with_dropout():
    def compute_tangent(x, direction):
        torch.manual_seed(1)
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, direction)
            return forward_ad.unpack_dual(fm.scaled_dot_product_attention(x, x, x, dropout_p=0.3)).tangent

    arguments = [torch.randn(1, 1, 3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(compute_tangent, arguments)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="torch.func.jvp gives zeros under inference_mode")
def test_inference_mode(attention_backend):
    inputs, tangents = make_inputs((1, 2, 9, 8))
    with torch.inference_mode():
        copies = [{name: x.clone() for name, x in tensors.items()} for tensors in (inputs, tangents)]
        actual = compute_jvp(fm.scaled_dot_product_attention, *copies)
    torch.testing.assert_close(actual, compute_jvp(attend_by_formula, inputs, tangents))


def test_repeated_signature_uses_new_values_and_scale(attention_backend):
    for scale in (None, 0.1, 2.0):
        assert_jvp_is_accurate(*make_inputs((1, 2, 9, 8)), scale=scale)


def test_causal_bias_object(attention_backend):
    inputs, tangents = make_inputs((1, 1, 3, 8), (1, 1, 7, 8))
    actual = compute_jvp(
        fm.scaled_dot_product_attention, inputs, tangents, attn_mask=causal_lower_right(3, 7)
    )
    mask = torch.ones(3, 7, dtype=torch.bool).tril(4)
    torch.testing.assert_close(actual, compute_jvp(attend_by_formula, inputs, tangents, attn_mask=mask))


def test_compiles_without_graph_breaks():
    inputs, tangents = make_inputs((1, 2, 9, 8))
    inputs["key"].requires_grad_()

    def compute_tangent_and_gradient(attend):
        def compute_tangent(*values):
            return torch.func.jvp(attend, values, tuple(tangents.values()))[1]

        if attend is fm.scaled_dot_product_attention:
            compute_tangent = torch.compile(compute_tangent, backend="aot_eager", fullgraph=True)
        tangent = compute_tangent(*inputs.values())
        return tangent, torch.autograd.grad(tangent.square().sum(), inputs["key"])

    assert_matches_formula(compute_tangent_and_gradient)


def test_cpu_memory_is_linear_in_length():
    from bench.measure import measure_peak_bytes

    def measure_bytes(length):
        inputs, tangents = make_inputs((1, 1, length, 8))
        return measure_peak_bytes(
            lambda: compute_jvp(fm.scaled_dot_product_attention, inputs, tangents), torch.device("cpu")
        )

    # One fp32 score matrix at 4096 tokens has 64 MiB.
    assert measure_bytes(4096) < min(1.5 * measure_bytes(2048), 16 * 2**20)


INVALID_ARGUMENTS = {
    "head size": lambda: {"key": torch.randn(1, 4, 9, 7)},
    "head count": lambda: {"key": torch.randn(1, 2, 9, 8), "value": torch.randn(1, 2, 9, 8)},
    "dtype": lambda: {"key": torch.randn(1, 4, 9, 8).half()},
    "device": lambda: {"key": torch.randn(1, 4, 9, 8, device="meta")},
    "mask shape": lambda: {"attn_mask": torch.randn(9, 5)},
    "mask dtype": lambda: {"attn_mask": torch.ones(9, 9, dtype=torch.int64)},
    "not a tensor": lambda: {"key": None},
}


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("name", INVALID_ARGUMENTS)
def test_invalid_arguments_raise_as_in_torch(name, dropout_p):
    inputs, tangents = make_inputs((1, 4, 9, 8))
    inputs |= INVALID_ARGUMENTS[name]()
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.scaled_dot_product_attention(**inputs)
    with pytest.raises(expected.type) as actual:
        compute_jvp(
            fm.scaled_dot_product_attention, inputs, {"query": tangents["query"]}, dropout_p=dropout_p
        )
    assert str(actual.value)[:40] == str(expected.value)[:40]


def test_key_and_value_of_different_lengths_are_rejected(attention_backend):
    inputs, tangents = make_inputs((1, 4, 9, 8))
    inputs["value"] = torch.randn(1, 4, 5, 8)
    with pytest.raises(RuntimeError, match="key and value must have the same length"):
        compute_jvp(fm.scaled_dot_product_attention, inputs, {"query": tangents["query"]})


def test_meta_tensors():
    with torch.device("meta"):
        inputs, tangents = make_inputs((1, 4, 9, 8), (1, 2, 9, 8))
    tangent = compute_jvp(fm.scaled_dot_product_attention, inputs, tangents, is_causal=True, enable_gqa=True)[
        1
    ]
    assert tangent.is_meta and tangent.shape == (1, 4, 9, 8)
