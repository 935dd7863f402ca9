import numpy as np
import pytest
import torch

from fmkernels.backends.cpu import library
from tests.conftest import GPU, force_backend


def patch_interpreter_dot(monkeypatch):
    """Triton's interpreter stores bf16 as uint16, and multiplies those integers in tl.dot."""
    from triton.runtime import interpreter

    def to_float32(handle):
        if not handle.dtype.scalar.is_bf16():
            return handle
        values = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, interpreter.tl.float32)

    create_dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(
        interpreter.InterpreterBuilder,
        "create_dot",
        lambda builder, a, b, *arguments: create_dot(builder, to_float32(a), to_float32(b), *arguments),
    )


def patch_interpreter_range(monkeypatch):
    """With NumPy 2.4, the interpreter of Triton 3.6 cannot convert a loop's bound to an integer."""
    from triton.runtime import interpreter

    patch_tensor_class = interpreter._patch_lang_tensor

    def patch_with_index(tensor_class, scope):
        patch_tensor_class(tensor_class, scope)
        tensor_class.__index__ = lambda tensor: tensor.handle.data.item()

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)


@pytest.fixture(params=["chunked", "triton"])
def attention_backend(request, monkeypatch):
    """The two implementations of the tangent. Chunks are made small, so that small inputs have several."""
    if request.param == "chunked":
        monkeypatch.setattr("fmkernels.attention.chunked._CPU_CHUNK_SIZE", 2000)
    elif not GPU:
        patch_interpreter_dot(monkeypatch)
        patch_interpreter_range(monkeypatch)
    with force_backend("triton" if request.param == "triton" else library.instruction_set):
        yield request.param


@pytest.fixture
def device_type(attention_backend):
    return torch.get_default_device().type
