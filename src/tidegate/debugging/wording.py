"""Small helpers for the sentences of errors and of `explain`."""

from __future__ import annotations

import itertools
import os
import signal
import sys
from collections.abc import Iterable, Mapping

from tidegate._sizes import format_size
from tidegate.serialization.error_text import of_exception

DID_NOT_SHUT_DOWN = "it was killed, crashed or called os._exit(), and did not shut down."
_MAX_LISTED = 5


def listed(names: Iterable[str]) -> str:
    """Join the first few, and count the rest."""
    rest = iter(names)
    first = list(itertools.islice(rest, _MAX_LISTED))
    if more := sum(1 for _ in rest):
        first.append(f"{more:,} more")
    return " and ".join(filter(None, [", ".join(first[:-1]), *first[-1:]]))


def sentence(text: str) -> str:
    """Capitalize the first letter, and leave users' names as they are."""
    return text[:1].upper() + text[1:]


def actor_title(class_name: str, name: str | None) -> str:
    return f"Actor {class_name} {name!r}" if name else f"Actor {class_name}"


def group_title(group_id: str, name: str | None) -> str:
    return f"placement group {name!r} ({group_id})" if name else f"placement group {group_id}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def program_name() -> str:
    return os.path.basename(next(iter(sys.argv), "")).encode(errors="replace").decode()


def describe_program_end(name: str, pid: int, error: str | None) -> str:
    program = f"Program {name or 'without a name'} (pid {pid})"
    if error is None:
        return f"{program} has ended its session."
    summary = of_exception(error).summary
    return f"{program} has failed: {summary}" + f"\n{error}" * (error != summary)


def amount(resource: str, value: float) -> str:
    return format_size(int(value)) if resource.endswith("memory") else f"{value:.10g}"


def amounts(resources: Mapping[str, float]) -> str:
    return "{" + ", ".join(f"{k}: {amount(k, v)}" for k, v in resources.items()) + "}"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", by a person, a program, or the kernel for want of memory" if status == -9 else ""
    return f"was killed by {name}{hint}"


def unknown_id(text: str) -> ValueError:
    return ValueError(
        f"This cluster knows no task, actor, group, node or object {text!r}. It may have ended and "
        "been forgotten. `tidegate list` shows the ids."
    )


def describe_timeout(who: str, pid: int, timeout_s: float | None, stack: str) -> str:
    where = f"It was at (most recent call last):\n{stack}" if stack else "It gave no stack."
    limit = "" if timeout_s is None else f" of {timeout_s:g} s"
    return f"{who} (pid {pid}) ran for its timeout_s{limit}, and was stopped. {where}"


def duration(seconds: float) -> str:
    for unit, size_s in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size_s * (2 if size_s > 1 else 1):
            return f"{seconds / size_s:.3g} {unit}"
    return f"{seconds * 1e6:.0f} us"
