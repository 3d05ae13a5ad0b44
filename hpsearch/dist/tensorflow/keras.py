"""Horovod's other spelling of `hpsearch.dist.keras`. It is the same module."""

import sys

import hpsearch.dist.keras

_prefix = hpsearch.dist.keras.__name__
sys.modules.update(
    {
        __name__ + name.removeprefix(_prefix): module
        for name, module in sys.modules.copy().items()
        if name.startswith(_prefix)
    }
)
