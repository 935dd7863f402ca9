import contextlib
import functools
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import fmkernels as fm
from fmkernels.backends.cpu import library
from fmkernels.ops import plan_cache
from tests.helpers.import_time_tensors import ImportTimeTensorRecorder

GPU = torch.cuda.is_available()
import_time_tensors = ImportTimeTensorRecorder()


def pytest_addoption(parser):
    parser.addoption("--emulate", metavar="sm_90", help="run Triton's compiled PTX, not its interpreter")


def pytest_configure(config):
    if target := config.getoption("emulate"):
        if GPU:
            raise pytest.UsageError("--emulate runs on CPU tensors; hide the GPU with CUDA_VISIBLE_DEVICES=")
        os.environ.pop("TRITON_INTERPRET", None)
        from tests.helpers.ptx.launch import install_emulator

        install_emulator(target)
    elif not GPU:
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with import_time_tensors:
        return (yield)


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def prepare_test(request):
    """Seeds torch, and sets up the backend before other fixtures create tensors on the default device."""
    torch.manual_seed(0)
    for name in {"backend", "fast_backend"}.intersection(request.fixturenames):
        locations = import_time_tensors.find_locations(request.path)
        assert not locations, f"{locations} creates a tensor at import, which would not be on the GPU"
        request.getfixturevalue(name)


@functools.cache
def patch_interpreter_rounding():
    """Triton's interpreter truncates to bf16 and mishandles its subnormals; a GPU rounds to nearest even."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, rounding):
        torch_dtypes = {tl.bfloat16: torch.bfloat16, tl.float16: torch.float16, tl.float32: torch.float32}
        bits = torch.frombuffer(bytearray(values.tobytes()), dtype=torch_dtypes[source]).to(
            torch_dtypes[target]
        )
        return bits.view(torch.uint8).numpy().view(f"u{bits.itemsize}").reshape(values.shape)

    interpreter._convert_float = convert


@contextlib.contextmanager
def force_backend(name):
    """Forces a backend, or a CPU instruction set. For Triton on a GPU, it also sets the default device."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if name in library.INSTRUCTION_SETS:
            patch.setattr(library, "instruction_set", name)
            plan_cache.clear_plans()
            stack.callback(plan_cache.clear_plans)
        if name == "triton" and GPU:
            stack.enter_context(torch.device("cuda"))
        elif name == "triton":
            patch_interpreter_rounding()
            stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(fm.use_backend("cpu" if name in library.INSTRUCTION_SETS else name))
        yield name


@pytest.fixture(params=["reference", *library.INSTRUCTION_SETS, "triton"])
def backend(request):
    """Each backend and instruction set. Keep inputs small: Triton's interpreter is slow."""
    with force_backend(request.param) as name:
        yield name


@pytest.fixture(params=[*library.INSTRUCTION_SETS[-1:], *["triton"] * GPU])
def fast_backend(request):
    """The kernels that run at full speed here, for large inputs and long loops."""
    with force_backend(request.param) as name:
        yield name
