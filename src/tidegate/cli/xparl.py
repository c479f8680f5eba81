"""`tidegate xparl`: xparl's commands and flags, on clusters from `tidegate start`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from tidegate.cli import cluster
from tidegate.compat._parl.client import local_form
from tidegate.compat._parl.cluster import ClusterMonitor, worker_config
from tidegate.embedded.transport import folder
from tidegate.engine.specs import NodeSpec


def _worker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.option("--cpu_num", type=click.IntRange(0), help="[what the machine has]"),
        click.option("--gpu", default="", help="The devices to offer, such as 0,1."),
        click.option("--log_server_port_range", help="No effect: see `tidegate logs`."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.group()
def xparl() -> None:
    """Manage clusters with xparl's commands."""


@xparl.command()
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    required=True,
    help="The port by which programs name the cluster.",
)
@_worker_options
@click.option("--gpu_cluster", is_flag=True, help="No effect: any cluster takes GPUs.")
@click.option("--monitor_port", help="Prints how to start the dashboard on this port.")
@click.option("--debug", is_flag=True, help="No effect: see `tidegate logs`.")
def start(port: int, cpu_num: int | None, gpu: str, monitor_port: str | None, **_: Any) -> None:
    """Start a master in the background, with a worker unless --cpu_num is 0."""
    config = worker_config(cpu_num, gpu)
    address = cluster.start_head(NodeSpec(num_cpus=0, num_gpus=0), None, port)
    if cpu_num != 0 or gpu:
        cluster.add_node(address, config)
    click.echo(f"Started a cluster. Join it with parl.connect({address!r}).")
    if monitor_port:
        click.echo(f"To watch it: tidegate dashboard --address {address} --port {monitor_port}")


@xparl.command()
@click.option("--address", required=True, help="The master's, such as localhost:8010.")
@_worker_options
def connect(address: str, cpu_num: int | None, gpu: str, **_: Any) -> None:
    """Add a worker to a cluster."""
    click.echo(f"Added node {cluster.add_node(local_form(address), worker_config(cpu_num, gpu))}.")


@xparl.command()
def status() -> None:
    """Say how many CPUs and GPUs each started cluster has free."""
    addresses = [folder.address_of(path) for path in folder.running("command")]
    for address in addresses:
        data = ClusterMonitor(address).data
        counts = (
            f"{data[f'total_{kind}'] - data[f'total_vacant_{kind}']} used {kind}, "
            f"{data[f'total_vacant_{kind}']} vacant {kind}"
            for kind in ("cpus", "gpus")
        )
        click.echo(f"Cluster {address} has {', '.join(counts)}.")
    if not addresses:
        click.echo("No cluster is running.")


@xparl.command()
@click.pass_context
def stop(context: click.Context) -> None:
    """Stop every cluster that a command started. No other process is touched."""
    for address in [folder.address_of(path) for path in folder.running("command")] or [None]:  # type: ignore[list-item]
        context.invoke(cluster.stop, address=address)
