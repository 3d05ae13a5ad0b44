"""Data-parallel training on NumPy and CuPy arrays, with Horovod's names.

`hpsearch.dist.torch`, `.tensorflow`, `.keras` and `.mxnet` are the same for those frameworks.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpsearch.dist._arrays import *  # noqa: F403


# Loaded on first use: that starts MPI, which the process that launches the ranks must not do.
def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'hpsearch.dist' has no attribute {name!r}")
    if name != "__all__" and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    exported = {
        key: value for key, value in vars(import_module(f"{__name__}._arrays")).items() if key[0] != "_"
    }
    globals().update(exported, __all__=sorted(exported))
    if name not in globals():
        raise AttributeError(f"module 'hpsearch.dist' has no attribute {name!r}")
    return globals()[name]
