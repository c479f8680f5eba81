"""`tidegate start` and `tidegate stop`."""

from __future__ import annotations

import json
import warnings
from typing import Any

import click

from tidegate.api import cluster_config
from tidegate.api.lifecycle import node_spec
from tidegate.embedded.forking.launch import HeadProcess, node_config
from tidegate.embedded.startup import connect
from tidegate.embedded.transport import folder
from tidegate.embedded.wire import NodeConfig
from tidegate.engine.specs import NodeSpec, ScalingSpec

_DEFAULT_PORT = 6379


def _json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"""not JSON such as '{{"name": 1}}' ({error})""") from None


def start_head(node: NodeSpec, scaling: ScalingSpec | None, port: int) -> str:
    """Start a cluster that outlives this process, and return its address."""
    head = HeadProcess(node, scaling, port, "command")
    connect.own(head).detach()
    return folder.address_of(head.folder)


def add_node(address: str, config: NodeConfig) -> str:
    manager = connect.watch(address)
    try:
        return manager.add_node(config)[0]
    finally:
        manager.shutdown()


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", help="Add a node to the cluster at this address, or at 'auto'.")
@click.option("--port", type=click.IntRange(1, 65535), help=f"For --head. [{_DEFAULT_PORT}]")
@click.option("--config", type=click.Path(), help="For --head: a cluster file, for autoscaling.")
@click.option("--num-cpus", type=float, help="[what the machine has]")
@click.option("--num-gpus", type=int, help="[what the machine has]")
@click.option("--resources", callback=_json, help="Custom resources, as JSON.")
@click.option("--labels", callback=_json, help="The node's labels, as JSON.")
@click.option("--object-store-memory", help="The store's size, such as 2GB. [30% of the memory]")
@click.option("--memory", help="A budget for the node's workers, such as 8GB.")
@click.option("--object-spilling-directory", type=click.Path(), help="[TMPDIR]")
def start(
    head: bool, address: str | None, port: int | None, config: str | None, **node_args: Any
) -> None:
    """Start a cluster in the background, or add a node to one."""
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
    if head == (address is not None):
        raise click.UsageError("Give either --head or --address.")
    try:
        node = node_spec(**node_args)
    except TypeError as error:
        raise click.UsageError(str(error)) from None
    if address is not None:
        if port is not None or config is not None:
            raise click.UsageError("--port and --config go with --head.")
        click.echo(f"Added node {add_node(address, node_config(node))}.")
        return
    scaling = None
    if config is not None:
        if node != NodeSpec():
            raise click.UsageError("With --config, the head's resources belong in that file.")
        node, scaling = cluster_config.read_file(config)
    address = start_head(node, scaling, port or _DEFAULT_PORT)
    click.echo(f"Started a cluster. Join it with tidegate.init({address!r}).")
    click.echo(f"Its log is {folder.log_path(folder.find(address))}.")


@click.command()
@click.option("--address", help="Which cluster. Not needed if `tidegate start` started just one.")
def stop(address: str | None) -> None:
    """Stop one cluster, with its nodes and workers. No other process is touched."""
    if address in (None, "auto"):
        started = [folder.address_of(path) for path in folder.running("command")]
        if not started:
            click.echo("No cluster that `tidegate start` started is running.")
            return
        if len(started) > 1:
            raise click.UsageError(f"Say which to stop with --address: {', '.join(started)}.")
        address = started[0]
    assert address is not None
    connect.stop(address)
    click.echo(f"Stopped the cluster at {address}.")
