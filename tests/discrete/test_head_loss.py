"""`head=` in both losses."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from fmkernels.discrete import linear_losses, masked_cross_entropy

MASK, WIDTH = 10, 8


def make_inputs(shape=(3, 5), vocabulary_size=11, dtype=torch.float32, has_bias=True):
    head = nn.Linear(WIDTH, vocabulary_size, has_bias, dtype=dtype)
    hidden, data = torch.randn(*shape, WIDTH, dtype=dtype, requires_grad=True), torch.randint(MASK, shape)
    t = 0.05 + 0.9 * torch.rand(shape[0])
    return hidden, head, (data, fm.discrete.interpolate(MASK, data, t / 2), t)


def compute_gradients(loss, hidden, head, loss_scale=1.0, **options):
    grad_output = loss_scale * torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    inputs = [x for x in (hidden, *head.parameters()) if x.requires_grad]
    return [loss, *torch.autograd.grad(loss, inputs, grad_output, **options)]


def compute_expected(hidden, head, arguments, name="masked_cross_entropy", loss_scale=1.0, **options):
    """Returns the reference's loss and gradients in float64."""
    hidden, head = hidden.detach().double().requires_grad_(hidden.requires_grad), copy.deepcopy(head).double()
    loss = getattr(fm.reference.discrete, name)(hidden, *arguments, head=head, **options)
    return compute_gradients(loss, hidden, head, loss_scale)


def assert_relative_error(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for value, expected_value in zip(actual, expected):
        assert (value.double() - expected_value).norm() <= tolerance * expected_value.norm()


@settings(max_examples=16)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=2),
    st.sampled_from([11, 16, 70]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([{}, {"mask_token": MASK}, {"mask_token": MASK, "exclude_mask_token": True}]),
    st.sampled_from([{}, {"denominator": 7}, *({"reduction": name} for name in ("sum", "sample", "none"))]),
    st.sampled_from(["none", "hidden", "weight", "no bias"]),
    st.booleans(),
    st.booleans(),
)
def test_matches_reference(
    discrete_backend, shape, size, dtype, options, reduction, frozen, is_masked, can_select
):
    hidden, head, arguments = make_inputs(shape, size, dtype, frozen != "no bias")
    hidden.requires_grad_(frozen != "hidden"), head.weight.requires_grad_(frozen != "weight")
    name, options = "masked_cross_entropy" if options else "generalized_kl_loss", options | reduction
    if is_masked:
        options.update(mask=torch.rand(shape) < 0.7, weight=torch.randn(shape[0]), path=fm.CosinePath())
        hidden.data[~options["mask"]], arguments[0][~options["mask"]] = math.nan, -100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_losses, "CHUNK_ELEMENTS", {hidden.device.type: 5 * size})
        if not can_select:  # A CUDA graph and torch.compile cannot.
            patch.setattr("fmkernels.discrete.head.can_read_values", lambda *_, **__: False)
        actual = compute_gradients(
            getattr(fm.discrete, name)(hidden, *arguments, head=head, **options), hidden, head
        )
    assert [x.dtype for x in actual] == [torch.float32] + [dtype] * (len(actual) - 1)
    expected = compute_expected(hidden, head, arguments, name, **options)
    assert_relative_error(actual, expected, 2 * torch.finfo(dtype).eps + 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["sum", "sample"])
def test_autocast_with_loss_scaling(discrete_backend, dtype, reduction):
    """Without the loss scale, the gradient of the logits would underflow in fp16."""
    hidden, head, arguments = make_inputs()
    options = {"mask_token": MASK, "weight": 1e-9, "reduction": reduction}
    with torch.autocast(hidden.device.type, dtype):
        loss = masked_cross_entropy(hidden, *arguments, head=head, **options)
    actual, expected = (
        compute_gradients(loss, hidden, head, 2**16),
        compute_expected(hidden, head, arguments, loss_scale=2**16, **options),
    )
    assert all(x.dtype == torch.float32 for x in actual)
    assert_relative_error(actual, expected, 2 * torch.finfo(dtype).eps)
    assert (actual[2] - expected[2]).norm() > 1e-5 * expected[2].norm()  # The products did run in `dtype`.


def test_weight_gradient_is_summed_in_fp32(fast_backend, monkeypatch):
    """A bf16 sum of equal terms stops growing after 256 of them."""
    head, tokens = nn.Linear(1, 2, dtype=torch.bfloat16), torch.zeros(600, dtype=torch.long)
    monkeypatch.setattr(linear_losses, "CHUNK_ELEMENTS", {tokens.device.type: 2})
    nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    hidden = torch.ones(600, 1, dtype=torch.bfloat16)
    masked_cross_entropy(hidden, tokens, tokens + 2, 0.0, mask_token=2, head=head, reduction="sum").backward()
    assert head.weight.grad.flatten().tolist() == head.bias.grad.tolist() == [-300, 300]


def test_tied_weights_get_both_gradients():
    _, head, (data, x_t, t) = make_inputs()
    gradients = []
    for ops in (fm.discrete, fm.reference.discrete):
        loss = ops.masked_cross_entropy(head.weight[x_t], data, x_t, t, mask_token=MASK, head=head)
        gradients.append(torch.autograd.grad(loss, head.weight))
    assert_close(*gradients)


