"""Behavior that only a GPU shows. The other tests run on one too, through the `backend` fixtures."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fmkernels as fm
from tests.conftest import GPU


def run_training_step(pred, data, mask, loss_scale=1):
    noise, t = fm.lazy_noise(data), fm.sample_time(len(data), device=data.device)
    x_t = fm.interpolate(noise, data, t, path=fm.CosinePath())
    loss = fm.flow_matching_loss(pred, noise, data, t, mask=mask, weight=t)
    return x_t, loss.detach(), torch.autograd.grad(loss_scale * loss, pred)[0] / loss_scale, noise.tensor(), t


def run_sampler(x):
    return fm.sample(lambda x, t: -x, x, steps=4, method="unipc")


def make_inputs(device):
    pred, data = torch.randn(2, 4, 16, 64, device=device)
    return pred.requires_grad_(), data, torch.rand(4, 16, device=device) < 0.7


def assert_step_matches_reference(results, pred, data, mask):
    x_t, loss, gradient, noise, t = results
    expected = fm.reference.flow_matching_loss(pred, noise, data, t, mask=mask, weight=t)
    assert_close(x_t, fm.reference.interpolate(noise, data, t, path=fm.CosinePath()))
    assert_close((loss, gradient), (expected, torch.autograd.grad(expected, pred)[0]))


def capture_graph(function):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def list_kernels(function):
    function(), function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_training_step_on_the_cpu():
    inputs = make_inputs("cpu")
    assert_step_matches_reference(run_training_step(*inputs), *inputs)


def test_no_value_is_read_on_the_host():
    """Meta tensors have no values, so a host read raises where it would synchronize on a GPU."""
    inputs = make_inputs("meta")
    assert run_training_step(*inputs)[1].is_meta
    assert run_sampler(inputs[1]).is_meta


@pytest.mark.skipif(not GPU, reason="needs a GPU")
class TestOnGPU:
    @pytest.mark.parametrize("loss_scale", [1, 4])
    def test_no_host_synchronization(self, loss_scale):
        inputs = make_inputs("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = run_training_step(*inputs, loss_scale)
            run_sampler(inputs[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_step_matches_reference(results, *inputs)

    def test_cuda_graph_replays_draw_new_noise_and_read_the_loss_scale(self):
        inputs, loss_scale = make_inputs("cuda"), torch.ones((), device="cuda")
        graph, (results, samples) = capture_graph(
            lambda: (run_training_step(*inputs, loss_scale), run_sampler(inputs[1]))
        )
        for scale in (1, 8, 1):
            previous_noise = results[3].clone()
            inputs[1].normal_()
            loss_scale.fill_(scale)
            graph.replay()
            assert not torch.equal(previous_noise, results[3])
            assert_step_matches_reference(results, *inputs)
            assert_close(samples, run_sampler(inputs[1]))

    def test_noise_drawn_before_capture_keeps_its_values(self):
        data = torch.zeros(4, 100, device="cuda")
        noise = fm.lazy_noise(data)
        graph, results = capture_graph(lambda: (fm.interpolate(noise, data, 0.0), noise.tensor()))
        graph.replay()
        assert_close(results, (noise.tensor(),) * 2, rtol=0, atol=0)

    def test_kernel_counts(self):
        data = torch.randn(8, 256, device="cuda")
        noise, t = fm.lazy_noise(data), torch.rand(8, device="cuda")
        assert len(list_kernels(lambda: fm.lazy_noise(data))) == 1
        assert len(list_kernels(lambda: fm.sample_time(8, device="cuda"))) == 1
        assert list_kernels(lambda: fm.flow_matching_loss(data, noise, data, t)) == [
            "flow_matching_loss_kernel"
        ]

    @pytest.mark.parametrize("set_seed", [torch.manual_seed, torch.cuda.manual_seed])
    def test_lazy_noise_follows_the_gpu_generator(self, set_seed):
        def draw(seed):
            set_seed(seed)
            like = torch.empty(100, device="cuda")
            return torch.cat([fm.lazy_noise(like).tensor(), fm.lazy_noise(like).tensor(), like.normal_()])

        assert torch.equal(draw(1), draw(1))
        assert torch.cat([draw(1), draw(2)]).unique().numel() == 600

    @pytest.mark.parametrize("device", ["cpu", "cuda"])
    def test_lazy_noise_follows_an_explicit_generator(self, device):
        like, generator = torch.empty(100, device="cuda"), torch.Generator(device)
        first, second = (fm.lazy_noise(like, generator=generator.manual_seed(3)).tensor() for _ in range(2))
        assert torch.equal(first, second)
        assert not torch.equal(first, fm.lazy_noise(like, generator=generator).tensor())

    def test_threads_never_repeat_a_seed(self):
        like = torch.empty(1, device="cuda")
        with ThreadPoolExecutor(8) as pool:
            assert len(set(pool.map(lambda _: fm.lazy_noise(like).seed.item(), range(20_000)))) == 20_000

    def test_checkpointing_redraws_the_same_noise(self):
        scale, data = torch.ones((), device="cuda", requires_grad=True), torch.randn(3, 20, device="cuda")

        def compute_loss(scale):
            noise = fm.lazy_noise(data)
            return fm.flow_matching_loss(scale * fm.interpolate(noise, data, 0.5), noise, data, 0.5)

        gradients = []
        for function in (compute_loss, lambda scale: checkpoint(compute_loss, scale, use_reentrant=False)):
            torch.manual_seed(1)
            gradients += torch.autograd.grad(function(scale), scale)
        assert gradients[0] == gradients[1]

    def test_eager_noise_enters_a_compiled_function_without_recompiling(self):
        data = torch.zeros(4, 20_000, device="cuda")
        compiled = torch.compile(
            lambda noise: fm.interpolate(noise, data, 0.0), fullgraph=True, dynamic=False
        )
        compiled(fm.lazy_noise(data))
        with torch.compiler.set_stance("fail_on_recompile"):
            noise = fm.lazy_noise(data)
            assert torch.equal(compiled(noise), noise.tensor())

    def test_saved_noise_follows_map_location(self):
        noise, file = fm.lazy_noise(torch.empty(100, device="cuda")), io.BytesIO()
        torch.save(noise, file)
        file.seek(0)
        loaded = torch.load(file, map_location="cpu", weights_only=False)
        assert_close(loaded.tensor(), noise.tensor().cpu(), rtol=0, atol=1e-3)

    def test_cpu_and_gpu_draw_the_same_noise(self):
        cpu, gpu = (fm.lazy_noise(torch.empty(2**22, device=d), seed=5).tensor() for d in ("cpu", "cuda"))
        assert_close(gpu.cpu(), cpu, rtol=0, atol=1e-3)

    def test_cpu_scalar_combines_with_gpu_tensors(self):
        x = torch.ones(3, device="cuda")
        assert fm.euler_step(x, x, torch.tensor(0.5)).tolist() == [1.5] * 3
        with pytest.raises(ValueError, match="dt is on device cpu"):
            fm.euler_step(x, x, torch.ones(3))

    def test_cached_launch_uses_the_current_stream(self):
        x, stream = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
        fm.euler_step(x, x, 1.0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            result = fm.euler_step(x.fill_(1), x, 1.0)
        stream.synchronize()
        assert (result == 2).all()

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_second_gpu(self):
        run_training_step(*make_inputs("cuda:0"))
        inputs = make_inputs("cuda:1")
        results = run_training_step(*inputs)
        assert {x.device.index for x in results} == {1}
        assert_step_matches_reference(results, *inputs)
