"""Ordered decoding, and `head=` in `discrete.sample`."""

import math
import types
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fmkernels as fm
from fmkernels.discrete import sample
from fmkernels.discrete.ordered import ORDERS

MASK = 7


class Backbone(nn.Module):
    """Maps [B, L] tokens to hidden states that depend on the position and on both neighbors."""

    def __init__(self, length, width=6):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(20, width), torch.randn(length, width)

    def forward(self, x, t, bias=0.0):
        hidden = self.embedding(x.long()) + self.positions
        return hidden + hidden.roll(1, 1) * hidden.roll(-1, 1) + bias


def decode_like_llada(model, x, prompt_length, block_size, steps):
    """Decodes one sequence at temperature 0, by the low-confidence remasking of arXiv 2502.09992."""
    x, starts = x.clone(), range(prompt_length, len(x), block_size)
    for start in starts:
        block, step_count = x[start : start + block_size], steps // len(starts)
        for step in range(step_count):
            confidence, tokens = (
                model(x[None], None)[0, start : start + block_size].double().softmax(-1).max(-1)
            )
            count = len(block) // step_count + (step < len(block) % step_count)
            index = confidence.where(block == MASK, -math.inf).topk(count).indices
            block[index] = tokens[index]
    return x


def test_confidence_decoding_equals_llada_for_prompts_of_different_lengths(discrete_backend):
    backbone, head, prompt_lengths = Backbone(12), nn.Linear(6, 20), [2, 5, 7]
    head.bias.data[MASK] = -1e4
    x = torch.randint(MASK, (3, 12)).masked_fill(
        torch.arange(12) >= torch.tensor(prompt_lengths)[:, None], MASK
    )

    def model(x, t):
        return head(backbone(x, t))

    expected = torch.stack([decode_like_llada(model, *pair, 5, 4) for pair in zip(x, prompt_lengths)])
    options = {"steps": 4, "mask_token": MASK, "order": "confidence", "block_size": 5, "temperature": 0}
    assert sample(model, x, **options).equal(expected)
    assert sample(backbone, x, head=head, **options).equal(expected)


@pytest.mark.parametrize("order", ["confidence", "margin", "entropy"])
def test_ranking_resolves_probabilities_that_round_to_1(discrete_backend, order):
    logits = torch.tensor([[[0.0, 20.0], [0.0, 26.0], [23.0, 0.0]]])
    options = {"mask_token": 2, "order": order, "temperature": 0, "trajectory": True}
    states = sample(lambda x, t: logits, torch.full((1, 3), 2), steps=3, **options)
    assert states[1:, 0].tolist() == [[2, 1, 2], [2, 1, 0], [1, 1, 0]]


def test_temperature_0_takes_the_first_of_equal_logits(discrete_backend):
    logits = torch.tensor([0.0, 1.0, 1.0]).expand(1, 8, 3)
    options = {"mask_token": 3, "order": "confidence", "temperature": 0}
    assert (sample(lambda x, t: logits, torch.full((1, 8), 3), steps=1, **options) == 1).all()


def test_blocks_share_the_steps_and_start_at_the_first_masked_position():
    x = torch.tensor([[0, 0] + [MASK] * 7 + [0], [MASK] * 3 + [0] * 7, [0] * 10])
    states = sample(Backbone(10), x, steps=5, mask_token=MASK, block_size=5, trajectory=True)
    is_revealed = states[1:] != states[:-1]
    assert is_revealed.sum(2).T.tolist() == [[2, 2, 1, 1, 1], [1, 1, 1, 0, 0], [0] * 5]
    assert not is_revealed[:3, 0, 7:].any()


def disable_host_reads(patch):
    """Makes the sampler select a fixed number of rows, as it does on a GPU."""
    patch.setattr("fmkernels.discrete.posterior.can_read_values", lambda *_: False)


