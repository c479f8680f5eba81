"""`tidegate run`."""

from __future__ import annotations

import os
import sys

import click

from tidegate.compat import _finder


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--engine", help="embedded, or ray, on which `ray` stays the real one.")
@click.option("--address", help="A running cluster for the program to join.")
@click.argument(
    "program", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARG]... | -m MODULE [ARG]..."
)
def run(engine: str | None, address: str | None, program: tuple[str, ...]) -> None:
    """Run a Ray, xparl or xgboost_ray program on tidegate, unchanged.

    The rest of the command line goes to Python, and the exit status is the program's.
    """
    if not program:
        raise click.UsageError("Give a script to run, or -m and a module.")
    environment = {**os.environ, **_finder.environment(engine)}
    if address is not None:
        environment["TIDEGATE_ADDRESS"] = address
    os.execve(sys.executable, [sys.executable, *program], environment)
