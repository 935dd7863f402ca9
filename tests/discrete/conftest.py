import pytest

from tests.conftest import force_backend


@pytest.fixture(params=["reference", "triton"])
def discrete_backend(request):
    """The two implementations of the categorical ops: the "cpu" backend runs the same code as "reference"."""
    with force_backend(request.param) as name:
        yield name
