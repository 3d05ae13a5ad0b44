"""The study that the cluster tests run, and what stock Optuna reads of it."""

import json
from pathlib import Path

import optuna
import pytest

OBJECTIVE = f"{Path(__file__).with_name('objective.py')}:objective"


def write_study(folder, **keys):
    path = folder / "study.yaml"
    path.write_text(json.dumps({"name": "s", "objective": OBJECTIVE, "sampler": "random", **keys}))
    return path


def stored_trials(url):
    storage = optuna.storages.RDBStorage(url.replace("postgresql:", "postgresql+psycopg:"))
    try:
        return optuna.load_study(study_name="s", storage=storage).trials
    finally:
        storage.remove_session()
        storage.engine.dispose()


def states(trials):
    return [trial.state.name for trial in trials]


def assert_summed_over(ranks, trials):
    assert [trial.value for trial in trials] == pytest.approx([ranks * trial.params["x"] for trial in trials])
