"""Which tests run, in which order, and what is said of those that are skipped."""

import collections
from pathlib import Path

import pytest

# A long file that starts last keeps one process busy while the others have ended. And a process
# keeps its Ray for the next file that wants the same, so those files come together.
FIRST = ("on_ray/test_hosts", "train/test_objectives", "docs/", "train/", "compat/", "simulation/")
LAST = ("on_ray/", "conformance/", "jobs/on_both_engines/")
IN_PROCESS = set((Path(__file__).parent / "conformance/in_process.txt").read_text().split())


def place(item):
    path = item.nodeid.removeprefix("tests/")
    places = (
        at for at, start in enumerate([*FIRST, None, *LAST]) if start and path.startswith(start)
    )
    return next(places, len(FIRST))


def needs_a_process(item):
    is_inline = (
        getattr(item, "callspec", None) and item.callspec.params.get("engine_name") == "inline"
    )
    return is_inline and f"{item.path.name}::{item.originalname}" not in IN_PROCESS


def is_on_ray(item):
    return "[ray" in item.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = (i for i in items if not (is_on_ray(i) and i.get_closest_marker("not_on_ray")))
    items[:] = (item for item in items if not needs_a_process(item))
    items.sort(key=place)
    for item in filter(is_on_ray, items):
        item.add_marker("slow")


def pytest_terminal_summary(terminalreporter):
    """Give one line to each reason, where `-rs` gives one to each place."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    if reasons:
        terminalreporter.section("skipped, and why")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5}  {reason}")
