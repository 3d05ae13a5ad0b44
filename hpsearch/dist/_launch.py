"""`-np`: starts the ranks, passes signals on, starts a job again that lost a rank, and leaves nothing behind.

The launching process never starts MPI.
"""

import contextlib
import ctypes
import logging
import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from hpsearch.collectives import launcher
from hpsearch.dist._launch_command import find_launcher, find_library, flags, placement
from hpsearch.dist._launch_status import NOTE, NOTE_START, STATUS_FILE, note_exit, note_progress, read_notes
from hpsearch.errors import UsageError

__all__ = ["launch", "note_exit", "note_progress"]

log = logging.getLogger("hpsearch")

_ATTEMPTS = 3  # in a row without progress
_GRACE = 10  # seconds from SIGINT or SIGTERM to SIGKILL
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RULE = rb"-{70,}\n"
# What launchers add to an exit status or a signal that the ranks have explained already.
_NOISE = re.compile(
    _RULE + rb"(?:Primary job +terminated normally|\w+ detected that one or more processes exited with)"
    rb"(?s:.*?)"
    + _RULE
    + rb"|(?m:^\[mpiexec@\S+ (?:Sending|Press) Ctrl-C.*\n|^\w+: Forwarding signal \d+ to job\n)"
)
# MPICH reports a killed rank on standard output, where results go, and a line at a time.
_OBITUARY = re.compile(
    rb"^(?:\n?={83}|= +(?:PID \d+ RUNNING AT (?P<host>.*)|BAD TERMINATION OF.*|EXIT CODE: \d+|CLEANING UP.*"
    rb"|YOU CAN IGNORE THE BELOW.*)|YOUR APPLICATION TERMINATED WITH THE EXIT STRING: (?P<cause>.*)"
    rb"|This typically refers to a problem with your application.|Please see the FAQ page for debugging.*)\n",
    re.MULTILINE,
)


def launch(
    command: list[str],
    ranks: int,
    *,
    hosts: str | None = None,
    hostfile: Path | None = None,
    restart: bool = False,
    ulfm: bool = False,
) -> int:
    """Runs `command` on `ranks` ranks, and gives the job's exit status."""
    _refuse_second_launcher()
    if ranks < 1:
        raise UsageError(f"-np is {ranks}. It must be at least 1.")
    counts = placement(ranks, hosts, hostfile)
    search = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not (program := shutil.which(command[0], path=search)):
        advice = f" Did you mean `python {command[0]}`?" if command[0].endswith(".py") else ""
        raise UsageError(f'"{command[0]}" is not a program that can be run.{advice}')
    library = find_library()
    mpirun = str(find_launcher(library))

    environ = {"PYTHONUNBUFFERED": "1", **os.environ, "HPSEARCH_STARTED": repr(time.time())}
    launcher.forget_place(environ)
    with tempfile.NamedTemporaryFile(prefix="hpsearch-status-") as status_file, _caught_signals() as signals:
        notes = Path(status_file.name)
        if restart:
            environ[STATUS_FILE] = str(notes)
        words = [
            mpirun,
            *flags(library, ranks, counts, environ, ulfm),
            os.path.abspath(program),
            *command[1:],
        ]
        # Open MPI's launcher kills its ranks when asked to end. MPICH's only passes the request on, but its
        # daemons kill them when it dies.
        last_signal = signal.SIGTERM if library.is_open_mpi else signal.SIGKILL
        fruitless = 0
        while True:
            notes.write_bytes(b"")
            status = _Attempt(words, environ, last_signal, notes).wait(signals)
            noted = read_notes(notes)
            if noted.exit is not None:
                return noted.exit
            if ending := [number for number in signals if number != signal.SIGUSR1]:
                return 128 + ending[0]
            if not restart or status == 2:  # 2: the ranks refused the launch before the study began
                return status
            if signals:
                return 128 + signals[0]
            fruitless = 0 if noted.progress else fruitless + 1
            if fruitless == _ATTEMPTS:
                log.error(
                    f"The job ended abnormally {_ATTEMPTS} times in a row with no progress, so it is not "
                    "started again. The cause is above. The same command resumes the study."
                )
                return 1
            log.warning("The job lost a rank. Starting it again.")


def _refuse_second_launcher() -> None:
    launcher.leave_parents_place()
    if (place := launcher.place()) and (place.size > 1 or place.launcher != "srun"):
        name = "srun" if place.launcher == "srun" else "mpirun"
        place.refuse(f"-np starts the ranks, but {name} has started them already. Use one of the two.")


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Attempt:
    """One run of the launcher."""

    def __init__(self, words: list[str], environ: dict[str, str], last_signal: int, notes: Path) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans, such as a dead rank's workers, come to us
        self._strangers = psutil.Process().children()
        self._notes = notes
        self._held = b""
        self._process = subprocess.Popen(
            words,
            env=environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Otherwise it would get Ctrl-C from the terminal too, and take ours for a second one.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(last_signal), 0, 0, 0),
        )

    def wait(self, signals: list[int]) -> int:
        passed, deadline = 0, float("inf")
        with self._process as process, selectors.DefaultSelector() as outputs:
            assert process.stdout and process.stderr
            outputs.register(process.stdout, selectors.EVENT_READ, self._show_stdout)
            outputs.register(process.stderr, selectors.EVENT_READ, self._show_stderr)
            while process.poll() is None:
                self._relay(outputs, 0.02)
                for number in signals[passed:]:
                    passed += 1
                    if number == signal.SIGUSR1 or deadline == float("inf"):
                        process.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
                        if number != signal.SIGUSR1:
                            deadline = time.monotonic() + _GRACE
                    elif number == signal.SIGINT:
                        deadline = 0
                if time.monotonic() > deadline:
                    process.kill()
            if process.returncode or signals:
                self._kill_leftovers()
            self._relay(outputs, 0)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _kill_leftovers(self) -> None:
        while leftovers := [child for child in psutil.Process().children() if child not in self._strangers]:
            for child in leftovers:
                with contextlib.suppress(psutil.Error):
                    child.kill()
            if psutil.wait_procs(leftovers, timeout=_GRACE)[1]:
                return  # stuck in the kernel, as on a dead file server

    @staticmethod
    def _relay(outputs: selectors.BaseSelector, timeout: float) -> None:
        for key, _ in outputs.select(timeout):
            # More than a pipe holds, so that a message that was written at once is read at once.
            if text := os.read(key.fd, 1 << 20):
                key.data(text)
            else:
                outputs.unregister(key.fileobj)

    def _show_stdout(self, text: bytes) -> None:
        for match in _OBITUARY.finditer(text):
            if match["host"]:
                _write(2, b"A rank on %b ended abnormally.\n" % match["host"])
            elif match["cause"]:
                _write(2, match["cause"] + b"\n")
        _write(1, _NOISE.sub(b"", _OBITUARY.sub(b"", text)))

    def _show_stderr(self, text: bytes) -> None:
        text, self._held = self._held + text, b""
        before, zero, after = text.rpartition(b"\0")
        if zero and b"\n" not in after and NOTE_START.startswith((zero + after)[: len(NOTE_START)]):
            text, self._held = before, zero + after  # the rest of a note is still to come
        if notes := NOTE.findall(text):
            with self._notes.open("ab") as file:
                file.writelines(notes)
        _write(2, _NOISE.sub(b"", NOTE.sub(b"", text)))


def _write(descriptor: int, text: bytes) -> None:
    with contextlib.suppress(OSError):  # a closed pipe or terminal is no reason to end the job
        while text:
            text = text[os.write(descriptor, text) :]
