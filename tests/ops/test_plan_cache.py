"""A cached plan serves only the calls that it was built for."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fmkernels as fm


@given(indices=st.lists(st.tuples(*[st.integers(0, 4)] * 4, st.booleans()), min_size=2, max_size=12))
def test_any_sequence_of_signatures_and_aliases(fast_backend, indices):
    """Consecutive calls of one program differ in layout, dtype, aliasing, operand type and grad mode."""
    fields = [*torch.randn(2, 3, 3), torch.randn(3, 3).T, torch.randn(3, 3).bfloat16()]
    fields.append(torch.randn(3, 3, requires_grad=True))
    step_sizes = [0.5, 2, torch.tensor(0.25), torch.rand(3), fields[0]]
    for x_index, velocity_index, dt_index, out_index, is_grad_enabled in indices:
        x, velocity, dt = fields[x_index], fields[velocity_index], step_sizes[dt_index]
        has_output = out_index < 2 and not is_grad_enabled
        with torch.set_grad_enabled(is_grad_enabled):
            expected = fm.reference.euler_step(x, velocity, dt)
            actual = fm.euler_step(x, velocity, dt, out=fields[out_index] if has_output else None)
        assert_close(actual, expected)
        assert actual.requires_grad == expected.requires_grad


def test_lazy_noise_of_another_shape_is_rejected_after_a_cached_call(fast_backend):
    data, t = torch.ones(2, 3), torch.rand(2)
    fm.interpolate(fm.lazy_noise(data), data, t)
    with pytest.raises(ValueError, match="noise has shape"):
        fm.interpolate(fm.lazy_noise(data.T), data, t)


def test_cached_plan_is_not_launched_under_selective_checkpointing(fast_backend):
    """The modes of selective checkpointing are invisible to a tensor guard."""
    x, seen_ops = torch.ones(2, 3, requires_grad=True), []

    def record_op(context, op, *arguments, **keywords):
        seen_ops.append(op)
        return CheckpointPolicy.PREFER_RECOMPUTE

    fm.euler_step(x, x, 0.5)
    context_fn = functools.partial(create_selective_checkpoint_contexts, record_op)
    checkpoint(fm.euler_step, x, x, 0.5, use_reentrant=False, context_fn=context_fn)
    assert torch.ops.fmkernels.fused.default in seen_ops
