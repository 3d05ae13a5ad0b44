"""Finished results that the database could not take, kept in files until it can."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from hpsearch.study.store.changes import Changes
from hpsearch.study.store.rows import to_local, to_utc
from hpsearch.study.store.schema import id_of

logger = logging.getLogger("hpsearch")


@dataclass(frozen=True)
class Result:
    """It names no database, as jobs may reach one by different URLs. The id and start identify its row."""

    path: Path
    trial_id: int
    started: datetime | None
    finished: datetime | None
    state: TrialState
    values: list[float] | None
    changes: Changes


def in_full(trial: FrozenTrial) -> str:
    fields = ("number", "values", "params", "intermediate_values", "user_attrs")
    return json.dumps({"state": trial.state.name} | {name: getattr(trial, name) for name in fields})


def _prefix(study_name: str) -> str:
    return "result-" + hashlib.sha256(study_name.encode()).hexdigest()[:16]


def _time(text: str | None) -> datetime | None:
    return None if text is None else to_local(datetime.fromisoformat(text))


class Spool:
    def __init__(self, folder: Path | None) -> None:
        # The second place is often on another disk, which matters when the first is full.
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        self._folders = [Path(place).absolute() for place in (folder, state / "hpsearch/spool") if place]

    def keep(self, study_name: str, trial: FrozenTrial) -> Path | None:
        """Writes the result durably and returns where, or None if no folder takes it."""
        record = {
            "study": study_name,
            "number": trial.number,
            "trial_id": id_of(trial),
            "started": to_utc(trial.datetime_start),
            "finished": to_utc(trial.datetime_complete),
            "state": trial.state.name,
            "values": trial.values,
            "changes": asdict(Changes.of(trial)),
        }
        for folder in self._folders:
            path = folder / f"{_prefix(study_name)}-{trial.number}-{uuid.uuid4().hex[:8]}.json"
            partial = path.with_suffix(".partial")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with partial.open("w") as file:
                    json.dump(record, file, default=datetime.isoformat)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
                _sync(folder)
                return path
            except OSError:
                discard(partial)
        return None

    def results(self, study_name: str) -> Iterator[Result]:
        paths: list[Path] = []
        for folder in self._folders:
            with suppress(OSError):
                paths += sorted(folder.glob(f"{_prefix(study_name)}-*.json"))
        for path in paths:
            try:
                record = json.loads(path.read_bytes())
                changes = Changes(**record["changes"])
                changes.steps = {int(step): value for step, value in changes.steps.items()}
                times = _time(record["started"]), _time(record["finished"])
                yield Result(
                    path, record["trial_id"], *times, TrialState[record["state"]], record["values"], changes
                )
            except FileNotFoundError:
                pass  # another job has just stored it
            except (OSError, ValueError, KeyError, TypeError) as error:
                logger.warning("Cannot read the kept result %s: %r", set_aside(path), error)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def set_aside(path: Path) -> Path:
    """Renames a file so that it is kept but not tried again."""
    with suppress(OSError):
        return path.replace(path.with_suffix(".unstored"))
    return path
