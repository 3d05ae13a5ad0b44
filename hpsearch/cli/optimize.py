from pathlib import Path

from hpsearch.cli._job import FileArgument, SetOption, launch_self, on_ranks
from hpsearch.cli._launch_options import Hostfile, Hosts, Ranks


def command(
    file: FileArgument,
    overrides: SetOption = None,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
) -> None:
    """Run a study, or what is left of it."""
    launch_self("optimize", [file], overrides, ranks, hosts, hostfile, restart=True)
    on_ranks(lambda: _optimize(file, overrides or []))


def _optimize(file: Path, overrides: list[str]) -> int:
    from hpsearch.study import job

    finished = job.run(lambda: job.read(file, overrides), job.open_stored)
    if finished.study:
        from hpsearch.results import terminal
        from hpsearch.results.snapshot import of_study

        snapshot = of_study(finished.study)
        print("\n".join(terminal.best(snapshot)) if snapshot.best else snapshot.why_no_best())
    return finished.status
