"""The registered ops, and torch.compile and torch.export over them."""

import shutil
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends import reference
from fmkernels.ops import registered
from tests.ops.test_autograd import compose_all_ops, make_inputs


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def test_values_and_gradients_in_one_graph(backend):
    args = make_inputs()
    compiled = torch.compile(lambda *args: compose_all_ops(fm, *args), fullgraph=True, backend="aot_eager")
    actual, expected = compiled(*args), compose_all_ops(fm.reference, *args)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, args), torch.autograd.grad(expected, args), rtol=1e-4, atol=1e-4)


def test_a_training_step_under_inductor(fast_backend):
    def step(scale, data):
        noise, other, t = (
            fm.lazy_noise(data),
            fm.lazy_noise(data),
            fm.sample_time(len(data), device=data.device),
        )
        x_t = fm.interpolate(noise, data, t)
        return fm.flow_matching_loss(scale * x_t, noise, data, t), noise.tensor(), other.tensor(), t

    scale = torch.tensor(0.5, requires_grad=True)
    data = torch.randn(4, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(step, fullgraph=True)
    loss, noise, other, t = compiled(scale, data)
    expected = fm.reference.flow_matching_loss(
        scale * fm.reference.interpolate(noise, data, t), noise, data, t
    )
    assert_close((loss, *torch.autograd.grad(loss, scale)), (expected, *torch.autograd.grad(expected, scale)))
    assert not torch.equal(noise, other)
    assert not torch.equal(noise, compiled(scale, data)[1])


def count_fused_ops(function, *args):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    result = torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=record_graph))(*args)
    return result, str(graphs[0].graph).count("ops.fmkernels.fused")


@pytest.mark.parametrize(
    ("length", "lazy", "kernels"), [(20_000, False, 0), (100, True, 0), (20_000, True, 1)]
)
def test_only_large_lazy_noise_keeps_the_fused_op_in_the_graph(length, lazy, kernels):
    data, t = torch.randn(2, length), torch.rand(2)
    args = fm.lazy_noise(data) if lazy else torch.randn_like(data), data, t
    actual, count = count_fused_ops(fm.interpolate, *args)
    assert_close((actual, count), (fm.interpolate(*args), kernels))
    with fm.use_backend("cpu"):
        assert count_fused_ops(fm.interpolate, *args)[1] == 1


def test_decomposed_ops_keep_their_numerics():
    def compute_cases(ones, masked, small, data):
        return (
            fm.regression_loss(ones, torch.zeros_like(ones)),
            fm.regression_loss(masked, torch.zeros(2), mask=~masked.isnan()),
            fm.regression_loss(masked, torch.zeros(2), mask=masked > 5),
            fm.regression_loss(small, torch.zeros_like(small)),
            fm.interpolate(0 * data, data, torch.full((2,), 0.999), path=fm.LinearPath().reversed())[0],
            fm.target_velocity(data, data, torch.tensor([0.5, 500.0]))[1],
        )

    masked = torch.tensor([1, torch.nan], requires_grad=True)
    small = torch.full((2**20,), 0.01, dtype=torch.float16, requires_grad=True)
    ones = torch.ones(2**25, dtype=torch.bfloat16)
    long_loss, masked_loss, empty_loss, fp16_loss, x_t, invalid_target = torch.compile(
        compute_cases, fullgraph=True
    )(ones, masked, small, ones[:2].clone())
    (masked_loss + empty_loss + 65536 * fp16_loss).backward()
    assert [long_loss.item(), masked_loss.item(), empty_loss.item(), masked.grad.tolist()] == [
        1,
        1,
        0,
        [2, 0],
    ]
    assert (small.grad[-1].item(), x_t.item()) == pytest.approx((0.00125, 0.001), rel=4e-3)
    assert invalid_target.isnan()


def test_upgrade_invalidates_the_compile_cache(tmp_path, monkeypatch):
    def compile_and_step():
        torch.compiler.reset()
        return torch.compile(fm.euler_step, fullgraph=True)(torch.ones(1), torch.full((1,), 3.0), 2.0).item()

    assert compile_and_step() == 7
    upgraded = shutil.copytree(
        Path(fm.__file__).parent, tmp_path / "fmkernels", ignore=shutil.ignore_patterns("*.so")
    )
    assert registered.compute_revision(upgraded) == registered.REVISION
    (upgraded / "backends" / "reference.py").write_text("# Its fma now subtracts.")
    monkeypatch.setitem(reference._TORCH_OPS, "fma", lambda a, b, c: c - a * b)
    monkeypatch.setattr(registered, "REVISION", registered.compute_revision(upgraded))
    assert compile_and_step() == -5


def test_paths_constructed_inside_the_graph():
    def compute_x_t(x, t):
        return fm.interpolate(-x, x, t, path=fm.CosinePath().reversed().blurred(0.5), z=x)

    args = torch.randn(3, 2), torch.rand(3)
    assert_close(torch.compile(compute_x_t, fullgraph=True, backend="aot_eager")(*args), compute_x_t(*args))


def test_a_jvp_inside_the_graph(fast_backend):
    def compute_derivative(noise, data, t):
        return torch.func.jvp(lambda t: fm.interpolate(noise, data, t), (t,), (torch.ones_like(t),))[1]

    compiled = torch.compile(compute_derivative, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([1.0]), torch.tensor([5.0]), torch.tensor([0.3])) == 4


def test_vmap_inside_the_graph(fast_backend):
    pred, target = torch.randn(2, 3, 5)
    compiled = torch.compile(
        torch.vmap(torch.func.grad(fm.regression_loss)), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(pred, target), 0.4 * (pred - target))


def test_new_lengths_and_step_sizes_do_not_recompile(fast_backend):
    def step(x, dt):
        mask = x[:, :, 0] > 0
        return fm.euler_step(x, x, dt, out=torch.empty_like(x)), fm.flow_matching_loss(x, x, x, dt, mask=mask)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for length in range(5, 55):
        x = torch.randn(2, length, 3)
        assert_close(compiled(x, 1 / length), step(x, 1 / length))
    assert counter.frame_count <= 2


def test_compiled_graph_rejects_an_invalid_time():
    compiled = torch.compile(fm.interpolate, fullgraph=True, backend="aot_eager")
    for dtype in (torch.float32, torch.float64):
        x = torch.ones(2, dtype=dtype)
        try:
            assert compiled(x, x, torch.tensor([0.5, 500.0]))[1].isnan()
        except ValueError as error:
            assert "t must lie in" in str(error)


def test_export_and_tracing_record_the_op():
    class Step(torch.nn.Module):
        def forward(self, x, t):
            return fm.interpolate(x.flip(0), x, t)

    example, other = (torch.randn(4, 3), torch.rand(4)), (torch.randn(4, 3), torch.rand(4))
    Step()(*example)
    assert_close(torch.export.export(Step(), example).module()(*other), Step()(*other))
    assert_close(torch.fx.experimental.proxy_tensor.make_fx(Step())(*example)(*other), Step()(*other))


def test_revision_covers_every_python_file_and_its_location(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    file, revisions = tmp_path / "a" / "b" / "module.py", {registered.compute_revision(tmp_path)}
    for change in (file.touch, lambda: file.write_text("1"), lambda: file.rename(tmp_path / "module.py")):
        change()
        revisions.add(registered.compute_revision(tmp_path))
    assert len(revisions) == 4
