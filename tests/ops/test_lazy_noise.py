"""The seed of lazy noise: how it is drawn, and how autograd saves it."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fmkernels as fm


def test_seeds_differ_across_calls_ranks_and_threads():
    def draw_seed(generator):
        return fm.lazy_noise(torch.empty(1), generator=generator).seed.item()

    generators = [torch.Generator().manual_seed(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        seeds = list(pool.map(draw_seed, [x for x in generators for _ in range(100)]))
    assert len({*seeds, *range(8)}) == 808
    assert draw_seed(torch.Generator().manual_seed(0)) in seeds[:100]


def test_noise_compiles_once_and_pickles():
    data = torch.zeros(2, 5)
    first, second = (fm.lazy_noise(data, seed=seed) for seed in (3, 4))
    compiled = torch.compile(lambda x: fm.interpolate(x, data, 0.0), fullgraph=True, backend="aot_eager")
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = compiled(second)
    assert torch.equal(result, fm.lazy_noise(data, seed=4).tensor())
    assert torch.equal(result, pickle.loads(pickle.dumps(second)).tensor())


@pytest.mark.parametrize(("reduction", "scale"), list(itertools.product(["mean", "sample"], [1, 3])))
def test_writing_the_seed_before_backward_raises(backend, reduction, scale):
    pred = torch.zeros(2, 5, requires_grad=True)
    noise = fm.lazy_noise(pred)
    values, loss = noise.tensor(), scale * fm.regression_loss(pred, noise, reduction=reduction).mean()
    noise.seed.random_()
    if backend == "reference":  # It saves the values.
        torch.testing.assert_close(torch.autograd.grad(loss, pred)[0], -scale / 5 * values)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_noise_from_inference_mode_can_be_trained_on(backend):
    pred = torch.zeros(2, 5, requires_grad=True)
    with torch.inference_mode():
        noise = fm.lazy_noise(pred)
    (3 * fm.regression_loss(pred, noise)).backward()
    torch.testing.assert_close(pred.grad, -0.6 * noise.tensor())


@pytest.mark.parametrize(
    "operation",
    [lambda x: x[:1], lambda x: 2 * x, lambda x: torch.ones(2) * x, lambda x: x - 1, lambda x: -x],
)
def test_tensor_operations_name_the_fix(operation):
    with pytest.raises(TypeError, match=r"noise\.tensor\(\)"):
        operation(fm.lazy_noise(torch.empty(2)))
