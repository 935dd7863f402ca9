import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.discrete import generalized_kl_loss, masked_cross_entropy, rows

reference_loss = fm.reference.discrete.generalized_kl_loss
PATHS = [fm.LinearPath(0.1), fm.CosinePath().reversed(), fm.PolynomialPath(3), fm.LinearVPPath(), fm.VPPath()]


def make_inputs(shape=(2, 3), vocabulary_size=11, dtype=torch.float32):
    logits = (3 * torch.randn(*shape, vocabulary_size)).to(dtype)
    data, noise = torch.randint(vocabulary_size, (2, *shape))
    return logits, data, torch.where(torch.rand(shape) < 0.5, data, noise), 0.05 + 0.9 * torch.rand(shape[0])


def compute_loss_and_gradient(loss_function, logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    loss = loss_function(logits, *arguments, **options)
    grad_output = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    return loss, torch.autograd.grad(loss, logits, grad_output)[0]


def assert_matches_reference(logits, *arguments, **options):
    original, name = (
        logits.clone(),
        "masked_cross_entropy" if "mask_token" in options else "generalized_kl_loss",
    )
    loss, gradient = compute_loss_and_gradient(getattr(fm.discrete, name), logits, *arguments, **options)
    expected = compute_loss_and_gradient(
        getattr(fm.reference.discrete, name), logits.double(), *arguments, **options
    )
    assert (loss.dtype, gradient.dtype) == (torch.float32, logits.dtype)
    assert_close(loss.double(), expected[0], rtol=1e-5, atol=1e-6)
    limits = torch.finfo(logits.dtype)
    assert_close(
        gradient.double(),
        expected[1],
        rtol=limits.eps + 1e-5,
        atol=limits.eps * limits.tiny + 1e-6 / logits.shape[-1],
    )
    assert_close(logits, original, rtol=0, atol=0, equal_nan=True)


def test_worked_values(loss_backend):
    logits = torch.tensor([0.5, 0.3, 0.2]).log().expand(2, 3)
    losses = generalized_kl_loss(logits, torch.tensor([0, 0]), torch.tensor([1, 0]), 0.5, reduction="none")
    assert_close(losses, torch.tensor([0.786294, 1.0]))


LAYOUTS = {
    "contiguous": lambda x: x,
    "padded vocabulary": lambda x: torch.nn.functional.pad(x, (0, 5), value=math.nan)[..., : x.shape[-1]],
    "shifted sequence": lambda x: torch.nn.functional.pad(x, (0, 0, 1, 0), value=math.nan)[..., 1:, :],
    "offset": lambda x: torch.nn.functional.pad(x, (3, 0), value=math.nan)[..., 3:],
    "transposed": lambda x: x.mT.contiguous().mT,
    "sequence first": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.integers(1, 70),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(PATHS),
    st.sampled_from(["mean", "sum", "sample", "none"]),
    st.booleans(),
)
def test_matches_reference(loss_backend, shape, vocabulary_size, dtype, layout, path, reduction, is_masked):
    logits, *arguments = make_inputs(shape, vocabulary_size, dtype)
    options = {"mask": torch.rand(shape[:2]) < 0.7, "weight": torch.rand(shape)} if is_masked else {}
    assert_matches_reference(LAYOUTS[layout](logits), *arguments, path=path, reduction=reduction, **options)


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.integers(2, 70),
    st.integers(0, 80),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(PATHS),
    st.sampled_from(["mean", "sum", "sample", "none"]),
    st.booleans(),
    st.booleans(),
)
def test_masked_cross_entropy_matches_reference(
    loss_backend,
    shape,
    vocabulary_size,
    mask_token,
    dtype,
    layout,
    path,
    reduction,
    is_masked,
    is_excluded,
):
    logits, data, _, t = make_inputs(shape, vocabulary_size, dtype)
    data = data.where(data != mask_token, (mask_token + 1) % vocabulary_size)
    options = {"mask": torch.rand(shape[:2]) < 0.7, "weight": torch.rand(shape)} if is_masked else {}
    options.update(mask_token=mask_token, exclude_mask_token=is_excluded, path=path, reduction=reduction)
    x_t = fm.discrete.interpolate(mask_token, data, 0.3)
    assert_matches_reference(LAYOUTS[layout](logits), data, x_t, t, **options)


