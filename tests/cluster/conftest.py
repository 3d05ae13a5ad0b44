import pytest

from tests.cluster.hosts import Hosts


@pytest.fixture(scope="package")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as started:
        yield started
