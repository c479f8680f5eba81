"""`ray.experimental.tqdm_ray`. It draws its bars itself, so tqdm need not be installed."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tidegate.debugging import bars, reporter

_WIDTH = 10

safe_print = print
"""No `print` disturbs the bars."""


class tqdm:
    """A progress bar that the driver shows. Bars stand in the order in which they were made."""

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str | None = None,
        total: int | None = None,
        unit: str | None = None,
        position: int | None = None,
        flush_interval_s: float | None = None,
    ) -> None:
        if total is None and hasattr(iterable, "__len__"):
            total = len(iterable)  # type: ignore[arg-type]
        self.total, self.n = total, 0
        self._iterable, self._description, self._unit = iterable, desc or "", unit or "it"
        self._every_s = reporter.TICK_S if flush_interval_s is None else flush_interval_s
        self._began_at, self._due_at = time.monotonic(), 0.0
        self._is_shown = self._is_closed = False

    def set_description(self, desc: str) -> None:
        self._description = desc
        self.refresh()

    def update(self, n: int = 1) -> None:
        self.n += n
        if time.monotonic() >= self._due_at:
            self.refresh()

    def refresh(self) -> None:
        if not self._is_closed:
            self._is_shown, self._due_at = True, time.monotonic() + self._every_s
            bars.show(id(self), str(self))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            bars.drop(id(self))
            sys.stderr.write(f"{self}\n")

    def __str__(self) -> str:
        took_s = time.monotonic() - self._began_at
        count = f"{self.n:,} {self._unit}"
        if self.total:
            share = min(max(self.n / self.total, 0), 1)
            count = f"{share:4.0%}|{'█' * int(share * _WIDTH):{_WIDTH}}| {self.n:,}/{self.total:,}"
        rate = f"{self.n / max(took_s, 1e-3):,.2f} {self._unit}/s"
        title = f"{self._description}: " if self._description else ""
        return f"{title}{count} [{took_s // 60:02.0f}:{int(took_s % 60):02}, {rate}]"

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise ValueError("This bar was made without an iterable. Give one, or call update().")
        try:
            for item in self._iterable:
                yield item
                self.update()
        finally:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_shown": False}

    def __del__(self) -> None:
        if getattr(self, "_is_shown", False) and not sys.is_finalizing():
            self.close()
