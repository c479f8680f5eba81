"""What the head sees to besides the ledger: its sockets' folder, its log and its own heap."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import traceback
from collections.abc import Iterable

from tidegate._version import __version__
from tidegate.embedded.transport import folder, log
from tidegate.engine.records import EventRecord

_COLLECT_EVERY_S = 20.0
_QUICK_COLLECTION_BLOCKS = 1_000_000


class Housekeeping:
    def __init__(self, cluster_folder: str, origin: folder.Origin, lock_fd: int) -> None:
        self._folder, self._origin, self._lock_fd = cluster_folder, origin, lock_fd
        self._log = folder.log_path(cluster_folder) if origin == "command" else None
        self._collect_at = 0.0
        self._complaint = ""
        self.note(f"Started tidegate {__version__} at {folder.address_of(cluster_folder)}.")

    def note(self, text: str) -> None:
        if self._log is not None:
            log.write(text)

    def record(self, events: Iterable[EventRecord]) -> None:
        for event in events if self._log is not None else ():
            log.write(f"{event.kind}: {event.message}")

    def tidy(self, now: float) -> None:
        if self._log is not None:
            log.trim(self._log)
        if now > self._collect_at:
            # The rarer cycles, such as a forgotten node, which the head's thresholds let pile up.
            if self._collect_at and sys.getallocatedblocks() < _QUICK_COLLECTION_BLOCKS:
                gc.collect()
            self._collect_at = now + _COLLECT_EVERY_S

    def missing_sockets(self, names: set[str]) -> set[str]:
        """Return those that were deleted, once the folder is there to make them in again."""
        present: set[str] = set()
        with contextlib.suppress(OSError):
            present.update(os.listdir(self._folder))
        try:
            if not {self._origin, folder.lock_name(self._lock_fd)} <= present:
                folder.restore(self._folder, self._origin, self._lock_fd)
        except OSError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.write(
                    f"The folder {self._folder} was deleted, and cannot be made again: {error}"
                )
            return set()
        return names - present

    def report_crash(self, error: BaseException, recent_events: list[str]) -> str:
        """Write out what is known, and return a sentence for the drivers."""
        details = "".join(traceback.format_exception(error))
        events = "".join(f"  {line}\n" for line in recent_events)
        log.write(
            f"tidegate's head stops over a fault of its own. Its last events:\n{events}{details}"
        )
        where = self._log or "the standard error of the program that started the cluster"
        return f"The head stopped over a fault in tidegate, {error!r}. The details are in {where}."
