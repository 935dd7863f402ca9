import pytest
import torch

from fmkernels.sampling.graphs import runtime
from tests.helpers.mock_graph import MockGraphRuntime

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


@pytest.fixture
def mock_runtime(monkeypatch):
    monkeypatch.setattr(runtime, "GraphRuntime", MockGraphRuntime)


@pytest.fixture(params=["mock", pytest.param("gpu", marks=requires_gpu)])
def device(request):
    """Makes the CPU with mock graphs, or a GPU with CUDA graphs, the default device."""
    if request.param == "mock":
        request.getfixturevalue("mock_runtime")
    with torch.device("cpu" if request.param == "mock" else "cuda"):
        yield torch.get_default_device()
