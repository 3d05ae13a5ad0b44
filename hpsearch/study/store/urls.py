"""Database URLs: which driver opens one, and how to show one."""

import re
from importlib.util import find_spec

from hpsearch.errors import UsageError

_POSTGRES = re.compile(r"^postgres(ql(\+psycopg)?)?://")
_SECRET_OPTION = re.compile(r"([?&;][\w.]*(?:password|passwd|pwd|secret|token|odbc_connect)=)[^&]*", re.I)
# Up to the last "@", so that a password which should have been percent-encoded is hidden whole.
_PASSWORD = re.compile(r"^((?:[^:/]*:/+)?[^:/]*:)(?!//).*@", re.S)


def normalize(url: str) -> str:
    """The URL with its driver chosen: a plain Postgres URL gets psycopg 3."""
    if not _POSTGRES.match(url):
        return url
    if find_spec("psycopg") is None:
        raise UsageError(f'{redact(url)} needs the Postgres driver. Run: pip install "hpsearch[postgres]"')
    return _POSTGRES.sub("postgresql+psycopg://", url)


def redact(url: str) -> str:
    """The URL without its password, fit to print or store. It need not be well formed."""
    if url.startswith(("sqlite:", "sqlite+pysqlite:")):
        return url
    return _PASSWORD.sub(r"\1***@", _SECRET_OPTION.sub(r"\1***", url))
