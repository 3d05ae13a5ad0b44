"""The errors that cross layers. Each message says what happened, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """A wrong command, study file or launch. The command prints it once and exits with status 2."""


class StoreError(RuntimeError):
    """The database stayed away or refused a write. The command prints it and exits with status 1."""


class CollectiveError(RuntimeError):
    """A collective cannot complete: another rank failed, left, or asked for something else."""


class MismatchError(CollectiveError):
    """Ranks asked for different things. The next collective works."""


@contextmanager
def needs_extra(package: str) -> Iterator[None]:
    """Around the import of an optional package, which has an extra of the same name."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"This needs {package}. Run `pip install {package}`, or install hpsearch[{package}]."
        raise ModuleNotFoundError(message, name=package) from None
