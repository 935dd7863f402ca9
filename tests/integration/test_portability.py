"""Threads, processes, other devices, missing dependencies and memory leaks."""

import copy
import gc
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import fmkernels as fm
from fmkernels.backends import fallback
from fmkernels.backends.cpu import library
from fmkernels.ops import plan_cache
from tests.helpers.subprocesses import run_python


def run_workload(seed):
    """Large enough for the thread pool, and created without any threaded torch op."""
    data = fm.lazy_noise(torch.empty(64, 3000 + seed % 3), seed=seed).tensor()
    noise, t = fm.lazy_noise(data, seed=seed + 1), torch.linspace(0, 1, 64)
    pred = fm.interpolate(noise, data, t).requires_grad_()
    loss = fm.flow_matching_loss(pred, noise, data, t)
    (gradient,) = torch.autograd.grad((seed % 3 + 1) * loss, pred)
    return loss.item(), gradient[-1, -3:].tolist(), fm.ot_permutation(data[:, :2], pred[:, 2:4]).tolist()


def test_threads_get_the_same_values():
    expected = [run_workload(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_workload, [*range(12)] * 4)) == expected * 4


def compare_with_child_process(method):
    expected = [run_workload(0), run_workload(1)]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map_async(run_workload, [0, 1]).get(timeout=100) == expected


def test_spawned_process_gets_the_same_values():
    compare_with_child_process("spawn")


def test_forked_process_gets_the_same_values():
    """The parent is a new process, since autograd refuses to run in a fork after its threads start."""
    run_python("-c", f"import {__name__} as module; module.compare_with_child_process('fork')")


