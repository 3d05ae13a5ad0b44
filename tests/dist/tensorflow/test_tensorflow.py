import sys
from pathlib import Path

import pytest

from tests.checks import names
from tests.ranks import MPICH, OPENMPI, run

HERE = Path(__file__).parent
PROGRAMS = {name: HERE / f"{name}_checks.py" for name in ("collective", "keras", "trial")}
# One job a subject, because each rank takes seconds to import TensorFlow.
SUBJECTS = {
    "openmpi-3-shm": (OPENMPI, 3, "shm", "CPU", ["collective", "keras"]),
    "mpich-2-mpi": (MPICH, 2, "mpi", "CPU", ["collective", "keras", "trial"]),
    "gpu-nccl": (OPENMPI, 2, "nccl", "GPU", ["collective", "keras"]),
    "gpu-shm": (OPENMPI, 2, "shm", "GPU", ["collective", "keras"]),
}
CASES = [
    pytest.param(subject, name, marks=[pytest.mark.gpu] * (where == "GPU"), id=f"{subject}-{name}")
    for subject, (*_, where, programs) in SUBJECTS.items()
    for program in programs
    for name in names(PROGRAMS[program])
]


@pytest.fixture(scope="module")
def errors(request, tmp_path_factory):
    mpi, ranks, backend, where, programs = SUBJECTS[request.param]
    count = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    if where == "GPU" and run(sys.executable, "-c", count).stdout.split()[-1] == "0":
        pytest.skip("TensorFlow sees no GPU; it needs tensorflow[and-cuda]")
    lines = ["from tests.dist.tensorflow.training import setup"]
    for program in programs:
        lines.append(f"from tests.dist.tensorflow import {program}_checks")
        lines += [f"def {name}(): {program}_checks.{name}()" for name in names(PROGRAMS[program])]
    joined = tmp_path_factory.mktemp("tensorflow") / "checks.py"
    joined.write_text("\n".join(lines))
    return mpi.check(ranks, joined, backend, where, timeout=400)


@pytest.mark.parametrize(("errors", "name"), CASES, indirect=["errors"], scope="module")
def test_tensorflow(errors, name):
    assert errors[name] is None, errors[name]
