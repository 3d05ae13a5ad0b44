import sys
import textwrap

import pytest

# The launcher gets no time on a core while rank 1 ends, as happens on a loaded machine.
SCRIPT = """
import os, signal, subprocess, sys, numpy, hpsearch.dist as hvd
from hpsearch.collectives.ending import abort
hvd.init()
hvd.barrier()
if hvd.rank() == 1:
    os.kill(os.getppid(), signal.SIGSTOP)
    subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -CONT {{os.getppid()}}"], start_new_session=True)
    print("last words")
{}
hvd.allreduce(numpy.ones(3))
"""


@pytest.mark.parametrize(
    ("end", "status"), [("raise KeyError('a bug')", 1), ("print('a bug', file=sys.stderr); abort(3)", 3)]
)
def test_a_slow_launcher_shows_all_that_the_aborting_rank_said_and_no_other_cause(mpi, end, status):
    script = SCRIPT.format(textwrap.indent(end, "    "))
    result = mpi.run(2, sys.executable, "-c", script, status=status, timeout=60)
    assert "last words" in result.stdout and "a bug" in result.stderr, str(result)
    assert "CollectiveError" not in result.stderr, str(result)


def test_an_abort_does_not_wait_for_ever_on_output_that_nobody_reads(mpi):
    script = SCRIPT.format("    pipe = os.pipe(); os.dup2(pipe[1], 1); print('unread'); abort(3)")
    assert mpi.run(2, sys.executable, "-c", script, status=None, timeout=60).returncode == 3
