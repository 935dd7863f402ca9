import pytest

from fmkernels.backends.cpu import library
from tests.conftest import force_backend


@pytest.fixture(params=["reference", "triton"])
def discrete_backend(request):
    """The two implementations of the categorical ops: the "cpu" backend runs the same code as "reference"."""
    with force_backend(request.param) as name:
        yield name


@pytest.fixture(params=["reference", *library.INSTRUCTION_SETS[-1:], "triton"])
def loss_backend(request):
    """The losses have a third implementation, for small batches on the "cpu" backend."""
    with force_backend(request.param) as name:
        yield name
