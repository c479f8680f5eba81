"""`tidegate cache`."""

from __future__ import annotations

import contextlib
import json
import math
import sqlite3
import time
from collections.abc import Iterator

import click

from tidegate._names import suggest
from tidegate._sizes import format_size, parse_size
from tidegate.api.summary import aligned
from tidegate.cache import reasons, upkeep
from tidegate.cache.store import Store
from tidegate.observe.text import plain

_folder = click.argument("folder", type=click.Path(file_okay=False))
_function = click.option("--function", help="Only the results of the function of this name.")


@click.group()
def cache() -> None:
    """List, trim and clear the results that cache= has kept. Programs may be using them."""


@contextlib.contextmanager
def _opened(folder: str, function: str | None = None) -> Iterator[Store]:
    try:
        with contextlib.closing(upkeep.existing(folder)) as store:
            names = [] if function is None else [each.function for each in upkeep.shares(store)]
            if function is not None and function not in names:
                raise ValueError(
                    f"{folder} has no results of {function!r}. {suggest(function, names)}"
                )
            yield store
    except sqlite3.Error as error:
        raise OSError(
            f"The cache in {folder} cannot be changed ({error}). On a full disk, "
            "`tidegate cache clear` still works."
        ) from error


@cache.command("list")
@_folder
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one function a line.")
def list_(folder: str, as_json: bool) -> None:
    """Show how many results each function has, their size and their last use."""
    with _opened(folder) as store:
        shares = upkeep.shares(store)
    if as_json:
        click.echo("".join(f"{json.dumps(each._asdict())}\n" for each in shares), nl=False)
        return
    rows = [
        [
            plain(each.function),
            f"{each.results:,}",
            format_size(each.size_bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used_at)),
        ]
        for each in shares
    ]
    table = aligned([["FUNCTION", "RESULTS", "SIZE", "LAST USED"], *rows])
    click.echo("\n".join(table) if rows else "The cache is empty.")


@cache.command()
@_folder
def why(folder: str) -> None:
    """Say what last made each function's results be computed."""
    with _opened(folder):
        records = reasons.records_in(folder)
    for record in records:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.at))
        click.echo(f"{plain(record.function)}, at {when}:")
        for reason, count in sorted(record.reasons.items(), key=lambda each: -each[1]):
            click.echo(f"  {count:,} computed, because {plain(reason)}")
    if not records:
        click.echo("No result has been computed into this cache by this version of tidegate.")


@cache.command()
@_folder
@click.option("--max-size", help="Keep the most recently used results up to this, such as 10GB.")
@click.option(
    "--unused-days", type=click.FloatRange(0), help="Remove results that are unused for so long."
)
@_function
def trim(
    folder: str, max_size: str | None, unused_days: float | None, function: str | None
) -> None:
    """Remove the results that were used least recently."""
    if max_size is None and unused_days is None:
        raise click.UsageError("Give --max-size, --unused-days or both.")
    max_bytes = math.inf if max_size is None else parse_size(max_size, "--max-size")
    unused_s = math.inf if unused_days is None else unused_days * 86_400
    with _opened(folder, function) as store:
        _report(upkeep.trim(store, max_bytes, unused_s, function))


@cache.command()
@_folder
@_function
def clear(folder: str, function: str | None) -> None:
    """Remove all results. Other files in the folder stay."""
    with _opened(folder, function) as store:
        _report(
            upkeep.clear(store) if function is None else upkeep.trim(store, -1, function=function)
        )


def _report(removed: upkeep.Removed) -> None:
    noun = "result" if removed.results == 1 else "results"
    click.echo(f"Removed {removed.results:,} {noun}, of {format_size(removed.size_bytes)}.")
