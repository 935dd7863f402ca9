"""CUDA graphs, generators, cuDNN and grid limits, which neither the interpreter nor a mock driver has."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.subprocesses import run_in_new_process

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def make_mean_flow_batch(shape):
    noise, data = torch.randn(2, *shape, device="cuda")
    t = torch.full(shape[:1], 0.3, device="cuda")
    return noise, data, t + 0.3, t


def capture_training_step(on_capture_start=lambda: None):
    """Runs the manual's recipe for a captured training step, and returns the losses of two replays."""
    weight, data = torch.ones((), device="cuda", requires_grad=True), torch.randn(256, 2, device="cuda")

    def run_training_step():
        weight.grad = None
        t, noise = fm.sample_time(len(data), device="cuda"), fm.lazy_noise(data)
        loss = fm.flow_matching_loss(weight * fm.interpolate(noise, data, t), noise, data, t)
        loss.backward()
        return loss.detach()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_training_step()
    torch.cuda.current_stream().wait_stream(stream)
    on_capture_start()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run_training_step()
    losses = []
    for _ in range(2):
        graph.replay()
        losses.append(loss.item())
    return losses


@run_in_new_process
def test_training_capture_succeeds_in_a_new_process():
    first_loss, second_loss = capture_training_step()
    assert first_loss != second_loss


@run_in_new_process
def test_training_warm_up_loads_every_captured_kernel():
    """The warm-up passes the seed by value, and the capture passes it by pointer."""
    import triton

    names = []
    hook = triton.knobs.runtime.kernel_load_start_hook
    capture_training_step(lambda: hook.add(lambda module, function, name, *_: names.append(name)))
    assert not names, f"loaded during the capture: {names}"


def test_separate_jvp_repeats_attention_dropout():
    """The JVP and the prediction must share one mask, although the fused kernel draws its own."""
    outputs = []

    def predict_velocity(x, r, t):
        output = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        outputs.append(forward_ad.unpack_dual(output).primal.detach())
        return output

    fm.mean_flow_loss(predict_velocity, *make_mean_flow_batch((2, 4, 128, 32)), separate_jvp=True)
    assert_close(outputs[0], outputs[1], rtol=1e-2, atol=1e-2)


def test_separate_jvp_under_autocast_gives_every_gradient():
    """The no_grad call must not cache weights without a grad_fn."""
    layer = nn.Linear(16, 16, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = fm.mean_flow_loss(lambda x, r, t: layer(x), *make_mean_flow_batch((4, 16)), separate_jvp=True)
    loss.backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


@run_in_new_process
def test_lazy_noise_keeps_cudnn_rnn_dropout_state():
    """Generator.set_offset makes the next cuDNN RNN call reseed its dropout, through .item()."""
    lstm, x = nn.LSTM(16, 16, 2, dropout=0.1, device="cuda"), torch.randn(8, 4, 16, device="cuda")
    lstm(x), lstm(x)
    torch.cuda.set_sync_debug_mode("error")
    torch.randn_like(x), lstm(x)  # The control, which does not synchronize.
    fm.lazy_noise(x)
    try:
        lstm(x)
    except RuntimeError as error:
        raise AssertionError(f"the LSTM synchronizes after lazy_noise: {error}") from None


def test_lazy_noise_never_rewinds_the_generator():
    """A draw in another thread between get_offset and set_offset would be lost."""
    like, draw_count, seed_count = torch.empty(1, device="cuda"), 1000, 0
    generator = torch.cuda.default_generators[0]
    start_offset = generator.get_offset()
    like.normal_()
    draw_increment, start_offset = generator.get_offset() - start_offset, generator.get_offset()
    thread = threading.Thread(target=lambda: [like.normal_() for _ in range(draw_count)])
    thread.start()
    while thread.is_alive():
        fm.lazy_noise(like)
        seed_count += 1
    lost = start_offset + draw_count * draw_increment + 4 * seed_count - generator.get_offset()
    assert lost == 0, f"{lost // draw_increment} of {draw_count} draws did not advance the generator"


def test_field_of_megapixel_images():
    """The 3 * 2**20 coordinates take more blocks than a grid's second axis can hold."""
    x, data = torch.randn(1, 3, 1024, 1024), torch.randn(2, 3, 1024, 1024)
    actual = fm.marginal_velocity(x.to("cuda"), data.to("cuda"), 0.5)
    assert_close(actual.cpu(), fm.marginal_velocity(x, data, 0.5), rtol=1e-3, atol=1e-3)


@run_in_new_process
def test_host_seeded_noise_under_reduce_overhead():
    """The seed is a CPU input of a CUDA graph. A replay must read the new one."""
    data = torch.zeros(4, 20_000, device="cuda")
    compiled = torch.compile(lambda noise: fm.interpolate(noise, data, 0.0), mode="reduce-overhead")
    noises, results = [fm.lazy_noise(data) for _ in range(8)], []
    for noise in noises:
        torch.compiler.cudagraph_mark_step_begin()
        results.append(compiled(noise).clone())
    assert_close(results, [noise.tensor() for noise in noises])
