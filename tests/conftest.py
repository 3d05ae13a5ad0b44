import pytest

from tests.ranks import MPICH, OPENMPI


@pytest.fixture(scope="session", params=[OPENMPI, MPICH], ids=lambda mpi: mpi.name)
def mpi(request):
    return request.param
