"""Invalid input raises an error that names the argument, before anything is written."""

import numpy as np
import pytest
import torch

import fmkernels as fm


def make_valid_arguments():
    return {"pred": torch.ones(4, 3), "noise": torch.ones(4, 3), "data": torch.ones(4, 3), "t": torch.rand(4)}


BAD_LOSS_ARGUMENTS = [
    ("noise", lambda: torch.ones(4, 1), ValueError, r"noise has shape \[4, 1\].*\[4, 3\]"),
    ("noise", lambda: fm.lazy_noise(torch.ones(3, 4)), ValueError, r"noise has shape \[3, 4\]"),
    ("noise", lambda: torch.ones(4, 3, device="meta"), ValueError, "noise is on device meta"),
    ("noise", lambda: None, TypeError, "noise must be"),
    ("noise", lambda: torch.ones(4, 3).to_sparse(), TypeError, "noise must be a dense"),
    ("data", lambda: torch.ones(4, 3, dtype=torch.uint8), TypeError, "data must be .* got a torch.uint8"),
    ("data", lambda: np.ones((4, 3)), TypeError, "data must be .* got ndarray"),
    ("pred", lambda: (torch.ones(4, 3),), TypeError, "pred must be"),
    ("pred", lambda: torch.ones(4, 3, dtype=torch.complex64), TypeError, "pred must be"),
    ("t", lambda: torch.rand(3), ValueError, r"t has shape \[3\].*\[4, 3\]"),
    ("t", lambda: torch.rand(4, 3, 1), ValueError, r"t has shape \[4, 3, 1\]"),
    ("t", lambda: torch.ones(4, dtype=torch.int64), TypeError, "t must be a float"),
    ("t", lambda: 1, TypeError, "t must be a float"),
    ("t", lambda: 500.0, ValueError, r"t must lie in \[0, 1\]"),
    ("t", lambda: float("nan"), ValueError, r"t must lie in \[0, 1\]"),
    ("t", lambda: [0.5] * 4, TypeError, "t must be a float"),
    ("weight", lambda: torch.ones(3), ValueError, r"weight has shape \[3\]"),
    ("weight", lambda: [1.0], TypeError, "weight must be"),
    ("mask", lambda: torch.ones(4), TypeError, "mask must be boolean"),
    ("mask", lambda: 0.5, TypeError, "mask must be boolean"),
    ("mask", lambda: torch.ones(3, dtype=torch.bool), ValueError, r"mask has shape \[3\]"),
    ("reduction", lambda: "average", ValueError, "reduction must be one of 'mean'"),
    ("denominator", lambda: torch.ones(4), ValueError, "denominator must hold one value"),
    ("denominator", lambda: -1, ValueError, "denominator must not be negative"),
    ("dtype", lambda: torch.int32, TypeError, "dtype must be"),
    ("path", lambda: "linear", TypeError, "path must be"),
]


@pytest.mark.parametrize("name, value, error, message", BAD_LOSS_ARGUMENTS)
def test_loss_arguments(name, value, error, message):
    fm.fused_flow_matching(**make_valid_arguments())  # Its cached plan must not accept the invalid call.
    with pytest.raises(error, match=message):
        fm.fused_flow_matching(**make_valid_arguments() | {name: value()})


@pytest.mark.parametrize("invalid_time", [-1e-6, 1.001, 999.0, torch.nan])
@pytest.mark.parametrize(
    "op", [fm.interpolate, fm.target_velocity, lambda *a: fm.flow_matching_loss(a[0], *a)]
)
def test_times_out_of_range(backend, op, invalid_time):
    x, t = torch.ones(40, 2), torch.rand(40)
    op(x, x, t)
    t[37] = invalid_time
    if t.is_cuda:
        assert op(x, x, t).isnan().any()
    else:
        with pytest.raises(ValueError, match=r"t must lie in \[0, 1\]"):
            op(x, x, t)


