"""What only a GPU can show about the discrete ops."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def test_training_and_sampling_do_not_synchronize():
    with torch.device("cuda"):
        logits, data, t = (
            torch.randn(2, 8, 301, requires_grad=True),
            torch.randint(300, (2, 8)),
            torch.rand(2),
        )
        options = {"guidance": t, "uncond": lambda x, t: -logits, "corrector": 1.0, "source": torch.rand(301)}
    for mode in ("default", "error"):  # The first pass compiles the kernels.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            x_t = fm.discrete.interpolate(300, data, t)
            fm.discrete.generalized_kl_loss(logits, data, x_t, t, mask=x_t == 300).backward()
            fm.discrete.masked_cross_entropy(logits, data, x_t, t, mask_token=300, mask=data > 0).backward()
            fm.discrete.sample(lambda x, t: logits.repeat(1, 4, 1), x_t.repeat(1, 4), steps=3)
            fm.discrete.sample(lambda x, t: logits, x_t, steps=3, frozen=x_t != 300, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def make_language_model(width=64, vocabulary_size=1001, dtype=torch.float32):
    with torch.device("cuda"):
        return torch.nn.Embedding(vocabulary_size, width, dtype=dtype), torch.nn.Linear(
            width, vocabulary_size, dtype=dtype
        )


@pytest.mark.parametrize("order", ["random", "confidence", "margin", "entropy"])
@pytest.mark.parametrize("block_size", [None, 40])
def test_masked_decoding_does_not_synchronize_and_is_captured(order, block_size):
    embedding, head = make_language_model()
    positions, x = torch.randn(200, 64, device="cuda"), torch.full((4, 200), 1000, device="cuda")
    options = {
        "steps": 4,
        "mask_token": 1000,
        "order": order,
        "block_size": block_size,
        "head": head,
        "top_p": 0.9,
    }

    def model(x, t):
        return embedding(x.roll(1, 1)) + positions

    sampler = fm.GraphSampler(model, sample_function=fm.discrete.sample, **options)
    for prompt_length in (50, 90, 170):
        x[0, :prompt_length] = x[1:, :60] = 3
        torch.manual_seed(prompt_length)
        actual = sampler(x)
        torch.manual_seed(prompt_length)
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = fm.discrete.sample(model, x, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert actual.equal(expected) and (actual != 1000).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_head_loss_matches_reference_eagerly_and_in_a_cuda_graph(dtype):
    _, head = make_language_model(256, 50_257)
    hidden, t = torch.randn(8, 1024, 256, device="cuda", requires_grad=True), torch.rand(8, device="cuda") / 2
    data = torch.randint(50_256, (8, 1024), device="cuda")
    x_t = data.clone()

    def compute_gradients(ops, is_autocast=True):
        with torch.autocast("cuda", dtype, enabled=is_autocast, cache_enabled=False):
            loss = ops.masked_cross_entropy(
                hidden, data, x_t, t, mask_token=50_256, head=head, exclude_mask_token=True
            )
        return loss.detach(), *torch.autograd.grad(loss * 1024, [hidden, head.weight, head.bias])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_gradients(fm.discrete)
    with torch.cuda.graph(graph, stream=stream):
        captured = compute_gradients(fm.discrete)
    x_t.copy_(fm.discrete.interpolate(50_256, data, t))
    graph.replay()
    expected = compute_gradients(fm.reference.discrete, is_autocast=False)
    for results in (captured, compute_gradients(fm.discrete)):
        for actual, expected_value in zip(results, expected):
            assert (actual - expected_value).norm() < 2 * torch.finfo(dtype).eps * expected_value.norm()


def test_more_than_2_to_the_31_logits_need_no_memory_beyond_the_gradient():
    with torch.device("cuda"):
        logits = torch.randn(2, 21_500, 50_257, dtype=torch.bfloat16, requires_grad=True)
        data, x_t = torch.randint(50_257, (2, 2, 21_500))
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    (gradient,) = torch.autograd.grad(
        fm.discrete.generalized_kl_loss(logits, data, x_t, 0.5, reduction="sum"), logits
    )
    assert torch.cuda.max_memory_allocated() - allocated_before < 1.002 * logits.nbytes
    rows = logits[-1, -4:].detach().double().requires_grad_()
    fm.reference.discrete.generalized_kl_loss(
        rows, data[-1, -4:], x_t[-1, -4:], 0.5, reduction="sum"
    ).backward()
    assert_close(gradient[-1, -4:].double(), rows.grad, rtol=0.01, atol=0)
    tokens = fm.discrete.euler_step(x_t, logits, 0.5, 1.0, temperature=0)
    assert logits.gather(-1, tokens[..., None])[..., 0].equal(logits.amax(-1))


def test_time_out_of_range_gives_nan_loss():
    with torch.device("cuda"):
        tokens, t = torch.zeros(2, 3, dtype=torch.long), torch.tensor([0.5, 500.0])
        losses = fm.discrete.generalized_kl_loss(torch.randn(2, 3, 5), tokens, tokens, t, reduction="sample")
    assert losses.isnan().tolist() == [False, True]


def test_nan_logits_fail_a_device_side_assertion():
    code = (
        "import torch, fmkernels as fm; torch.set_default_device('cuda');"
        "fm.discrete.euler_step(torch.tensor([0]), torch.full((1, 2), torch.nan), 0.0, 1.0).item()"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert process.returncode and "logits are NaN" in process.stdout + process.stderr
