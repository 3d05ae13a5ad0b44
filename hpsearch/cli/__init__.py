"""The `hpsearch` command. Each subcommand is the function `command` in the module of its name.

Those modules import Optuna, MPI and the rest inside `command`, so that `--help` answers at once.
"""

import io
import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

import hpsearch
from hpsearch.errors import StoreError, UsageError

_COMMANDS = [
    *("init", "check", "optimize", "stop", "enqueue", "rerun", "run", "doctor"),
    *("status", "studies", "trials", "best", "show", "export", "report", "dashboard"),
    *("schema", "drop-views"),
]


def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Hyperparameter search for models that need several GPUs a trial."""
    if version:
        print(f"hpsearch {hpsearch.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command.")


def application() -> typer.Typer:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback(invoke_without_command=True)(_overview)
    for name in _COMMANDS:
        module = import_module(f"hpsearch.cli.{name.replace('-', '_')}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    log = logging.getLogger("hpsearch")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        application()(prog_name="hpsearch")
    except (UsageError, StoreError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
