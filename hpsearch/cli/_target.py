"""The arguments that the commands on a stored study share."""

from typing import Annotated

import typer

TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="A study file, a database file or a database URL.")
]
StudyOption = Annotated[
    str | None, typer.Option("--study", metavar="NAME", help="The study, if the database holds several.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