def test_masked_cross_entropy_worked_values(loss_backend):
    logits = torch.tensor([[0.5, 0.3, 0.2], [math.nan] * 3, [math.nan] * 3]).log()
    arguments, mask = (torch.tensor([0, 0, -100]), torch.tensor([2, 0, 2]), 0.5), torch.arange(3) < 2
    assert_close(
        masked_cross_entropy(logits, *arguments, mask_token=2, mask=mask), torch.tensor(1.386294 / 2)
    )
    logits[0, 2] = math.nan  # An excluded column may hold any value.
    loss, gradient = compute_loss_and_gradient(
        masked_cross_entropy, logits, *arguments, mask_token=2, mask=mask, exclude_mask_token=True
    )
    assert_close(loss, torch.tensor(-math.log(5 / 8)))
    assert_close(gradient, torch.tensor([[-3 / 16, 3 / 16, 0], [0, 0, 0], [0, 0, 0]]))


def test_masked_cross_entropy_is_the_llada_loss(loss_backend):
    logits, data, _, t = make_inputs((3, 9))
    x_t = fm.discrete.interpolate(10, data.clamp_(max=9), t)
    terms = torch.nn.functional.cross_entropy(logits.mT, data, reduction="none") / (1 - t[:, None])
    assert_close(masked_cross_entropy(logits, data, x_t, t, mask_token=10), terms[x_t == 10].sum() / 27)


def test_masked_cross_entropy_has_second_derivatives():
    logits, data, _, t = make_inputs((2, 2), 4, torch.float64)
    x_t = data.clamp_(max=2).masked_fill(torch.tensor([[True, False], [True, True]]), 3)

    def compute_loss(logits, t):
        return masked_cross_entropy(logits, data, x_t, t, mask_token=3, exclude_mask_token=True)

    inputs = logits.requires_grad_(), t.double().requires_grad_()
    assert torch.autograd.gradcheck(compute_loss, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(compute_loss, inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_several_blocks_and_chunks(loss_backend, layout, monkeypatch):
    monkeypatch.setitem(rows.CHUNK_ELEMENTS, "cpu", 9000)
    logits, data, x_t, t = make_inputs((2, 3), 4203, torch.bfloat16)
    data[0], x_t[0] = torch.tensor([0, 4202, 4100]), torch.tensor([4202, 0, 4100])
    assert_matches_reference(LAYOUTS[layout](logits), data, x_t, t, reduction="none")
    x_t[:, ::2] = 4150
    assert_matches_reference(LAYOUTS[layout](logits), data, x_t, t, mask_token=4150, exclude_mask_token=True)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_excluded_logits(loss_backend, fill):
    logits, data, _, t = make_inputs((2, 3), 40)
    logits[..., 2:] = logits[0, 0, 1] = fill
    assert_matches_reference(logits, data * 0, torch.tensor([[0, 39, 1], [39, 0, 1]]), t, reduction="none")


@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_confident_prediction_does_not_cancel(loss_backend, offset):
    logits, tokens = torch.tensor([[30.0, 0.0, 0.0]]) + offset, torch.tensor([0])
    loss, gradient = compute_loss_and_gradient(generalized_kl_loss, logits, tokens, tokens, 0.0)
    assert_close(loss, torch.tensor(2 * math.exp(-30)), rtol=1e-5, atol=0)
    assert_close(gradient, math.exp(-30) * torch.tensor([[-1.0, 0.5, 0.5]]), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "path", [fm.CosinePath(), fm.AffinePath(lambda t: (t * math.pi / 2).sin(), torch.cos)]
)
def test_rate_is_accurate_near_the_data(path):
    logits, data, x_t, _ = make_inputs()
    t = torch.tensor([1 - 2**-14, 1 - 2**-12])
    expected = reference_loss(logits.double(), data, x_t, t, path=path, reduction="sample")
    actual = generalized_kl_loss(logits, data, x_t, t, path=path, reduction="sample")
    assert_close(actual, expected.float(), rtol=1e-5, atol=0)


def test_masked_token_reaches_no_value_or_gradient(loss_backend):
    logits, data, x_t, _ = make_inputs()
    mask, t, weight = torch.tensor([[True, False, True]] * 2), torch.full((2, 3), 0.5), torch.ones(2, 3)
    expected = generalized_kl_loss(logits[:, ::2], data[:, ::2], x_t[:, ::2], 0.5)
    logits[:, 1], data[:, 1], x_t[:, 1], t[:, 1], weight[:, 1] = math.nan, -100, 10**12, 1.0, math.nan
    inputs = [tensor.requires_grad_() for tensor in (logits, t, weight)]
    loss = generalized_kl_loss(logits, data, x_t, t, mask=mask, weight=weight)
    assert_close(loss, expected)
    for gradient in torch.autograd.grad(loss, inputs):
        assert gradient.isfinite().all() and not gradient[:, 1].any() and gradient[:, 0].any()
    assert generalized_kl_loss(logits, data, x_t, t, mask=torch.zeros(2, dtype=torch.bool)) == 0


def test_denominator_makes_microbatches_add_up():
    logits, data, x_t, t = make_inputs((3, 4))
    parts = zip(*(tensor.split([1, 2]) for tensor in (logits, data, x_t, t)))
    losses = [generalized_kl_loss(*part, denominator=n) for part, n in zip(parts, (12, torch.tensor(12)))]
    assert_close(sum(losses), generalized_kl_loss(logits, data, x_t, t))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_batch(loss_backend, shape):
    loss, gradient = compute_loss_and_gradient(generalized_kl_loss, *make_inputs(shape))
    assert loss == 0 and gradient.shape == (*shape, 11)


def test_fp16_gradient_is_scaled_before_rounding(loss_backend):
    logits, *arguments = make_inputs(dtype=torch.float16)
    loss = generalized_kl_loss(logits.requires_grad_(), *arguments, denominator=2.0**24)
    (expected,) = torch.autograd.grad(generalized_kl_loss(logits, *arguments, reduction="sum"), logits)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss * 2.0**24, logits, retain_graph=True)[0], expected)


