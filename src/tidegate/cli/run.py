"""`tidegate run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NoReturn

import click

from tidegate.api import announcing
from tidegate.compat import _finder

AS_PYTHON = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def _given(_: click.Context, __: click.Parameter, program: tuple[str, ...]) -> tuple[str, ...]:
    if not program:
        raise click.UsageError("Give a script to run, or -m and a module.")
    return program


program_argument = click.argument(
    "program",
    nargs=-1,
    type=click.UNPROCESSED,
    callback=_given,
    metavar="SCRIPT [ARG]... | -m MODULE [ARG]...",
)


def hosts_options(command: Callable[..., None]) -> Callable[..., None]:
    python = click.option("--python", help="The interpreter on other hosts. [this one's path]")
    names = click.option("--hosts", "host_names", help="Work on these hosts, by ssh: a,user@b.")
    return names(python(command))


@click.command(context_settings=AS_PYTHON)
@hosts_options
@click.option("--slurm", is_flag=True, help="Work on all nodes of the present Slurm allocation.")
@click.option("--engine", help="embedded, or ray, on which `ray` stays the real one.")
@click.option("--address", help="A running cluster for the program to join.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False),
    help="Write what the dashboard shows to this HTML file at the end, even if the program fails.",
)
@click.option("--profile", is_flag=True, help="At the end, say where the time went, and why.")
@click.option(
    "--flame-graph",
    type=click.Path(dir_okay=False),
    help="Write py-spy's graph of the program and its workers on this host to this SVG file.",
)
@program_argument
def run(
    host_names: str | None,
    python: str | None,
    slurm: bool,
    engine: str | None,
    address: str | None,
    report: str | None,
    profile: bool,
    flame_graph: str | None,
    program: tuple[str, ...],
) -> None:
    """Run a Ray, xparl or xgboost_ray program on tidegate, unchanged.

    The rest of the command line goes to Python, and the exit status is the program's.
    """
    files = {"--report": report, "--flame-graph": flame_graph}
    if host_names is not None or slurm:
        if (slurm and host_names is not None) or address is not None or engine not in (None, "ray"):
            raise click.UsageError(
                "--hosts or --slurm starts a Ray cluster for the program. Give one of them, "
                "with no --address and no other --engine."
            )
        watching = [f"{flag}={path}" for flag, path in files.items() if path is not None]
        _run_on_hosts(host_names, python, watching + ["--profile"] * profile, program)
    if python is not None:
        raise click.UsageError("--python is for other hosts. Give --hosts or --slurm too.")
    environment = {**os.environ, **_finder.environment(engine)}
    if address is not None:
        environment["TIDEGATE_ADDRESS"] = address
    if profile:
        if environment["TIDEGATE_ENGINE"] == "inline":
            raise click.UsageError("--profile measures workers, and the inline engine has none.")
        environment[announcing.PROFILE_VARIABLE] = "1"
    if report is not None or flame_graph is not None:
        from tidegate.cli.clashes import refuse_clashes
        from tidegate.cli.flame_graph import FlameGraph
        from tidegate.cli.supervising import supervise
        from tidegate.observe.report import writable

        named = (word.partition("=")[2] if word[:1] == "-" else word for word in program)
        refuse_clashes(files, [("the program's own file", word) for word in named if word])
        for flag, path in files.items():
            if path is not None and path.endswith((".py", ".pyc")):
                raise click.UsageError(f"{flag} {path} would replace a script. Give another file.")
        graph = None if flame_graph is None else FlameGraph(writable(flame_graph))
        page = None if report is None else writable(report)
        supervise([sys.executable, *program], environment, page, graph)
    os.execve(sys.executable, [sys.executable, *program], environment)


def _run_on_hosts(
    names: str | None, python: str | None, watching: list[str], program: tuple[str, ...]
) -> NoReturn:
    import signal
    import threading

    from tidegate.launch import children, hosts
    from tidegate.launch.cluster import Cluster
    from tidegate.launch.program import Program

    found = (
        hosts.of_allocation(python)
        if names is None
        else hosts.by_ssh(hosts.names_in(names), python)
    )
    reporting = ["-P", "-m", "tidegate", "run", *watching, "--"] if watching else []
    try:
        with Cluster(found, program) as cluster:
            signal.pthread_sigmask(signal.SIG_BLOCK, children.FORWARDED)
            running = Program([sys.executable, *reporting, *program], cluster.environment())
            cluster.on_loss_of_head = running.kill
            threading.Thread(
                target=children.forward_signals, args=(running.process,), daemon=True
            ).start()
            status = running.process.wait()
    except KeyboardInterrupt:
        status = -signal.SIGINT
    children.end_with(status)
