"""Refuses a command line on which one file would be written over another."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import click

_Path = str | os.PathLike[str]


def refuse_clashes(outputs: Mapping[str, _Path | None], kept: Iterable[tuple[str, _Path]]) -> None:
    """Raise a usage error if an output would replace another output, or one of `kept`.

    `outputs` are by flag, such as {"--report": path}. `kept` are the paths that the command reads
    or otherwise needs, each after the words for it, such as ("the script", path).
    """
    given = [(flag, path) for flag, path in outputs.items() if path is not None]
    others = [*((f"the file of {flag}", path) for flag, path in given), *kept]
    for place, (flag, output) in enumerate(given):
        for what, path in others[:place] + others[len(given) :]:
            if _is_in_the_way(output, path):
                raise click.UsageError(
                    f"{flag} {output} would replace {what}, {path}. Give {flag} another path."
                )


def _is_in_the_way(output: _Path, path: _Path) -> bool:
    try:
        return os.path.samefile(output, path)
    except OSError:  # One of them is yet to be made, perhaps along with its folders.
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output))