def test_derivatives_in_every_mode():
    logits, data, x_t, t = make_inputs((2, 2), 3, torch.float64)
    mask = torch.tensor([[True, False], [True, True]])

    def compute_loss(logits, t, power):
        path = fm.AffinePath(lambda t: t**power, lambda t: 1 - t**power)
        return generalized_kl_loss(logits, data, x_t, t, path=path, mask=mask, reduction="sample")

    inputs = [x.double().requires_grad_() for x in (logits, t, torch.tensor(1.5))]
    assert torch.autograd.gradcheck(compute_loss, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compute_loss, inputs)
    tangent = torch.randn_like(logits)
    _, actual = torch.func.jvp(lambda x: generalized_kl_loss(x, data, x_t, t), (logits,), (tangent,))
    assert_close(actual, torch.func.jvp(lambda x: reference_loss(x, data, x_t, t), (logits,), (tangent,))[1])
    per_sample = torch.vmap(generalized_kl_loss)(logits, data, x_t, t)
    assert_close(per_sample, generalized_kl_loss(logits, data, x_t, t, reduction="sample"))


def test_compiles_as_one_graph(loss_backend):
    logits, *arguments = make_inputs()
    options = {"path": fm.CosinePath(), "mask": torch.rand(2, 3) < 0.7}
    compiled = torch.compile(generalized_kl_loss, fullgraph=True, backend="aot_eager")
    sliced = LAYOUTS["offset"](logits)
    expected = compute_loss_and_gradient(generalized_kl_loss, sliced, *arguments, **options)
    assert_close(compute_loss_and_gradient(compiled, sliced, *arguments, **options), expected)


def test_saves_only_per_token_tensors_besides_the_logits(discrete_backend):
    logits, *arguments = make_inputs(vocabulary_size=100)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        generalized_kl_loss(logits.requires_grad_(), *arguments)
    assert [x.data_ptr() for x in saved if x.numel() > 2 * 6] == [logits.data_ptr()]


def test_small_batch_saves_one_tensor_in_place_of_the_logits():
    logits, *arguments = make_inputs(vocabulary_size=100)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        generalized_kl_loss(logits.requires_grad_(), *arguments)
    assert [x.nbytes for x in saved if x.numel() > 6] == [logits.nbytes]


@pytest.mark.parametrize(
    "options", [None, {"mask_token": 3}, {"mask_token": 3, "exclude_mask_token": True}], ids=str
)
def test_small_batch_has_second_derivatives(options):
    logits, data, x_t, t = make_inputs((3, 4), 4)
    data, x_t, direction = (
        data.clamp(max=2),
        x_t.masked_fill(torch.rand(3, 4) < 0.5, 3),
        torch.randn_like(logits),
    )
    name, results = "masked_cross_entropy" if options else "generalized_kl_loss", []
    for ops, x in [(fm.discrete, logits.clone()), (fm.reference.discrete, logits.double())]:
        loss = getattr(ops, name)(x.requires_grad_(), data, x_t, t, **options or {})
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append(torch.autograd.grad((gradient * direction).sum(), x)[0].float())
    assert_close(*results)