def test_triton_kernel_turns_an_invalid_time_into_nan(monkeypatch):
    from tests.conftest import force_backend

    monkeypatch.setattr("fmkernels.backends.layout.KernelSpec.find_time_tensors", lambda spec: [])
    with force_backend("triton"):
        x, t = torch.ones(3, 11), torch.tensor([0.5, 2.0, -1.0])
        for result in fm.fused_flow_matching(x, x, x, t, reduction="none"):
            assert result.isnan().all(1).tolist() == [False, True, True]


def test_float64_time_just_out_of_range():
    with pytest.raises(ValueError, match="t must lie in"):
        fm.interpolate(torch.ones(1), torch.ones(1), torch.tensor([1 + 1e-12], dtype=torch.float64))


def test_numpy_scalars_are_accepted():
    assert fm.interpolate(torch.zeros(1), torch.ones(1), np.float32(0.5)) == 0.5
    assert fm.euler_step(torch.zeros(1), torch.ones(1), np.float32(0.5)) == 0.5
    assert fm.regression_loss(torch.ones(2), torch.zeros(2), denominator=np.int64(4)) == 0.5


def test_out_is_unchanged_by_a_rejected_step(backend):
    buffer, square, velocity = torch.ones(10), torch.ones(3, 3), torch.ones(9)
    for arguments, out, message in [
        ((buffer[:9], velocity, 0.1), buffer[1:], "out partly overlaps x"),
        ((velocity, buffer[1:], 0.1), buffer[:9], "out partly overlaps velocity"),
        ((velocity, velocity, buffer[:1]), buffer[:9], "out partly overlaps dt"),
        ((square, square, 0.1), square.T, "out partly overlaps x"),
        ((velocity, velocity, 0.1), buffer[:1].expand(9), "out must not overlap itself"),
        ((velocity, velocity, 0.1), buffer, r"out must have shape \[9\]"),
        ((velocity, velocity, torch.ones(2)), buffer[:9], "dt has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            fm.euler_step(*arguments, out=out)
    assert (buffer == 1).all() and (square == 1).all()


def test_tensor_with_freed_storage():
    for offset in (0, 4):
        x = torch.ones(12)[offset : offset + 8]
        fm.euler_step(x, x, 0.1)
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage"):
            fm.euler_step(x, x, 0.1)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: fm.euler_step(x, x, 0.1, uncond=x), ValueError, "uncond and guidance"),
        (lambda x: fm.euler_step(x, x, 0.1, guidance=2.0), ValueError, "uncond and guidance"),
        (lambda x: fm.euler_step(x, x, 0.1, out=x.int()), TypeError, "out must be"),
        (lambda x: fm.euler_step(x, x, 0.1, out=x, dtype=torch.float16), ValueError, "dtype is"),
        (
            lambda x: fm.regression_loss(x, x, reduction="sum", denominator=2),
            ValueError,
            "denominator requires",
        ),
        (lambda x: fm.regression_loss(x[0], x[0], reduction="sample"), ValueError, "batch dimension"),
        (lambda x: fm.lazy_noise((2, 3)), TypeError, "like must be"),
        (lambda x: fm.lazy_noise(x, seed=1.5), TypeError, "seed must be"),
        (lambda x: fm.lazy_noise(x, seed=2**64), ValueError, "seed must fit"),
        (lambda x: fm.lazy_noise(x, seed=1, generator=torch.Generator()), ValueError, "at most one"),
        (lambda x: fm.lazy_noise(x, generator=1), TypeError, "generator must be"),
        (lambda x: fm.sample(lambda x, t: x, x, steps=0), ValueError, "steps must be at least 1"),
        (lambda x: fm.LinearPath(1.0), ValueError, "sigma_min"),
        (lambda x: fm.use_backend("cuda").__enter__(), ValueError, "'reference', 'cpu', 'triton'"),
    ],
)
def test_other_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2))