def test_second_backward_pass_leaves_the_first_gradients_intact():
    hidden, head, arguments = make_inputs()
    loss = masked_cross_entropy(hidden, *arguments, mask_token=MASK, head=head)
    results = {scale: compute_gradients(loss, hidden, head, scale, retain_graph=True) for scale in (3.0, 5.0)}
    for scale, actual in results.items():
        assert_relative_error(
            actual, compute_expected(hidden, head, arguments, loss_scale=scale, mask_token=MASK)
        )


@pytest.mark.parametrize("is_time_learned", [False, True])
def test_derivatives_in_every_mode(is_time_learned):
    hidden, head, (data, x_t, t) = make_inputs((2, 2), 11, torch.float64)
    x_t[0] = MASK

    def compute_loss(hidden, bias, t):
        head._parameters["bias"] = bias
        return masked_cross_entropy(hidden, data, x_t, t, mask_token=MASK, head=head)

    inputs = hidden, head.bias, t.double().requires_grad_(is_time_learned)
    assert torch.autograd.gradcheck(
        compute_loss, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(compute_loss, inputs, fast_mode=True)
    assert_close(
        torch.func.grad(compute_loss)(*inputs), torch.autograd.grad(compute_loss(*inputs), hidden)[0]
    )


WRAPPERS = {
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "checkpointed": lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("reduction", ["mean", "sample"])
def test_compiled_or_checkpointed(discrete_backend, wrapper, reduction):
    (hidden, head, arguments), options = make_inputs(), {"mask_token": MASK, "reduction": reduction}
    loss = WRAPPERS[wrapper](lambda x: masked_cross_entropy(x, *arguments, head=head, **options))(hidden)
    assert_relative_error(
        compute_gradients(loss, hidden, head), compute_expected(hidden, head, arguments, **options)
    )


def wrap_with_lora(head):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(head))[0]


def add_hook(head):
    head.register_forward_hook(lambda module, inputs, output: output.tanh())
    return head


class SoftCappedLinear(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).tanh()


HEADS = {
    "LoRA": wrap_with_lora,
    "hook": add_hook,
    "subclass": lambda head: SoftCappedLinear(WIDTH, 11),
    "sequential": lambda head: nn.Sequential(nn.LayerNorm(WIDTH), head),
    "parametrized": nn.utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_wrapped_head(name, reduction):
    hidden, head, arguments = make_inputs()
    head, options = (
        HEADS[name](head),
        {"mask_token": MASK, "exclude_mask_token": True, "reduction": reduction},
    )
    actual = compute_gradients(masked_cross_entropy(hidden, *arguments, head=head, **options), hidden, head)
    assert_relative_error(actual, compute_expected(hidden, head, arguments, **options))


@pytest.mark.parametrize("name", [None, "hook"])
@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_batch_without_a_masked_token_has_zero_gradients(discrete_backend, name, shape):
    hidden, head, (data, _, t) = make_inputs(shape)
    head = HEADS[name](head) if name else head
    loss = masked_cross_entropy(hidden, data, data, torch.ones_like(t), mask_token=MASK, head=head)
    results = compute_gradients(loss, hidden, head)
    assert len(results) == 4 and not any(x.any() for x in results)


def test_logits_exist_only_in_chunks_of_masked_rows(monkeypatch):
    hidden, head, (data, x_t, t) = make_inputs((4, 25))
    monkeypatch.setitem(linear_losses.CHUNK_ELEMENTS, "cpu", 16 * 11)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        masked_cross_entropy(hidden, data, x_t, t, mask_token=MASK, head=head).backward()
    row_counts = [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::addmm"]
    assert sum(row_counts) == (x_t == MASK).sum() and max(row_counts) <= 16


def test_meta_tensors_are_not_read():
    with torch.device("meta"):
        hidden, head, arguments = make_inputs()
    masked_cross_entropy(hidden, *arguments, mask_token=MASK, head=head).backward()
    assert head.weight.grad.shape == head.weight.shape


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "head takes hidden states of width 3", lambda: {"head": nn.Linear(3, 11)}),
        (ValueError, "data must hold tokens from 0 to 1", lambda: {"head": nn.Linear(WIDTH, 2)}),
        (ValueError, "head is on device meta", lambda: {"head": nn.Linear(WIDTH, 11, device="meta")}),
        (TypeError, "head has dtype torch.float16", lambda: {"head": nn.Linear(WIDTH, 11).half()}),
        (TypeError, "head must be callable", lambda: {"head": torch.ones(11, WIDTH)}),
        (ValueError, "head's output must have", lambda: {"head": lambda hidden: hidden.sum(0)}),
        (TypeError, "mask_token must be an integer", lambda: {"mask_token": None}),
        (ValueError, "t must lie in", lambda: {"t": torch.tensor([0.5, 0.5, 999.0])}),
    ],
)
def test_bad_input(error, message, change):
    hidden, head, (data, x_t, t) = make_inputs()
    with pytest.raises(error, match=message):
        masked_cross_entropy(hidden, data, x_t, **{"t": t, "mask_token": MASK, "head": head} | change())
