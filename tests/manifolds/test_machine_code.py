"""The compiled manifold kernels, checked without a GPU."""

import pytest
import torch

import fmkernels as fm
from tests.helpers.compilation import compile_kernels
from tests.manifolds.cases import CASES


def make_inputs(name):
    with fm.use_backend("reference"):
        return fm.GeodesicPath(CASES[name].manifold), *CASES[name].sample_points(2, 4, 1000), torch.rand(4)


def launch_path(name):
    path, noise, data, t = make_inputs(name)
    fm.sample_path(noise, data, t, path=path)


def launch_loss(name, reduction):
    path, noise, data, t = make_inputs(name)
    pred = torch.zeros(path.manifold.get_tangent_shape(data.shape), requires_grad=True)
    fm.flow_matching_loss(pred, noise, data, t, path=path, reduction=reduction).sum().backward()


@pytest.mark.parametrize("name", ["torus", "quaternion", "matrix", "ball"])
def test_geodesic_is_one_kernel_in_registers(name):
    (kernel,) = compile_kernels("sm_90", launch_path, name)
    # libdevice's sine reserves 32 bytes of stack for the reduction of huge arguments.
    assert kernel.spilled_bytes <= 32 and kernel.shared_bytes == 0


@pytest.mark.parametrize(
    ("target", "reduction"), [("sm_90", "mean"), ("sm_90", "sample"), ("gfx942", "mean")]
)
def test_loss_compiles(target, reduction):
    kernels = compile_kernels(target, launch_loss, "quaternion", reduction)
    assert any(kernel.name.startswith("geodesic_loss") for kernel in kernels)
    if target == "sm_90":
        assert not any(kernel.spilled_bytes for kernel in kernels)
