"""The store: Optuna's schema, read from memory and written in batches. See docs/store.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Storage"]

if TYPE_CHECKING:
    from hpsearch.study.store.storage import Storage


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `urls` costs neither Optuna nor SQLAlchemy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.storage"), name)
