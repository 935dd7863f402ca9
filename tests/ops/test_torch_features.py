"""The ops bypass torch's dispatcher, so this tests each feature that hooks into it or into autograd."""

import contextlib
import io

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fmkernels as fm


@pytest.fixture
def inputs():
    torch.compiler.reset()
    pred, data = torch.randn(2, 4, 9000)
    return pred.requires_grad_(), fm.lazy_noise(data), data, torch.rand(4)


def assert_matches_reference(inputs, loss, scale=1):
    expected = fm.reference.flow_matching_loss(*inputs)
    assert_close(loss, expected)
    assert_close(inputs[0].grad, torch.autograd.grad(scale * expected, inputs[0])[0], rtol=1e-4, atol=1e-9)
    inputs[0].grad = None


@contextlib.contextmanager
def apply_setting(setter, value, restored_value):
    setter(value)
    try:
        yield
    finally:
        setter(restored_value)


CONTEXTS = {
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "mutation allowed": torch.autograd.graph.allow_mutation_on_saved_tensors,
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "deterministic": lambda: apply_setting(torch.use_deterministic_algorithms, True, False),
    "default float64": lambda: apply_setting(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device("meta"),
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "compiled autograd": lambda: compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ),
}


@pytest.mark.parametrize("includes_forward", [False, True])
@pytest.mark.parametrize("name", CONTEXTS)
def test_training_step_inside_context(inputs, name, includes_forward):
    if name == "mutation allowed" and not includes_forward:
        pytest.skip("it must span both passes")
    for scale in (1, 3, 3):
        grad_output = torch.tensor(float(scale))
        loss = None if includes_forward else fm.flow_matching_loss(*inputs)
        with CONTEXTS[name]():
            loss = fm.flow_matching_loss(*inputs) if includes_forward else loss
            loss.backward(grad_output)
        assert_matches_reference(inputs, loss, scale)


def test_compiled_autograd_distinguishes_programs(inputs):
    for options in [{}, {"penalty": "l1"}, {"denominator": 7}, {"denominator": 9}, {"prediction": "data"}]:
        loss = fm.flow_matching_loss(*inputs, **options)
        with CONTEXTS["compiled autograd"]():
            actual = torch.autograd.grad(loss, inputs[0])
        expected = torch.autograd.grad(fm.reference.flow_matching_loss(*inputs, **options), inputs[0])
        assert_close(actual, expected, rtol=1e-4, atol=1e-6 * expected[0].abs().max().item())


def test_selective_checkpointing(inputs):
    def make_contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    loss = checkpoint(fm.flow_matching_loss, *inputs, use_reentrant=False, context_fn=make_contexts)
    loss.backward()
    assert_matches_reference(inputs, loss)


def test_fake_tensors_do_not_pollute_the_plan_cache(inputs):
    with FakeTensorMode() as mode:
        pred, data, t = (mode.from_tensor(inputs[i]) for i in (0, 2, 3))
        fm.flow_matching_loss(pred, fm.lazy_noise(data), data, t).backward()
        assert pred.grad.shape == pred.shape
    loss = fm.flow_matching_loss(*inputs)
    loss.backward()
    assert_matches_reference(inputs, loss)


def test_out_copies_a_copy_on_write_tensor_first():
    original = torch.ones(3)
    clone = original._lazy_clone()
    fm.euler_step(clone, clone, 1.0, out=clone)
    assert (original.tolist(), clone.tolist()) == ([1] * 3, [2] * 3)


def test_an_exported_program_saves_and_decomposes():
    class Step(torch.nn.Module):
        def forward(self, x, t):
            return fm.euler_step(x, fm.interpolate(x.flip(0), x, t), 0.1)

    args, file = (torch.randn(4, 3), torch.rand(4)), io.BytesIO()
    torch.export.save(torch.export.export(Step(), args), file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert_close(loaded.module()(*args), Step()(*args))
    assert "fmkernels" not in str(loaded.run_decompositions().graph)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_exported_solve_loads(mode):
    class Solve(torch.nn.Module):
        def forward(self, x):
            return fm.sample(lambda x, t: x, x, steps=2)

    x, file = torch.randn(4, 3), io.BytesIO()
    with mode():
        torch.export.save(torch.export.export(Solve(), (x,)), file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(x), 2.25 * x)
