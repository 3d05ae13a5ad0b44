"""Database URLs: which driver opens one, and how to show one."""

import re
from importlib.util import find_spec

from hpsearch.errors import UsageError

_POSTGRES = re.compile(r"^postgres(ql(\+psycopg)?)?://")
_SECRET_OPTION = re.compile(r"(?:password|passwd|pwd|secret|token|odbc_connect)=([^&]*)", re.I)
# Up to the last "@", so that a password which should have been percent-encoded is hidden whole.
_PASSWORD = re.compile(r"(?:[\w+]*:?/+)?+[^:/]*:(.*)@", re.S)


def normalize(url: str) -> str:
    """The URL with its driver chosen: a plain Postgres URL gets psycopg 3."""
    if not _POSTGRES.match(url):
        return url
    if find_spec("psycopg") is None:
        raise UsageError(f'{redact(url)} needs the Postgres driver. Run: pip install "hpsearch[postgres]"')
    return _POSTGRES.sub("postgresql+psycopg://", url)


def redact(url: str) -> str:
    """The URL without its password, fit to print or store. It need not be well formed."""
    if url.startswith(("sqlite:///", "sqlite+pysqlite:///")):
        return url
    # The two kinds overlap where an "@" follows "password=", and then both are hidden.
    matches = filter(None, [_PASSWORD.match(url), *_SECRET_OPTION.finditer(url)])
    shown, hidden_to = "", 0
    for start, end in sorted(match.span(1) for match in matches):
        if start > hidden_to:
            shown += f"{url[hidden_to:start]}***"
        hidden_to = max(hidden_to, end)
    return shown + url[hidden_to:]
