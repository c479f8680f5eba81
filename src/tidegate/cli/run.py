"""`tidegate run`."""

from __future__ import annotations

import os
import sys

import click

from tidegate.compat import _finder


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--engine", help="embedded, or ray, on which `ray` stays the real one.")
@click.option("--address", help="A running cluster for the program to join.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False),
    help="Write what the dashboard shows to this HTML file at the end, even if the program fails.",
)
@click.argument(
    "program", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARG]... | -m MODULE [ARG]..."
)
def run(
    engine: str | None, address: str | None, report: str | None, program: tuple[str, ...]
) -> None:
    """Run a Ray, xparl or xgboost_ray program on tidegate, unchanged.

    The rest of the command line goes to Python, and the exit status is the program's.
    """
    if not program:
        raise click.UsageError("Give a script to run, or -m and a module.")
    environment = {**os.environ, **_finder.environment(engine)}
    if address is not None:
        environment["TIDEGATE_ADDRESS"] = address
    if report is not None:
        from tidegate.cli.clashes import refuse_clashes
        from tidegate.cli.supervising import run_with_report
        from tidegate.observe.report import writable

        named = (word.partition("=")[2] if word[:1] == "-" else word for word in program)
        kept = [("the program's own file", word) for word in named if word]
        refuse_clashes({"--report": report}, kept)
        if report.endswith((".py", ".pyc")):
            raise click.UsageError(
                f"--report {report} would replace a script. Give it an HTML file."
            )
        run_with_report([sys.executable, *program], environment, writable(report))
    os.execve(sys.executable, [sys.executable, *program], environment)
