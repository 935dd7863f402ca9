"""Lazy noise matches the documented generator, and is Gaussian."""

import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import fmkernels as fm
from fmkernels import backends
from fmkernels.backends.philox import philox
from fmkernels.formula import field, program, store
from fmkernels.ops import plan

# Philox4x32-10's known answers, from the Random123 distribution (Salmon, Moraes, Dror and Shaw).
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def apply_box_muller(words):
    values = []
    for radius_bits, angle_bits in (words[:2], words[2:]):
        radius, angle = (
            math.sqrt(-2 * math.log((radius_bits + 0.5) / 2**32)),
            2 * math.pi * angle_bits / 2**32,
        )
        values += [radius * math.cos(angle), radius * math.sin(angle)]
    return values


@pytest.mark.parametrize("counter, key, answer", KNOWN_ANSWERS)
def test_known_answers(counter, key, answer):
    assert [word.item() for word in philox(counter, torch.tensor(key))] == answer


def test_the_first_values_come_from_the_known_answer(backend):
    assert fm.lazy_noise(torch.empty(4), seed=0).tensor().tolist() == pytest.approx(
        apply_box_muller(KNOWN_ANSWERS[0][2]), abs=1e-4
    )


@pytest.mark.parametrize("seed", [1, 2**64 - 1, -5, 0x299F31D0A4093822])
def test_backends_agree(backend, seed):
    noise = fm.lazy_noise(torch.empty(5003), seed=seed)
    actual = noise.tensor()
    with fm.use_backend("reference"):
        assert_close(actual, noise.tensor(), rtol=0, atol=1e-3 if actual.is_cuda else 4e-6)


def test_noise_does_not_repeat_after_2_to_the_32_elements(fast_backend):
    zeros = torch.zeros(()).expand(2**12 + 1, 2**20)
    variances = fm.regression_loss(zeros, fm.lazy_noise(zeros, seed=0), reduction="sample")
    assert variances[0] not in (variances[2**11], variances[2**12])
    assert variances.mean().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("start", [2**34 - 101, 2**34 - 256, 2**40 + 2])
def test_counter_carries_into_its_high_word(backend, start, monkeypatch):
    """The second row is moved to element `start`, so that those before it need not be generated."""
    if backend == "reference":
        pytest.skip("it generates every element")
    monkeypatch.setattr(plan, "get_contiguous_strides", lambda shape: (start, 1))
    noise = fm.lazy_noise(torch.empty(2, 600), seed=5)
    identity = program(store(field("noise"), like=field("noise")))
    (actual,) = plan.Plan(identity, {"noise": noise}, noise, (), backends.get_forced_backend()).launch(
        [noise]
    )
    expected = []
    for counter in range(start // 4, start // 4 + 151):
        words = philox([counter % 2**32, counter >> 32, 0, 0], torch.tensor([5, 0]))
        expected += apply_box_muller([word.item() for word in words])
    assert actual[1].tolist() == pytest.approx(expected[start % 4 :][:600], abs=1e-3)


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 16, 24), (5, 601), (40, 2)])
def test_each_op_sees_the_same_values_in_any_layout(backend, shape):
    data = torch.zeros(shape[::-1]).permute(*reversed(range(len(shape))))
    noise = fm.lazy_noise(data, seed=3)
    values = fm.lazy_noise(torch.empty(data.numel()), seed=3).tensor().view(shape)
    assert torch.equal(noise.tensor(), values)
    assert torch.equal(fm.interpolate(noise, data, torch.zeros(shape[:2])), values)
    assert torch.equal(fm.interpolate(noise, data.contiguous(), torch.zeros(shape[0])), values)
    assert fm.flow_matching_loss(-values, noise, data, 0.5) < 1e-13


def test_seeding():
    like = torch.empty(100)

    def draw_twice(seed):
        torch.manual_seed(seed)
        return torch.stack([fm.lazy_noise(like).tensor() for _ in range(2)])

    assert torch.equal(draw_twice(1), draw_twice(1))
    assert torch.cat([draw_twice(1), draw_twice(2)]).unique().numel() == 400
    state = torch.get_rng_state()
    first, second = (
        fm.lazy_noise(like, generator=torch.Generator().manual_seed(5)).tensor() for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


def test_moments_and_tails(fast_backend):
    count = 2**23
    values = fm.lazy_noise(torch.empty(count)).tensor().double()
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(values.pow(power).mean() - moment) < 4 * math.sqrt(variance / count)
    for bound in (2, 3, 4, 4.5):
        expected = 2 * stats.norm.sf(bound) * count
        assert abs((values.abs() > bound).sum() - expected) < 4 * math.sqrt(expected)
    assert stats.kstest(values[: 2**19].cpu().numpy(), "norm").pvalue > 1e-3


def test_independence(fast_backend):
    count = 2**20
    a, b = (fm.lazy_noise(torch.empty(count), seed=seed).tensor().double() for seed in (7, 8))
    for other in [b, *(a.roll(lag) for lag in (1, 2, 3, 4, 32, 128, 2048, 8192))]:
        assert abs((a * other).mean()) < 4 / math.sqrt(count)
        assert abs(((a**2 - 1) * (other**2 - 1)).mean()) < 8 / math.sqrt(count)
