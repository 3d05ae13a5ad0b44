import subprocess
import sys

import pytest

from hpsearch.errors import UsageError
from hpsearch.study.store import urls


@pytest.mark.parametrize(
    ("url", "normal"),
    [
        ("postgresql://u:p@h/d", "postgresql+psycopg://u:p@h/d"),
        ("postgres://h/d", "postgresql+psycopg://h/d"),
        ("postgresql+psycopg://h/d", "postgresql+psycopg://h/d"),
        ("postgresql+psycopg2://h/d", "postgresql+psycopg2://h/d"),
        ("sqlite:///postgresql://x", "sqlite:///postgresql://x"),
    ],
)
def test_plain_postgres_gets_psycopg_3(url, normal):
    assert urls.normalize(url) == normal


def test_a_missing_driver_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(UsageError, match=r"u:\*\*\*@h/d .*hpsearch\[postgres\]"):
        urls.normalize("postgresql://u:secret@h/d")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://u:secret@h:5432/d", "postgresql://u:***@h:5432/d"),
        ("postgresql://:secret@h/d", "postgresql://:***@h/d"),
        ("postgresql://u:se@c/r:e?t@h/d", "postgresql://u:***@h/d"),
        ("postgresql://u://secret@h/d", "postgresql://u:***@h/d"),
        ("postgresql://u:se&password=cret@h/d", "postgresql://u:***"),
        ("postgresql://me@corp:secret@h/d", "postgresql://me@corp:***@h/d"),
        ("postgresql:/u:secret@h/d", "postgresql:/u:***@h/d"),
        ("postgresql//u:secret@h/d", "postgresql//u:***@h/d"),
        ("u:secret@h/d", "u:***@h/d"),
        ("host=h password=secret user=u", "host=h password=***"),
        ("postgresql://h:1/d?password=a@b&sslmode=require", "postgresql://h:***&sslmode=require"),
        ("postgresql://h:1/d?password=ab&sslmode=require", "postgresql://h:1/d?password=***&sslmode=require"),
        ("postgresql://u@h/d?user=u&sslpassword=secret", "postgresql://u@h/d?user=u&sslpassword=***"),
        ("postgresql://u@h:5432/d", "postgresql://u@h:5432/d"),
        ("sqlite:////runs/12:30@night.db", "sqlite:////runs/12:30@night.db"),
    ],
)
def test_no_password_is_shown(url, shown):
    assert urls.redact(url) == shown


def test_importing_it_loads_no_database_library():
    code = "import sys, hpsearch.study.store.urls; print({'optuna', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
