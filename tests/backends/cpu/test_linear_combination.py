"""The compiled loop for linear combinations gives the same bits as the interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmkernels as fm
from fmkernels.backends.cpu import launch
from fmkernels.ops import plan_cache


def compute_results(noise, data, t):
    state = data.clone()
    return (
        fm.interpolate(noise, data, t),
        fm.interpolate(noise, data, t, path=fm.BridgePath(0.5), z=data.flip(0)),
        fm.target_velocity(noise, data, t),
        fm.convert(noise, data, t, source="velocity", to="noise"),
        fm.euler_step(state, noise, t, out=state),
        fm.sample(lambda x, t: x.sin(), noise, steps=2, method="rk4"),
    )


@given(
    batch_shape=st.sampled_from([(1,), (5,), (3, 7), (2,)]),
    length=st.sampled_from([3, 8, 17, 50, 511, 512, 1031, 4097, 8195, 40_001]),
    time_rank=st.integers(0, 2),
)
def test_results_equal_the_interpreters(batch_shape, length, time_rank):
    noise, data = torch.randn(2, *batch_shape, length)
    t, results = torch.rand(batch_shape[:time_rank]), []
    for is_enabled in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "_MAX_TERM_COUNT", launch._MAX_TERM_COUNT * is_enabled)
            plan_cache.clear_plans()
            results.append(compute_results(noise, data, t))
    assert all(map(torch.equal, *results))
