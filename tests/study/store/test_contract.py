"""Optuna's own contract suite for storages, on both databases."""

import pytest
from optuna.testing.pytest_storages import StorageTestCase

from hpsearch import Storage


@pytest.fixture(scope="module")
def shared_postgres_url(postgres):
    postgres.start()
    return postgres.new_database()


class TestContract(StorageTestCase):
    @pytest.fixture(params=["sqlite", "postgres"])
    def storage(self, request, tmp_path):
        on_postgres = request.param == "postgres"
        # One database, emptied after each test, takes a fraction of the time of a new one for each.
        url = request.getfixturevalue("shared_postgres_url") if on_postgres else f"sqlite:///{tmp_path}/s.db"
        storage = Storage(url)
        yield storage
        if on_postgres:
            for study in storage.get_all_studies():
                storage.delete_study(study._study_id)
        storage.close()
