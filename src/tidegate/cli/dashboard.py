"""`tidegate dashboard`."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from typing import cast
from urllib.parse import quote

import click

from tidegate._names import import_extra
from tidegate.cli.finding import locate, where_options
from tidegate.launch import looking, records

_PORT = 8266
_SHORTEST_TOKEN = 16


@click.command()
@where_options
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=_PORT,
    show_default=True,
    help="0 takes any that is free.",
)
@click.argument("job_name", required=False, metavar="[JOB]")
def dashboard(
    address: str | None, engine: str | None, job: str | None, job_name: str | None, port: int
) -> None:
    """Serve a live page, and Prometheus metrics at /metrics, on this machine's loopback.

    Both need the token that is printed. TIDEGATE_DASHBOARD_TOKEN chooses it. If no cluster is
    running, the page waits for one.
    """
    for needed in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(needed, "dashboard")
    from tidegate.observe.dashboard import serve
    from tidegate.observe.sampler import Sampler

    token = os.environ.get("TIDEGATE_DASHBOARD_TOKEN") or secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise ValueError(
            f"TIDEGATE_DASHBOARD_TOKEN needs {_SHORTEST_TOKEN} or more ASCII characters."
        )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ValueError(
            f"Port {port} cannot be used: {error.strerror}. Choose another --port."
        ) from None
    job = job_name or job
    if job and not looking.RunningJob(folder := records.find(job)).is_here:
        sampler = cast(Sampler, looking.FarSampler(folder))
    else:
        address, engine = locate(address, engine, job)
        sampler = Sampler(address or os.environ.get("TIDEGATE_ADDRESS") or "auto", engine)
    sampler.start()
    click.echo(f"Open http://127.0.0.1:{listener.getsockname()[1]}/?token={quote(token, safe='')}")
    with contextlib.suppress(KeyboardInterrupt):
        serve(listener, sampler, token)
    sampler.stop()
