"""A thread on each rank that answers signals and keeps a trial's time, whatever the objective is doing."""

import contextlib
import faulthandler
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_TICK = 0.1
_INTERRUPT = signal.SIGURG  # ignored by default, and hardly used by anything else
LAST_RESORT_SECONDS = 10  # after the grace, for the coordinator to act first


def grace() -> float:
    """The seconds that ranks get to leave a trial that has timed out."""
    return float(os.environ.get("HPSEARCH_TIMEOUT_GRACE", 30))


class TrialTimeout(BaseException):
    """No `Exception`, so that an objective's `except Exception` does not swallow it."""


@dataclass
class Timer:
    seconds: float
    interrupt: Callable[[BaseException], None]  # runs in the main thread
    overdue: Callable[[str], None]  # gets the stack of the main thread
    evidence: int  # a file descriptor
    used: float = 0.0
    stack: str | None = None  # once the time has passed


class Watchdog:
    """Python runs a signal's handler only between the main thread's bytecodes, which may be minutes away.

    The wake-up descriptor is written at once, so this thread hears of a signal in time.
    """

    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self._on_signal: Callable[[int], None] | None = None
        self._heard: set[int] = set()
        self._signals = signals
        self._timer: Timer | None = None
        self._pauses = 0
        self._lock = threading.Lock()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Watchdog":
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in self._signals}
            self._previous[_INTERRUPT] = signal.signal(_INTERRUPT, self._interrupt)
            self._previous_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            _installed.append(self)
        self._thread = threading.Thread(target=self._watch, name="hpsearch-watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._uninstall()
        os.write(self._writer, b"\0")
        self._thread.join()
        os.close(self._reader)
        os.close(self._writer)

    def _uninstall(self) -> None:
        if self in _installed:
            _installed.remove(self)
            signal.set_wakeup_fd(self._previous_wakeup)
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        os.write(self._writer, bytes([number]))  # asyncio may have taken over the wake-up descriptor

    def _interrupt(self, *_: object) -> None:
        timer = self._timer
        if timer and timer.stack and not self._pauses:
            timer.interrupt(TrialTimeout(f"the trial ran longer than trial_timeout ({timer.seconds:g} s)"))

    def _watch(self) -> None:
        last = time.monotonic()
        while True:
            if select.select([self._reader], [], [], _TICK)[0]:
                for number in os.read(self._reader, 64):
                    if number == 0:
                        return
                    if number in self._signals and number not in self._heard:
                        self._hear(number)
            now = time.monotonic()
            with self._lock:
                if self._timer:
                    self._advance(self._timer, now - max(last, self._timer_started))
            last = now

    def _hear(self, number: int) -> None:
        self._heard.add(number)
        if self._on_signal:
            self._on_signal(number)
        elif number != signal.SIGUSR1:
            os._exit(128 + number)  # no trial is running, so there is nothing to store

    @contextlib.contextmanager
    def answering(self, on_signal: Callable[[int], None]) -> Iterator[None]:
        """`on_signal` runs in this thread, once for each signal. An earlier SIGUSR1 has been kept for it."""
        self._on_signal = on_signal
        try:
            for number in self._heard.copy():
                on_signal(number)
            yield
        finally:
            self._on_signal = None

    def _advance(self, timer: Timer, seconds: float) -> None:
        if not self._pauses:
            timer.used += seconds
        self._arm_last_resort(timer)
        if timer.used >= timer.seconds and timer.stack is None and not self._pauses:
            frame = sys._current_frames()[self._timed_thread]
            timer.stack = "".join(traceback.format_stack(frame))
            timer.overdue(timer.stack)
            signal.pthread_kill(self._timed_thread, _INTERRUPT)

    @staticmethod
    def _arm_last_resort(timer: Timer) -> None:
        # Code that never releases the interpreter stops this thread too, but not faulthandler's.
        left = timer.seconds - timer.used + grace() + LAST_RESORT_SECONDS
        faulthandler.dump_traceback_later(max(left, _TICK), exit=True, file=timer.evidence)

    @contextlib.contextmanager
    def timing(self, timer: Timer | None) -> Iterator[None]:
        if timer is None:
            yield
            return
        with self._lock:
            self._timer, self._timer_started, self._timed_thread = (
                timer,
                time.monotonic(),
                threading.get_ident(),
            )
            self._arm_last_resort(timer)
        try:
            yield
        finally:
            self.stop_timing()

    def stop_timing(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            with self._lock:
                faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that the coordinator takes, as when it waits for the database, is not the trial's."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
        self._interrupt()


_installed: list[Watchdog] = []


def _forget_in_child() -> None:
    """A data loader's worker gets SIGTERM in the normal course of things. That must not end the job."""
    for watchdog in reversed(_installed.copy()):
        watchdog._uninstall()


os.register_at_fork(after_in_child=_forget_in_child)
