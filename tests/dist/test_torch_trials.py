import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.checks import names
from tests.ranks import HPSEARCH, MPICH, OPENMPI, ROOT

CHECKS = Path(__file__).with_name("torch_trial_checks.py")


@pytest.fixture(scope="module")
def errors():
    return OPENMPI.check(4, CHECKS, 2, timeout=240)  # two trials side by side


@pytest.mark.parametrize("name", names(CHECKS))
def test_in_trials(errors, name):
    assert errors[name] is None, errors[name]


def test_the_lightning_study(tmp_path):
    settings = [f"storage=sqlite:///{tmp_path}/s.db", f"artifacts={tmp_path}", "n_trials=2", "args.epochs=1"]
    MPICH.run(
        2, *HPSEARCH, "optimize", ROOT / "studies/lightning.yaml", *(f"--set={each}" for each in settings)
    )
    with closing(sqlite3.connect(tmp_path / "s.db")) as database:
        assert database.execute("select state from lightning_trials").fetchall() == [("COMPLETE",)] * 2
    assert len(list(tmp_path.glob("*/checkpoints/*.ckpt"))) == 2


def test_the_example_in_the_docs(tmp_path):
    example = ROOT / "examples/ddp_search.py"
    assert example.read_text().split('"""\n\n', 1)[1] in (ROOT / "docs/ddp.md").read_text()
    result = MPICH.run(2, sys.executable, example, cwd=tmp_path)
    assert float(result.stdout.split()[2]) < 0.1
