"""The exact couplings with dtypes, layouts, tracing, worker processes, signals and invalid input."""

import math
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader

import fmkernels as fm
from bench.point_clouds import make_difficult_point_clouds
from fmkernels.backends.cpu import library
from tests.coupling.optimality import assert_optimal, parametrize_solvers

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("noise_dtype", DTYPES)
@pytest.mark.parametrize("data_dtype", DTYPES)
def test_dtypes_layouts_and_gradients(noise_dtype, data_dtype):
    noise = torch.randn(5, 4, 3, 41).to(noise_dtype).permute(3, 2, 1, 0)[1:].requires_grad_()
    data = torch.randn(40, 3, 4, 5).to(data_dtype, memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        index = fm.ot_permutation(noise, data)
    assert_optimal(noise.detach(), data, index)


@parametrize_solvers
@pytest.mark.parametrize("shape", [(0,), (0, 3), (1,), (1, 3), (1, 40), (4, 0)])
def test_trivial_batches(backend, shape):
    noise, data = torch.randn(2, *shape)
    for options in ({}, {"chunk": 2}, {"groups": torch.zeros(shape[0], dtype=torch.int32)}):
        assert torch.equal(fm.ot_permutation(noise, data, **options), torch.arange(shape[0]))
    assert torch.equal(fm.assign(torch.ones(shape[0], shape[0])).sort().values, torch.arange(shape[0]))
    assert fm.assign(torch.ones(0, 3, 3)).shape == (0, 3)


@pytest.mark.parametrize("dimension", [2, 200])
def test_ties_break_the_same_way_on_every_run_and_thread_count(dimension):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    try:
        for noise, data in make_difficult_point_clouds(200, dimension).values():
            results = []
            for count in (1, 2, 2):
                torch.set_num_threads(count)
                results.append([fm.ot_permutation(noise, data, chunk=chunk).tolist() for chunk in (None, 50)])
            assert results[0] == results[1] == results[2]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), state)


def test_without_the_native_library(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    noise, data = torch.randn(2, 30, 2)
    assert_optimal(noise, data, fm.ot_permutation(noise, data))
    with fm.use_backend("cpu"), pytest.raises(RuntimeError, match="library"):
        fm.ot_permutation(noise, data)


def test_compile_grad_and_vmap():
    def cost(noise, data):
        paired = noise[fm.ot_permutation(noise, data, chunk=8)]
        return (paired - data)[fm.assign(noise @ data.T)].square().sum()

    noise, data = torch.randn(2, 3, 12, 2)
    compiled = torch.compile(cost, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(noise[0], data[0]), cost(noise[0], data[0]))
    expected = 2 * (data[0] - noise[0][fm.ot_permutation(noise[0], data[0], chunk=8)])
    torch.testing.assert_close(torch.func.grad(cost, 1)(noise[0], data[0]), expected)
    per_batch = torch.stack([fm.ot_permutation(*pair) for pair in zip(noise, data)])
    assert torch.equal(torch.vmap(fm.ot_permutation)(noise, data), per_batch)


class PairingModule(torch.nn.Module):
    def forward(self, noise, data, groups):
        indices = [
            fm.ot_permutation(noise, data, **options) for options in ({}, {"groups": groups, "chunk": 4})
        ]
        return *indices, fm.assign(noise @ data.T), fm.marginal_log_prob(noise, data, 0.5)


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_traced_graphs_accept_new_batches(tracer):
    def draw_inputs(size):
        return *torch.randn(2, size, 3), torch.randint(2, (size,))

    module, inputs = PairingModule(), draw_inputs(6 if tracer == "make_fx" else 11)
    if tracer == "make_fx":
        traced = make_fx(module)(*draw_inputs(6))
    else:
        dynamic_shapes = [{0: torch.export.Dim("batch")}] * 3
        traced = torch.export.export(module, draw_inputs(6), dynamic_shapes=dynamic_shapes).module()
    torch.testing.assert_close(traced(*inputs), module(*inputs))


FAKE_TENSOR_SCRIPT = """
import torch
from torch._subclasses import FakeTensorMode
import fmkernels as fm

with FakeTensorMode():
    points = torch.randn(5, 2, requires_grad=True)
    assert fm.ot_permutation(points, points).shape == fm.assign(points @ points.T).shape == (5,)
    assert torch.autograd.grad(fm.marginal_velocity(points, points, 0.5).sum(), points)[0].shape == (5, 2)
assert fm.ot_permutation(points, points).shape == (5,)
points = torch.randn(5, 2)
compiled = torch.compile(fm.ot_permutation, fullgraph=True, backend="aot_eager")
assert compiled(points, points.flip(0)).tolist() == [4, 3, 2, 1, 0]
"""


def test_cpp_fake_tensors_are_not_dereferenced():
    subprocess.run(
        [sys.executable, "-c", FAKE_TENSOR_SCRIPT], env=os.environ | {"CPP_FAKETENSOR": "1"}, check=True
    )


def pair_batch(samples):
    data = torch.stack(samples)
    noise = torch.randn_like(data)
    return noise[fm.ot_permutation(noise, data)], data


@pytest.mark.parametrize("start_method, worker_count", [("fork", 2), ("spawn", 1)])
def test_pairing_in_data_loader_workers(start_method, worker_count):
    points = torch.randn(512, 300)
    fm.ot_permutation(torch.randn_like(points), points)  # A forked child inherits a started thread pool.
    loader = DataLoader(
        points,
        256,
        collate_fn=pair_batch,
        num_workers=worker_count,
        multiprocessing_context=start_method,
        timeout=60,
    )
    batches = list(loader)
    assert torch.equal(torch.cat([data for _, data in batches]), points)
    for noise, data in batches:
        assert_optimal(noise, data, torch.arange(256))


@pytest.mark.parametrize("chunk", [None, 8192])
def test_ctrl_c_stops_a_long_solve(chunk):
    noise, data = torch.randn(2, 16_384, 2) / torch.randn(2, 16_384, 1)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        started = time.thread_time()
        with pytest.raises(KeyboardInterrupt):
            fm.ot_permutation(noise, data, chunk=chunk)
        assert time.thread_time() - started < 0.4
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@parametrize_solvers
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("shape", [(1, 1), (9, 1), (9, 2), (9, 50)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_non_finite_values(backend, value, shape, dtype):
    for name in ("noise", "data"):
        point_clouds = {"noise": torch.zeros(shape, dtype=dtype), "data": torch.zeros(shape, dtype=dtype)}
        point_clouds[name][-1, -1] = value
        for chunk in (None, 2):
            with pytest.raises(ValueError, match=f"{name} must be finite"):
                fm.ot_permutation(**point_clouds, chunk=chunk)
    cost = torch.zeros(3, shape[0], shape[0], dtype=dtype)
    cost[1, -1, 0] = value
    with pytest.raises(ValueError, match="cost must be finite"):
        fm.assign(cost)
