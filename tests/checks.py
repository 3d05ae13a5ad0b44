"""Runs many checks in one MPI job, because starting ranks costs more than most checks.

A program is a file of `check_*` functions that every rank calls in order, with the value of the
program's `setup(*arguments)` if it has one and they take it. A test file lists them with `names`,
runs the program once in a module-scoped fixture with `Mpi.check`, and asserts on each name.
"""

import ast
import inspect
import json
import runpy
import sys
import traceback
from pathlib import Path


def names(program):
    functions = (node for node in ast.parse(Path(program).read_text()).body if type(node) is ast.FunctionDef)
    return [function.name for function in functions if function.name.startswith("check_")]


def main(program, *arguments):
    from hpsearch.collectives.library import MPI

    module = runpy.run_path(program)
    subject = module["setup"](*arguments) if "setup" in module else None
    errors = {}
    for name in names(program):
        if MPI.COMM_WORLD.rank == 0:
            print(name, file=sys.stderr, flush=True)  # tells which check hung
        try:
            module[name](*[subject for _ in inspect.signature(module[name]).parameters])
            error = None
        except Exception:
            error = f"rank {MPI.COMM_WORLD.rank}: {traceback.format_exc()}"
            print(error, file=sys.stderr, flush=True)
        errors[name] = "\n".join(filter(None, MPI.COMM_WORLD.allgather(error))) or None
    if MPI.COMM_WORLD.rank == 0:
        print("\n" + json.dumps(errors), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
