"""Properties of the sampler that only a CUDA device can show."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from tests.sampling.models import cosine_model, sine_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def test_two_call_guidance_with_cuda_graph_model():
    x, options = torch.randn(4, 8, device="cuda"), {"steps": 6, "guidance": 3.0}
    model, uncond = (torch.compile(each, mode="reduce-overhead") for each in (sine_model, cosine_model))
    actual = fm.sample(model, x, uncond=uncond, **options)
    assert_close(actual, fm.sample(sine_model, x, uncond=cosine_model, **options), atol=1e-4, rtol=0)


def test_long_solve_never_synchronizes_and_can_be_captured():
    x, mask = torch.randn(3, 8, device="cuda"), torch.tensor([True, False, False], device="cuda")
    options = {"guidance": fm.Guidance(2.0, rescale=0.5), "uncond": cosine_model, "frozen": mask}

    def solve():
        return fm.sample(sine_model, x, steps=70, inpaint=fm.Inpaint(x, mask.flip(0)), **options)

    expected, graph = solve(), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = solve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        captured = solve()
    graph.replay()
    assert torch.equal(actual, expected) and torch.equal(captured, expected)


def test_sde_step_toward_noise_is_nan_for_device_times_and_raises_for_host_times():
    x = torch.ones(2, 3, device="cuda")
    x_next = fm.sde_step(x, x, 0.5, torch.tensor([0.6, 0.4], device="cuda"), eta=0.7)[0]
    assert x_next.isnan().tolist() == [[False] * 3, [True] * 3]
    with pytest.raises(ValueError, match="path="):
        fm.sde_step(x, x, 0.5, torch.tensor(0.4), eta=0.7)