def interpolate_batch(rows):
    data = torch.ones(64, 4096)
    return fm.interpolate(fm.lazy_noise(data, seed=rows[0]), data, 0.5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_after_a_threaded_op():
    expected = [interpolate_batch([0]), interpolate_batch([1])]
    loader = torch.utils.data.DataLoader(range(2), collate_fn=interpolate_batch, num_workers=2, timeout=100)
    assert_close(list(loader), expected, rtol=0, atol=0)


def test_forced_backend_is_thread_local():
    with fm.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert (fm.backends.get_forced_backend(), pool.submit(fm.backends.get_forced_backend).result()) == (
            "reference",
            None,
        )
    assert fm.backends.get_forced_backend() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("path", [fm.LinearPath(0.1).reversed(), fm.CosinePath(), fm.VPPath().reversed()])
def test_paths_and_noise_survive_copying(clone, path):
    data, t = torch.randn(3, 5), torch.rand(3)
    noise = fm.lazy_noise(data)
    assert torch.equal(
        fm.interpolate(clone(noise), data, t, path=clone(path)), fm.interpolate(noise, data, t, path=path)
    )


def test_other_devices_and_subclasses_run_on_the_reference():
    meta = torch.empty(4, 3, device="meta")
    assert fm.flow_matching_loss(meta, fm.lazy_noise(meta), meta, torch.empty(4, device="meta")).is_meta
    loss = fm.regression_loss(TwoTensor(torch.ones(2), torch.full((2,), 3.0)), torch.zeros(2))
    assert (loss.a, loss.b) == (1, 9)


def test_forced_backend_raises_on_unsupported_operands(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, x, reason in [
        ("cpu", torch.ones(2).double(), "float64"),
        ("cpu", torch.ones(2, device="meta"), "meta tensors"),
        ("cpu", TwoTensor(torch.ones(2), torch.ones(2)), "TwoTensor"),
        ("triton", torch.ones(2, 1, 7), "TRITON_INTERPRET"),
    ]:
        with fm.use_backend(name), pytest.raises(RuntimeError, match=reason):
            fm.euler_step(x, x, 0.1)


def test_import_loads_no_heavy_module_and_a_missing_library_warns_once():
    process = run_python(
        "-c",
        """
import sys, warnings, torch
before = set(sys.modules)
sys.modules["fmkernels._native"] = None
warnings.simplefilter("always")
import fmkernels as fm
heavy = {"triton", "torch._dynamo", "matplotlib", "scipy", "tqdm", "diffusers", "sympy"}
assert not heavy & (set(sys.modules) - before) and not torch.cuda.is_initialized()
x = torch.ones(2, 3)
print(fm.regression_loss(x, -x).item(), fm.interpolate(fm.lazy_noise(x), x, 1.0).sum().item())
""",
    )
    assert process.stdout.split() == ["4.0", "6.0"]
    assert process.stderr.count("could not load its CPU kernels") == 1


@pytest.mark.parametrize(("platform", "fix"), [("linux", r"install g\+\+"), ("win32", "run under WSL 2")])
def test_warning_gives_a_fix_that_works_on_the_platform(monkeypatch, platform, fix):
    monkeypatch.setitem(sys.modules, "fmkernels._native", None)
    monkeypatch.setattr(fallback, "sys", SimpleNamespace(platform=platform))
    with pytest.warns(RuntimeWarning, match=f"To fix this, {fix}"):
        assert library.load.__wrapped__() is None


def run_mixed_calls(iteration_count):
    """Five calls in each iteration, on lengths that keep changing."""
    for index in range(iteration_count):
        data = torch.ones(2, 3 + index % 50)
        noise, t = fm.lazy_noise(data), torch.full((2,), 0.5)
        pred = fm.interpolate(noise, data, t).requires_grad_()
        (fm.flow_matching_loss(pred, noise, data, t) * (1 + index % 2)).backward()
        fm.euler_step(data, pred.grad, 1 / (index + 1), out=data)


def get_resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_000_calls_leak_no_memory():
    run_mixed_calls(1000)
    gc.collect()
    objects, resident = len(gc.get_objects()), get_resident_bytes()
    run_mixed_calls(20_000)
    assert get_resident_bytes() - resident < 2**20  # First, since listing the objects takes megabytes.
    assert len(gc.get_objects()) - objects < 200


def test_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_CACHE_KEYS", 16)
    plan_cache.clear_plans()
    for length in range(1, 100):
        assert fm.euler_step(torch.ones(length), torch.ones(length), 1.0).sum() == 2 * length
    assert len(plan_cache.plans) <= 16


def test_triton_without_a_driver_warns_once_and_falls_back():
    """A GPU machine without a C compiler fails at the same step as this process, which has no GPU."""
    code = """
import warnings, torch
from fmkernels.backends import select_backend
warnings.simplefilter("always")
print(*(select_backend(torch.device("cuda", index)) for index in range(2)))
"""
    process = run_python("-c", code)
    assert process.stdout.split() == ["reference", "reference"]
    assert process.stderr.count("could not load Triton") == 1


def test_cpp_fake_tensors_are_never_read_through_their_pointer():
    code = """
import torch, fmkernels as fm
from torch._subclasses import fake_tensor

def compute_loss(pred, data, t):
    noise = fm.lazy_noise(data)
    return fm.flow_matching_loss(pred * fm.interpolate(noise, data, t), noise, data, t)

inputs = torch.zeros(4, 9000, requires_grad=True), torch.zeros(4, 9000), torch.rand(4)
compute_loss(*inputs).backward()
for mode_type in (fake_tensor.FakeTensorMode, fake_tensor.CppFakeTensorMode):
    with mode_type() as mode:
        pred, data, t = map(mode.from_tensor, inputs)
        gradient, = torch.autograd.grad(compute_loss(pred, data, t), pred)
        stepped = fm.euler_step(data, data, t, out=torch.empty_like(data))
        assert fake_tensor.is_fake(gradient) and fake_tensor.is_fake(stepped) and gradient.shape == pred.shape
loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(*inputs)
loss.backward()
print(round(loss.item(), 1))
"""
    if not hasattr(torch._subclasses.fake_tensor, "CppFakeTensorMode"):
        pytest.skip("this torch has no C++ fake tensors")
    assert run_python("-c", code, CPP_FAKETENSOR="1").stdout.strip() == "1.0"
