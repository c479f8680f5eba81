"""How the commands that only look are told which cluster: by its address, or by a job's name."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., None]


def where_options(command: Command) -> Command:
    where = "Which cluster. [TIDEGATE_ADDRESS, or else the newest, be it a script's own]"
    for option in (
        click.option("--job", help="The cluster of this submitted job, on whichever host."),
        click.option("--engine", help="embedded or ray. [TIDEGATE_ENGINE, or embedded]"),
        click.option("--address", help=where),
    ):
        command = option(command)
    return command


def cluster_options(command: Command) -> Command:
    """The command gets an `address` and an `engine`, also where a job was named."""

    @functools.wraps(command)
    def found(address: str | None, engine: str | None, job: str | None, **others: Any) -> None:
        job = others.pop("job_name", None) or job
        command(*locate(address, engine, job), **others)

    return where_options(found)


def locate(
    address: str | None, engine: str | None, job: str | None
) -> tuple[str | None, str | None]:
    """For a job on another host, this process gives way to the same command on that host."""
    if job is None:
        return address, engine
    if address or engine:
        raise click.UsageError("A job's name says which cluster. Leave out --address and --engine.")
    from tidegate.launch import looking, records

    running = looking.RunningJob(records.find(job))
    if not running.is_here:
        command = running.command("tidegate", sys.argv[1:])
        os.execvp(command[0], command)
    return running.enter()
