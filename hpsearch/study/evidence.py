"""What a rank leaves in its trial's folder in case it dies, and what the next run makes of that.

The file is not synchronized to the disk. It only has to outlive the process.
"""

import contextlib
import faulthandler
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from hpsearch.study.records import PLACEMENT, Failure
from hpsearch.study.search.internals import id_of

BYSTANDER = Failure("bystander", "the job ended, because a rank of another group crashed")


def interrupted(number: int) -> Failure:
    return Failure("signal", f"interrupted by {signal.Signals(number).name}")


def _path(folder: Path, rank: int) -> Path:
    return folder / f".rank-{rank}.evidence"


class Evidence:
    """Lines of JSON notes, then Python's report of a fatal error, if there is one."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = descriptor

    def note(self, **note: Any) -> None:
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                os.write(self.descriptor, json.dumps(note).encode() + b"\n")

    def note_parameter(self, name: str, distribution: BaseDistribution, value: Any) -> None:
        """The store writes in batches, and these may be the parameters that kill the job before the next."""
        if self.descriptor is not None:
            with contextlib.suppress(TypeError):  # choices that only a study in memory takes
                text = distribution_to_json(distribution)
                self.note(name=name, distribution=text, value=distribution.to_internal_repr(value))


@contextlib.contextmanager
def kept(folder: Path, rank: int) -> Iterator[Evidence]:
    path, was_enabled = _path(folder, rank), faulthandler.is_enabled()
    with path.open("wb") as file:
        evidence = Evidence(file.fileno())
        faulthandler.enable(file)
        try:
            yield evidence
        finally:
            evidence.descriptor = None
            faulthandler.enable(sys.__stderr__ or 2) if was_enabled else faulthandler.disable()
            path.unlink(missing_ok=True)


def examine(trial: FrozenTrial, storage: BaseStorage) -> Failure | None:
    """Why a trial's job died, if its ranks left word. Also stores the parameters that the store missed."""
    placement = trial.user_attrs.get(PLACEMENT, {})
    failures, signals, restored = [], [], set(trial.params)
    for rank, host in zip(placement.get("ranks", ()), placement.get("hosts", ()), strict=False):
        try:
            lines = _path(Path(placement["dir"]), rank).read_text(errors="replace").splitlines(keepends=True)
        except OSError:
            continue
        notes = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]
        if notes[:1] != [{"trial": trial.number}]:
            continue
        for note in notes:
            if "signal" in note:
                signals.append(note["signal"])
            if "name" in note and note["name"] not in restored:
                restored.add(note["name"])
                distribution = json_to_distribution(note["distribution"])
                storage.set_trial_param(id_of(trial), note["name"], note["value"], distribution)
        if report := [line for line in lines if not line.startswith("{")]:
            stuck = report[0].startswith("Timeout")
            cause = (
                "the trial passed trial_timeout, and could not be interrupted" if stuck else report[0].strip()
            )
            failures.append(
                Failure("timeout" if stuck else "crash", cause, rank, host, "".join(report[1:]).strip())
            )
    if not failures and signals and len(signals) == len(placement["ranks"]):
        return interrupted(signals[0])
    return next(iter(failures), None)


def blame(lost: list[FrozenTrial], storage: BaseStorage) -> dict[int, Failure]:
    """A crash spends a retry of every trial that was running, unless it is known to be one trial's."""
    known = {id_of(trial): failure for trial in lost if (failure := examine(trial, storage))}
    if any(failure.kind != "signal" for failure in known.values()):
        culprits = {trial_id: failure for trial_id, failure in known.items() if failure.kind != "signal"}
        return {id_of(trial): BYSTANDER for trial in lost} | culprits
    return known