@pytest.mark.parametrize("offset", [-200.0, -20.0, 15.0, 200.0])
def test_logits_far_from_0(loss_backend, offset):
    logits, *arguments = make_inputs()
    assert_matches_reference(logits / 2 + offset, *arguments, reduction="none")
    assert_matches_reference(logits * 20, *arguments, reduction="none")


@pytest.mark.parametrize("token", [-1, 11, 2**32])
def test_unchecked_token_gives_nan_in_its_row_only(loss_backend, token, monkeypatch):
    """A GPU cannot check the tokens without synchronizing. On the CPU, this disables the check."""
    monkeypatch.setattr("fmkernels.discrete.token_losses.check_token_range", lambda *_: None)
    monkeypatch.setattr("fmkernels.discrete.chunked_loss.can_read_values", lambda *_: False)
    logits, data, x_t, t = make_inputs()
    data[0, 0] = x_t[1, 2] = token
    losses, gradient = compute_loss_and_gradient(generalized_kl_loss, logits, data, x_t, t, reduction="none")
    expected = torch.tensor([[True, False, False], [False, False, True]])
    assert losses.isnan().equal(expected) and gradient.isnan().equal(expected[..., None].expand(2, 3, 11))


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "data must be a tensor of integer tokens", lambda: {"data": torch.zeros(2, 3)}),
        (TypeError, "x_t must be a tensor of integer tokens", lambda: {"x_t": 3}),
        (TypeError, "logits must be a float32", lambda: {"logits": torch.zeros(2, 3, 4, dtype=torch.long)}),
        (ValueError, r"logits must have data's shape \[2, 3\]", lambda: {"logits": torch.zeros(2, 11, 3)}),
        (ValueError, r"x_t has shape \[2\]", lambda: {"x_t": torch.zeros(2, dtype=torch.long)}),
        (ValueError, "data must hold tokens from 0 to 10", lambda: {"data": torch.full((2, 3), -100)}),
        (ValueError, "x_t must hold tokens from 0 to 10", lambda: {"x_t": torch.full((2, 3), 11)}),
        (ValueError, "t must lie in", lambda: {"t": torch.tensor([0.5, 999.0])}),
        (ValueError, r"t has shape \[3\]", lambda: {"t": torch.rand(3)}),
        (ValueError, "infinite at t=1", lambda: {"t": 1.0}),
        (TypeError, "mask must be a boolean", lambda: {"mask": torch.ones(2)}),
        (ValueError, "weight has shape", lambda: {"weight": torch.ones(3)}),
        (ValueError, "reduction must be one of", lambda: {"reduction": "batchmean"}),
        (ValueError, "denominator requires", lambda: {"denominator": 2, "reduction": "sum"}),
        (ValueError, "alpha is a probability", lambda: {"path": fm.AffinePath(torch.exp, torch.cos)}),
        (ValueError, "path must have a schedule", lambda: {"path": fm.BridgePath(0.1)}),
    ],
)
def test_bad_input(error, message, change):
    with pytest.raises(error, match=message):
        generalized_kl_loss(**dict(zip(("logits", "data", "x_t", "t"), make_inputs())) | change())


@pytest.mark.parametrize("path", [fm.LinearPath(), fm.LinearPath().reversed()])
def test_fused_rate_ignores_a_masked_sample_at_the_data_endpoint(path):
    logits, data, x_t, t = make_inputs()
    t[1], weight, mask = float(not path.is_reversed), torch.tensor([2, math.nan]), torch.tensor([True, False])
    results = []
    for loss_function in (generalized_kl_loss, reference_loss):
        inputs = [x.clone().requires_grad_() for x in (logits, t, weight)]
        loss = loss_function(inputs[0], data, x_t, inputs[1], path=path, weight=inputs[2], mask=mask)
        results.append([loss, *torch.autograd.grad(loss, inputs)])
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_overflowed_data_logit_gives_nan(loss_backend):
    logits = torch.tensor([[math.inf, 0, 0]], dtype=torch.float16)
    assert generalized_kl_loss(logits, torch.tensor([0]), torch.tensor([1]), 0.5).isnan()
