"""Looking at a cluster: this process's own, or any other, without joining it as a job."""

from __future__ import annotations

import contextlib
import os
import typing
from collections.abc import Iterator

from tidegate._names import suggest
from tidegate.api import checks, lifecycle
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.records import Section, Snapshot

SECTIONS = typing.get_args(Section)


@contextlib.contextmanager
def watching(address: str | None = None, engine: str | None = None) -> Iterator[Engine]:
    """Yield this process's engine if it is the one meant, or else one that only looks."""
    own = current.engine
    if own and engine in (None, own.name) and address in (None, "auto", own.context().address):
        for tell in lifecycle.before_looking:
            tell()
        yield own
        return
    address = address or os.environ.get("TIDEGATE_ADDRESS") or "auto"
    watcher: Engine = lifecycle.engine_module(engine).watch(checks.text(address, "address"))
    try:
        yield watcher
    finally:
        watcher.shutdown()


def snapshot(
    *sections: Section,
    limit: int | None = None,
    address: str | None = None,
    engine: str | None = None,
) -> Snapshot:
    """Return the cluster as it is now. It starts none, and makes no worker wait.

    Args:
        sections: Which of the snapshot's lists to fill in. By default all but "objects" and "logs".
        limit: The most rows of each list. `totals` has the full counts, and `cut` names the
            lists that had more.
        address: By default this process's cluster, `TIDEGATE_ADDRESS`, or the newest one.
    """
    for section in sections:
        if section not in SECTIONS:
            raise ValueError(f"There is no section {section!r}. {suggest(str(section), SECTIONS)}")
    chosen = sections or [section for section in SECTIONS if section not in ("objects", "logs")]
    with watching(address, engine) as watcher:
        return watcher.snapshot(chosen, None if limit is None else checks.count(limit, "limit"))
