import pytest

from fmkernels.backends.cpu import library
from tests.conftest import force_backend


@pytest.fixture(autouse=True, params=library.INSTRUCTION_SETS)
def instruction_set(request):
    """Runs each test of this directory on each instruction set."""
    with force_backend(request.param):
        yield
