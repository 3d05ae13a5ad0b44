"""A real Postgres server for tests and benchmarks, on a loopback port of its own."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "pw-4Tq9-never-shown"


def programs():
    """The folder that holds initdb, or None. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    """Use as a context manager. It runs as `nobody` under root, whom Postgres refuses."""

    def __enter__(self):
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="hpsearch-postgres-"))
        self._data = self._folder / "data"
        self._numbers = itertools.count()
        secret = self._folder / "password"
        secret.write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
            shutil.chown(secret, self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._run("initdb", "-U", "tester", "-A", "password", f"--pwfile={secret}", "-N", "-E", "UTF8")
        with (self._data / "postgresql.conf").open("a") as settings:
            # Tests stop the server and never the machine, so what it has written survives without fsync.
            settings.write(
                f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n"
                "fsync = off\nshared_buffers = 32MB\ndynamic_shared_memory_type = mmap\n"
            )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", self._data, *arguments]
        environment = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(
            command, user=self._user, cwd=self._folder, env=environment, capture_output=True, timeout=120
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()

    @property
    def running(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "-w", "-l", self._folder / "log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the log."""
        if self.running:
            self._run("pg_ctl", "stop", "-w", "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, database):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture(scope="session")
def postgres():
    if programs() is None:
        reason = "needs a Postgres server: install Debian's postgresql, or put initdb on the PATH"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    postgres.start()  # an earlier test may have left it stopped
    return postgres.new_database()
