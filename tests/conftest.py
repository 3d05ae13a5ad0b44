import pytest

from tests.postgres import postgres, postgres_url  # noqa: F401
from tests.ranks import MPICH, OPENMPI


@pytest.fixture(scope="session", params=[OPENMPI, MPICH], ids=lambda mpi: mpi.name)
def mpi(request):
    return request.param
