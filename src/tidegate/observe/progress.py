"""A progress bar for a list of references."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tidegate.api.objects import wait
from tidegate.engine.refs import ObjectRef
from tidegate.observe.text import plain

R = TypeVar("R", bound=ObjectRef[Any])
_Show = Callable[[int], object]

_EVERY_S = 0.1


def progress(refs: Iterable[R], description: str = "Tasks") -> list[R]:
    """Show a bar, in a terminal or a notebook, until all are done. Return them in their order."""
    given = list(refs)
    pending = list(dict.fromkeys(given))
    total = len(pending)
    with bar(plain(description), total) as show:
        while pending:
            patience_s = _EVERY_S + len(pending) / 50_000  # Each look reads the whole list.
            _, pending = wait(
                pending, num_returns=len(pending), timeout=patience_s, fetch_local=False
            )
            show(total - len(pending))
    return given


def bar(description: str, total: int | None) -> contextlib.AbstractContextManager[_Show]:
    """Give a function that shows how many are done, of a `total` that may be unknown."""
    return (_in_a_notebook if _is_notebook() else _in_a_terminal)(description, total)


def can_draw() -> bool:
    return _is_notebook() or sys.stderr.isatty()


def _is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def _in_a_terminal(description: str, total: int | None) -> Iterator[_Show]:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn()
        if total is None
        else progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, redirect_stdout=sys.stdout.isatty()) as bars:
        line = bars.add_task(description, total=total)
        yield lambda done: bars.update(line, completed=done)


@contextlib.contextmanager
def _in_a_notebook(description: str, total: int | None) -> Iterator[_Show]:
    import html

    def forms(done: int) -> dict[str, str]:
        count = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        extent = "" if total is None else f' value="{done}" max="{max(total, 1)}"'
        bar = f"<progress{extent}></progress>"
        return {
            "text/html": f"{html.escape(description)} {bar} {count}",
            "text/plain": f"{description} {count}",
        }

    handle = sys.modules["IPython"].display.display(forms(0), raw=True, display_id=True)
    yield lambda done: handle.update(forms(done), raw=True)
