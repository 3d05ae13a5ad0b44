"""Runs in each process that a test starts. Collecting garbage is 40% of a framework's import and exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
