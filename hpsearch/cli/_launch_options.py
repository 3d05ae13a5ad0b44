"""The options of every command that can start its own ranks."""

from pathlib import Path
from typing import Annotated

import typer

Ranks = Annotated[
    int | None,
    typer.Option(
        "-np", "--np", min=1, metavar="N", help="Start N ranks, with the mpirun of the installed MPI."
    ),
]
Hosts = Annotated[
    str | None,
    typer.Option(
        "-H", "--hosts", metavar="HOSTS", help="With -np: hosts and their slots, as node1:4,node2:4."
    ),
]
Hostfile = Annotated[
    Path | None,
    typer.Option("--hostfile", metavar="FILE", help="With -np: a file with a line a host, as node1 slots=4."),
]
