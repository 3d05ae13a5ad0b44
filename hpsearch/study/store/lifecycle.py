"""The writes that cannot wait for a batch: a trial's creation, its start and its end."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from hpsearch.errors import StoreError
from hpsearch.study.store import owners, rows, spool
from hpsearch.study.store.changes import Changes
from hpsearch.study.store.memory import StudyMemory
from hpsearch.study.store.replica import Replica, already_finished
from hpsearch.study.store.schema import id_of

logger = logging.getLogger("hpsearch")
Choice = FrozenTrial | int | None


def _blank(trial_id: int, number: int, like: FrozenTrial | None) -> FrozenTrial:
    """A trial with the state, times and values of `like` and nothing else, or one that starts now."""
    return FrozenTrial(
        trial_id=trial_id,
        number=number,
        state=like.state if like else TrialState.RUNNING,
        value=None,
        values=_checked(like.values) if like else None,
        datetime_start=rows.to_local(rows.to_utc(like.datetime_start)) if like else datetime.now(),
        datetime_complete=rows.to_local(rows.to_utc(like.datetime_complete)) if like else None,
        params={},
        distributions={},
        user_attrs={},
        system_attrs={},
        intermediate_values={},
    )


def _checked(values: Sequence[float] | None) -> list[float] | None:
    if values is not None and any(math.isnan(value) for value in values):
        raise ValueError("A trial's value cannot be stored as NaN. Fail the trial instead.")
    return None if values is None else [float(value) for value in values] or None


class Lifecycle:
    """A commit may get through while its answer is lost. The next try knows its own write by the trial's
    start or end time, to the microsecond, and does not repeat it.
    """

    def __init__(self, replica: Replica, kept: spool.Spool) -> None:
        self._replica, self._database = replica, replica.database
        self._spool = kept
        self.job = owners.Job()

    def add(self, study_id: int, choose: Callable[[], Choice], *, claim: bool) -> int | None:
        """Inserts or starts what `choose` gives, under the study's lock."""
        replica = self._replica
        sent: tuple[FrozenTrial, Changes] | None = None  # by a try whose commit may have got through

        def attempt() -> int | None:
            nonlocal sent
            with self._database.lock:
                with self._database.transaction(write=True) as connection:
                    study = replica.pull(connection, study_id, lock=True)
                    stored = study.trials.get(id_of(sent[0])) if sent else None
                    if not (sent and stored and _same_start(stored, sent[0])):
                        sent = stored = None
                        sent = self._write_choice(connection, study, choose, claim)
                if sent is None:
                    return None
                trial, changes = sent
                with replica.lock:
                    replica.put(study, stored or trial)
                    if (stored or trial).state == TrialState.RUNNING:
                        replica.started.add(id_of(trial))
                        if claim:
                            replica.claimed.add(id_of(trial))
                            replica.keep_writing()
                replica.views.wrote(study_id, changes.params)
                replica.views.build()
                return id_of(trial)

        return self._database.persist(attempt)

    def _write_choice(
        self, connection: sa.Connection, study: StudyMemory, choose: Callable[[], Choice], claim: bool
    ) -> tuple[FrozenTrial, Changes] | None:
        while isinstance(choice := choose(), int):
            if study.trials[choice].state != TrialState.WAITING:
                raise ValueError(f"Trial {study.trials[choice].number} is not waiting to be claimed.")
            if rows.heads(connection, [choice], lock=True)[choice].state == TrialState.WAITING:
                break
            self._replica.pull(connection, study.id)  # Optuna's workers take one without the study's lock
        if choice is None and claim:
            return None
        if isinstance(choice, int):
            trial, changes = copy.copy(study.trials[choice]), Changes()
            trial.state, trial.datetime_start = TrialState.RUNNING, datetime.now()
            rows.update_trial(connection, trial)
        else:
            changes = Changes.of(choice) if choice else Changes()
            self._replica.check(study, changes)
            number = len(study.trials)
            trial = _blank(-1, number, None if claim else choice)
            trial = _blank(rows.insert_trial(connection, study.id, number, trial), number, trial)
        if claim:
            changes.system_attrs[owners.OWNER] = self.job.signature(id_of(trial))
            rows.write_heartbeats(connection, [id_of(trial)])
        rows.write_changes(connection, {id_of(trial): changes})
        return changes.applied_to(trial), changes

    def move(self, trial_id: int, state: TrialState, values: Sequence[float] | None) -> bool:
        """Commits a trial's new state. A result that cannot be committed at once is spooled meanwhile."""
        study = self._replica.study_of(trial_id)
        if study.trials[trial_id].state.is_finished():
            raise already_finished(study.trials[trial_id])
        values, now = _checked(values), datetime.now()
        kept: Path | None = None

        def moved() -> FrozenTrial:
            trial = copy.copy(study.trials[trial_id])
            trial.state = state
            if state.is_finished():
                trial.values, trial.datetime_complete = values, now
            elif state == TrialState.RUNNING:
                trial.datetime_start = now
            return trial

        def attempt() -> bool:
            nonlocal kept
            try:
                return self._commit(study, trial_id, moved)
            except StoreError:
                # At the first failure and not the last, since the job may be killed while it waits.
                if state.is_finished() and kept is None:
                    kept = self._spool.keep(study.name, moved())
                raise

        if state.is_finished():
            self._replica.ending.add(trial_id)
        try:
            done = self._database.persist(attempt)
        except StoreError as error:
            if not state.is_finished():
                raise
            fate = f"is kept in {kept} for the next run to store" if kept else "could not be kept in a file"
            trial = moved()
            logger.error("The result of trial %d %s: %s", trial.number, fate, spool.in_full(trial))
            raise StoreError(f"{error}\nThe result of trial {trial.number} {fate}.") from None
        except UpdateFinishedTrialError:
            if kept:
                spool.discard(kept)
            raise
        finally:
            self._replica.ending.discard(trial_id)
        if kept:
            spool.discard(kept)
        return done

    def _commit(self, study: StudyMemory, trial_id: int, moved: Callable[[], FrozenTrial]) -> bool:
        replica = self._replica
        with self._database.lock:
            if trial_id not in replica.started:  # memory may lack what its owner wrote last
                replica.refresh(study.id)
            with replica.writing(trial_id) as (connection, head):
                if head is None or head.study_id != study.id:
                    raise StoreError(f"The study {study.name!r} was deleted from {self._database.name}.")
                trial = moved()
                if trial.state == TrialState.RUNNING:
                    ours = head.state == trial.state and head.datetime_start == rows.to_utc(
                        trial.datetime_start
                    )
                    free = head.state == TrialState.WAITING
                else:
                    trial.datetime_start = rows.to_local(head.datetime_start)
                    finished = rows.to_utc(trial.datetime_complete)
                    ours = head.state == trial.state and head.datetime_complete == finished
                    free = not head.state.is_finished()
                if free:
                    rows.update_trial(connection, trial)
                elif not ours:  # ours: an earlier try got through, though its answer did not
                    (trial,) = rows.read_trials(connection, [head])
            with replica.lock:
                replica.put(study, trial)
                if trial.state == TrialState.RUNNING and (free or ours):
                    replica.started.add(trial_id)
                elif trial.state == TrialState.WAITING:
                    replica.started.discard(trial_id)
                    replica.claimed.discard(trial_id)
            if free or ours:
                replica.views.wrote(study.id)
                replica.views.build()
            elif trial.state.is_finished():
                raise already_finished(trial)
            return free or ours


def _same_start(stored: FrozenTrial, sent: FrozenTrial) -> bool:
    if sent.state == TrialState.WAITING:  # another job may have started it since
        queued = Changes.of(sent).system_attrs.items()
        return stored.number == sent.number and queued <= Changes.of(stored).system_attrs.items()
    return (stored.number, stored.datetime_start) == (sent.number, sent.datetime_start)
