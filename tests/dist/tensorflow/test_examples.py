import json
import re
import sys

import optuna
import pytest

from tests.ranks import HPSEARCH, OPENMPI, ROOT

# Runs commands one after another in the same ranks, because each takes seconds to import TensorFlow.
IN_TURN = """
import runpy, sys
examples, *commands = sys.argv[1:]
sys.path.insert(0, examples)
for command in commands:
    sys.argv = command.split()
    runpy.run_path(f"{examples}/{sys.argv[0]}", run_name="__main__")
    import hpsearch.dist as hvd
    hvd.init()
    if hvd.rank() == 0:
        print("=====", flush=True)
    hvd.shutdown()
"""
COMMANDS = {
    "search": "tensorflow_search.py convnet sqlite:///search.db --trials 2 --steps 8",
    "begun": "keras_training.py run --epochs 2",
    "resumed": "keras_training.py run --patience 1",
    "inferred": "keras_training.py run --infer",
    "graph": "tensorflow_graph.py --steps 200",  # last, because it turns eager execution off
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def printed(folder):
    command = sys.executable, "-c", IN_TURN, ROOT / "examples", *COMMANDS.values()
    result = OPENMPI.run(2, *command, cwd=folder, timeout=300)
    return dict(zip(COMMANDS, result.stdout.split("=====")[:-1], strict=True))


def accuracy(text):
    return float(re.search(r"test accuracy (\S+)", text)[1])


def test_search(folder, printed):
    study = optuna.load_study(study_name="convnet", storage=f"sqlite:///{folder}/search.db")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
    assert set(study.best_params) == {"filters_1", "filters_2", "kernel_1", "kernel_2", "lr"}
    assert printed["search"].count(f"FrozenTrial(number={study.best_trial.number},") == 1
    saved = {path.name for path in folder.glob("convnet-trials/*/*.index")}
    assert saved == {f"model-{trial._trial_id}.index" for trial in study.trials}


def test_study_file(tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    settings = f"storage={storage}", f"artifacts={tmp_path}", "n_trials=1", "args.steps=8"
    options = [word for setting in settings for word in ("--set", setting)]
    OPENMPI.run(2, *HPSEARCH, "optimize", ROOT / "studies/tensorflow.yaml", *options, cwd=tmp_path)
    assert optuna.load_study(study_name="tensorflow", storage=storage).best_value < 2.5


def test_the_keras_objective_in_the_docs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensorflow.md").read_text(), re.DOTALL)
    (tmp_path / "tune_keras.py").write_text(example)
    (tmp_path / "s.yaml").write_text("objective: tune_keras.py:objective\nn_trials: 1\n")
    OPENMPI.run(2, *HPSEARCH, "optimize", "s.yaml", cwd=tmp_path)
    (trial,) = optuna.load_study(study_name="s", storage=f"sqlite:///{tmp_path}/s.db").trials
    assert trial.value == pytest.approx(trial.intermediate_values[2])
    assert trial.value < trial.intermediate_values[0]


def test_graph_mode(printed):
    assert "slope 3.000000, intercept -2.000000, residual 0.000000" in printed["graph"]
    assert accuracy(printed["graph"]) > 0.85


def test_keras_goes_on_stops_early_and_keeps_the_best(folder, printed):
    assert "Going on after epoch 2." in printed["resumed"]
    losses = [logs["val_loss"] for logs in json.loads((folder / "run/history.json").read_text())]
    assert losses[-1] >= losses[-2] == min(losses)
    assert f"Epoch {len(losses) - 1} of {len(losses)} was the best." in printed["resumed"]
    assert (folder / "run/history.png").read_bytes().startswith(b"\x89PNG")
    assert "Epoch" not in printed["inferred"]
    assert accuracy(printed["inferred"]) == accuracy(printed["resumed"]) > 0.7
    assert len((folder / "run/predictions.txt").read_text().split()) == 297
