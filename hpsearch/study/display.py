"""What the user sees of a run: a line for each finished trial, and a progress bar on a terminal."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from rich.text import Text

from hpsearch.study.records import ERROR, FAILURE, INTERRUPTIONS

_LAUNCHERS = ("prterun", "orterun", "mpirun", "mpiexec", "hydra_pmi_proxy")
_BAR_CELLS = 20
_ERASE = "\x1b[1A\x1b[2K"


def terminal_width() -> int | None:
    """Of the terminal that this rank's standard error ends up on. A launcher puts pipes in between."""
    try:
        process = psutil.Process()
        if not os.isatty(2):
            while (parent := process.parent()) and parent.name().startswith(_LAUNCHERS):
                process = parent
            if "HPSEARCH_STARTED" in os.environ:  # `-np` started the launcher
                process = parent or process
        path = os.readlink(f"/proc/{process.pid}/fd/2")
        if not path.startswith(("/dev/pts/", "/dev/tty")) or os.environ.get("TERM") == "dumb":
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except (OSError, psutil.Error):
        return None


def _plain(text: str) -> str:
    """Without colours, and with only the last state of a line that redraws itself."""
    text = Text.from_ansi(text).plain
    return "".join(character for character in text if character.isprintable() or character in "\n\t")


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _clock(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


class Display(logging.Handler):
    """Writes to the standard error that the rank had before a trial's was sent to its folder."""

    def __init__(self, decode: Callable[[str, Any], Any], *, lines: bool = True, bar: bool = False) -> None:
        super().__init__()
        self._decode, self._lines = decode, lines
        self._width = terminal_width() if bar else None
        self._writing = threading.Lock()
        self._bar = ""
        self._start: tuple[float, int] | None = None
        self._best: FrozenTrial | None = None
        self._direction: StudyDirection | None = None
        self._deadline = float("inf")
        self.states: Counter[TrialState] = Counter()
        self.causes: Counter[str] = Counter()  # of this run's failures

    def __enter__(self) -> "Display":
        self._stream = open(os.dup(2), "w", errors="backslashreplace")
        log = logging.getLogger("hpsearch")
        self._saved = log.handlers, log.propagate
        log.handlers, log.propagate = [self], False
        return self

    def __exit__(self, *_: object) -> None:
        log = logging.getLogger("hpsearch")
        log.handlers, log.propagate = self._saved
        self._write("", bar="")
        self._stream.close()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(self.format(record))

    def say(self, text: str) -> None:
        self._write(_plain(text) + "\n")

    def _write(self, text: str, bar: str | None = None) -> None:
        with self._writing:
            erase = _ERASE if self._bar else ""
            self._bar = self._bar if bar is None else bar
            try:
                # The bar ends in a newline, because a launcher forwards only whole lines.
                self._stream.write(erase + text + (self._bar and self._bar + "\n"))
                self._stream.flush()
            except OSError:
                pass  # a closed pipe or a full disk under the log must not cost a result

    def begin(
        self, directions: tuple[StudyDirection, ...], best: FrozenTrial | None, deadline: float
    ) -> None:
        self._direction = directions[0] if len(directions) == 1 else None
        self._best, self._deadline = best, deadline

    def finished(self, trial: FrozenTrial) -> None:
        self.states[trial.state] += 1
        params = ", ".join(f"{name}={_brief(self._decode(name, v))}" for name, v in trial.params.items())
        tail = f"({params or 'no parameters'}; {_clock(trial.duration.total_seconds() if trial.duration else 0)})"
        if trial.state == TrialState.FAIL:
            self._failed(trial, tail)
        elif self._lines and trial.state == TrialState.PRUNED:
            step = "" if trial.last_step is None else f" at step {trial.last_step} with {_brief(trial.value)}"
            self.say(f"Trial {trial.number} pruned{step} {tail}")
        elif self._lines:
            values = ", ".join(map(_brief, trial.values))
            self.say(f"Trial {trial.number} complete: {values} {tail}{' best so far' * self._is_best(trial)}")

    def _is_best(self, trial: FrozenTrial) -> bool:
        if self._direction is None or any(value > 0 for value in trial.constraints.values()):
            return False
        sign = -1 if self._direction == StudyDirection.MINIMIZE else 1
        if self._best is None or sign * trial.values[0] > sign * self._best.values[0]:
            self._best = trial
        return self._best is trial

    def _failed(self, trial: FrozenTrial, tail: str) -> None:
        failure = trial.system_attrs.get(FAILURE, {})
        headline, _, details = trial.user_attrs.get(ERROR, "").partition("\n")
        if failure.get("kind") in INTERRUPTIONS:
            self.say(f"Trial {trial.number} did not finish: {headline} {tail}")
            return
        cause = failure.get("cause", headline)
        self.causes[cause] += 1
        if self.causes[cause] > 1:
            self.say(f"Trial {trial.number} failed with an earlier trial's error {tail}")
        else:
            self.say(f"Trial {trial.number} failed: {headline} {tail}\n{details}".rstrip())

    def progress(self, done: int, total: int | None, running: int) -> None:
        if self._width is None:
            return
        now = time.time()
        started, done_before = self._start = self._start or (now, done)
        left = self._deadline - now
        if total is not None and done > done_before:
            left = min(left, (now - started) * (total - done) / (done - done_before))
        share = done / total if total else (now - started) / max(self._deadline - started, 1)
        filled = round(min(share, 1) * _BAR_CELLS)
        parts = [f"{done}/{total} trials" if total else f"{done} trials", f"{running} running"]
        if self._best:
            parts.append(f"best {_brief(self._best.value)}")
        if left < float("inf"):
            parts.append(f"{timedelta(seconds=round(max(left, 0)))} left")
        bar = f"[{'#' * filled}{'.' * (_BAR_CELLS - filled)}] {', '.join(parts)}"
        self._write("", bar[: self._width - 1])
