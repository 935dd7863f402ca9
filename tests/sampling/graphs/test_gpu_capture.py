"""GraphSampler on real CUDA graphs: compiled models, threads, memory, and failed captures."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.subprocesses import run_in_new_process
from tests.sampling.graphs.models import Model, assert_near, compare_with_eager

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")

MIB = 2**20


def draw_gpu_normal(*shape):
    return torch.randn(*(shape or (4, 8, 64)), device="cuda")


def test_methods_guidance_and_noise():
    model = Model().cuda()
    for options in [{}, {"method": "heun"}, {"method": "unipc"}, {"eta": 0.5}]:
        compare_with_eager(
            model,
            lambda: (
                draw_gpu_normal(),
                {
                    "model_kwargs": {"shift": draw_gpu_normal(64)},
                    "uncond_kwargs": {"shift": draw_gpu_normal(64)},
                },
            ),
            steps=5,
            guidance=fm.Guidance(3.0, apg=fm.APG(momentum=-0.5)),
            **options,
        )


def test_autocast_sees_an_optimizer_step():
    model, x = Model().cuda(), draw_gpu_normal()
    sampler = fm.GraphSampler(model, steps=4)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            assert_near(sampler(x), fm.sample(model, x, steps=4))
        with torch.no_grad():
            model.layer.weight.mul_(1.5)


@run_in_new_process
def test_failed_capture_leaves_cuda_usable():
    class Synchronizing(Model):
        def forward(self, x, t):
            torch.cuda.current_stream().synchronize()
            return super().forward(x, t)

    with pytest.raises(RuntimeError, match="synchronizes"):
        fm.GraphSampler(Synchronizing().cuda(), steps=3)(draw_gpu_normal())
    assert draw_gpu_normal().isfinite().all()
    compare_with_eager(Model().cuda(), lambda: (draw_gpu_normal(), {}), steps=3, eta=0.5)
    torch.cuda.empty_cache()


@run_in_new_process
def test_eviction_threads_and_inference_mode():
    model = Model().cuda()
    sampler, errors = fm.GraphSampler(model, steps=3, max_graphs=2), []
    for batch_size in (1, 2, 3, 1, 2):
        x = draw_gpu_normal(batch_size, 8, 64)
        with torch.inference_mode(batch_size % 2 == 0):
            assert_near(sampler(x), fm.sample(model, x, steps=3))

    def serve():
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(50):
                    x = draw_gpu_normal(2, 8, 64)
                    assert_near(sampler(x), fm.sample(model, x, steps=3))
        except Exception as error:
            errors.append(error)

    sampler(draw_gpu_normal(2, 8, 64))
    threads = [threading.Thread(target=serve) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not errors, errors[0]


def test_compiled_model():
    compare_with_eager(torch.compile(Model().cuda()), lambda: (draw_gpu_normal(), {}), steps=4)


def test_sphere():
    path = fm.GeodesicPath(fm.manifolds.Sphere())
    compare_with_eager(
        Model().cuda(),
        lambda: (nn.functional.normalize(draw_gpu_normal(), dim=-1), {}),
        steps=4,
        path=path,
        method="midpoint",
    )


class WideModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(32768, 64), nn.Linear(64, 32768)  # Split-K uses the cuBLAS workspace.

    def forward(self, x, t, synchronize=False):
        if synchronize:
            torch.cuda.current_stream().synchronize()
        return self.up(self.down(x))


def measure_reserved_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.xfail(torch.__version__ < "2.12", reason="torch may keep each stream's cuBLAS workspace")
@run_in_new_process
def test_deleted_graph_samplers_free_their_memory():
    """Before torch 2.16, each capture stream's cuBLAS workspace is allocated in the graph's pool."""
    model, x = WideModel().to("cuda"), torch.randn(64, 32768, device="cuda")
    fm.sample(model, x, steps=2)
    baseline = measure_reserved_bytes()
    for _ in range(8):
        sampler = fm.GraphSampler(model, steps=2)
        sampler(x), sampler(x)
        sampler.clear()
    del sampler
    leaked = measure_reserved_bytes() - baseline
    assert leaked < 64 * MIB, f"{leaked // MIB} MiB stay reserved after 8 samplers"


@run_in_new_process
def test_replay_after_a_failed_capture_and_an_eviction():
    """After a failure, two pools share one capture stream and its workspace: pytorch/pytorch#193402."""
    model, x = WideModel().to("cuda"), torch.randn(64, 32768, device="cuda")
    sampler = fm.GraphSampler(model, steps=2, max_graphs=1)
    sampler(x[:32])
    with pytest.raises(RuntimeError, match="synchronizes"):
        sampler(x, model_kwargs={"synchronize": True})
    expected = sampler(x)  # It is captured in a new pool, and evicts the first graph.
    measure_reserved_bytes()
    assert_close(sampler(x), expected)
    torch.cuda.synchronize()