@settings(max_examples=16)
@given(
    st.integers(1, 7),
    st.sampled_from(ORDERS),
    st.sampled_from([None, 1, 3, 50]),
    st.integers(0, 2),
    st.sampled_from([{"temperature": 0}, {}, {"temperature": 2.0, "top_k": 4, "top_p": 0.8}]),
    st.sampled_from(["logits", "head", "head without host reads"]),
    st.booleans(),
)
def test_matches_reference(
    discrete_backend, length, order, block_size, extra_steps, options, mode, is_guided
):
    backbone, head = Backbone(length), nn.Linear(6, 20)
    x = torch.randint(MASK, (2, length), dtype=torch.int32).masked_fill(torch.rand(2, length) < 0.8, MASK)
    steps = math.ceil(length / (block_size or length)) + extra_steps
    options = {**options, "steps": steps, "mask_token": MASK, "order": order, "block_size": block_size}
    options.update(
        frozen=torch.rand(2, length) < 0.1, head=None if mode == "logits" else head, trajectory=True
    )
    if is_guided:
        options.update(guidance=torch.tensor([2.0, 0.5]), uncond_kwargs={"bias": 0.5})
    model = backbone if options["head"] else lambda *arguments, **kwargs: head(backbone(*arguments, **kwargs))
    results = []
    with pytest.MonkeyPatch.context() as patch:
        if mode == "head without host reads":
            disable_host_reads(patch)
        for ops in (fm.discrete, fm.reference.discrete):
            torch.manual_seed(length)
            results.append(ops.sample(model, x, **options))
    assert results[0].equal(results[1]) and results[0].dtype == torch.int32
    assert ((results[0][-1] == MASK) == (options["frozen"] & (x == MASK))).all()


@pytest.mark.parametrize("can_read", [True, False])
@pytest.mark.parametrize(
    ("options", "max_share"),
    [
        ({"mask_token": MASK}, 0.2),
        ({"mask_token": MASK, "corrector": 1.0}, 0.5),
        ({"mask_token": MASK, "block_size": 250}, 0.13),
        ({"mask_token": MASK, "block_size": 250, "order": "margin"}, 0.25),
        ({"mask_token": MASK, "order": "entropy"}, 0.57),
        ({}, 0.45),
    ],
    ids=str,
)
def test_head_computes_few_rows_and_the_same_tokens(fast_backend, options, max_share, can_read, monkeypatch):
    backbone, head, x, row_counts = Backbone(1000), nn.Linear(6, 20), torch.full((4, 1000), MASK), []
    backbone.double().positions, _ = backbone.positions.double(), head.double()
    if not can_read:
        disable_host_reads(monkeypatch)

    def count_rows(hidden):
        row_counts.append(len(hidden))
        return head(hidden).float()

    torch.manual_seed(0)
    actual = sample(
        lambda x, t: types.SimpleNamespace(last_hidden_state=backbone(x, t)),
        x,
        steps=8,
        head=count_rows,
        **options,
    )
    torch.manual_seed(0)
    assert actual.equal(sample(lambda x, t: head(backbone(x, t)).float(), x, steps=8, **options))
    assert len(row_counts) == 8 and sum(row_counts) <= max_share * 8 * x.numel()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("block_size", [None, 4])
def test_reads_no_tensor_on_the_host(order, block_size):
    with torch.device("meta"):
        backbone, head, x = Backbone(40), nn.Linear(6, 20), torch.full((4, 40), MASK)
    options = {"mask_token": MASK, "order": order, "block_size": block_size, "top_k": 3, "top_p": 0.5}
    assert sample(backbone, x, steps=3, head=head, **options).is_meta


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (3,), (2, 3, 2)])
def test_any_token_shape(shape):
    options = {"mask_token": 2, "order": "confidence", "block_size": 3}
    result = sample(lambda x, t: torch.randn(*x.shape, 2), torch.full(shape, 2), steps=2, **options)
    assert result.shape == shape and (result < 2).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            lambda x, t: torch.ones(1, 4, 6).bfloat16(),
            "head has dtype torch.float32, but the hidden states have",
        ),
        (lambda x, t: SimpleNamespace(logits=torch.ones(1, 4, 20)), r"last_hidden_state \(with head\)"),
    ],
    ids=["dtype", "logits"],
)
def test_output_that_the_head_cannot_take_raises(model, message):
    with pytest.raises(TypeError, match=message):
        sample(model, torch.full((1, 4), MASK), steps=2, mask_token=MASK, head=nn.Linear(6, 20))


def test_head_of_the_wrong_width_raises():
    with pytest.raises(ValueError, match=r"head takes hidden states of width 5; got shape \[1, 4, 6\]"):
        sample(Backbone(4), torch.full((1, 4), MASK), steps=2, mask_token=MASK, head=nn.Linear(5, 20))
