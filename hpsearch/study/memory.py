"""Gives back what a trial held, so that the next one has it all."""

import gc
import sys

import psutil

_GROWTH_BYTES = 16 << 20


class Collector:
    """A full collection takes 0.1 s with a framework loaded, so quick trials that leave nothing skip it."""

    def __init__(self, has_gpu: bool) -> None:
        self._has_gpu = has_gpu  # whose memory the process's size says nothing about
        self._process = psutil.Process()
        self._level = self._process.memory_info().rss
        self._files = self._process.num_fds()  # a process group's sockets and threads take little memory

    def release(self, out_of_memory: bool) -> None:
        resident = self._process.memory_info().rss
        self._level = min(self._level, resident)
        grown = resident > self._level + _GROWTH_BYTES or self._process.num_fds() > self._files
        if out_of_memory or self._has_gpu or grown:
            gc.collect()
            self._level, self._files = self._process.memory_info().rss, self._process.num_fds()
        if self._has_gpu and (torch := sys.modules.get("torch")):
            torch.cuda.empty_cache()
        if self._has_gpu and (cupy := sys.modules.get("cupy")):
            cupy.get_default_memory_pool().free_all_blocks()


def ran_out(error: BaseException) -> bool:
    """Whether this is some framework's way to say that memory ran out."""
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}:
        return True
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
    return isinstance(error, RuntimeError | OSError) and any(each in str(error).lower() for each in phrases)
