"""What the Ray engine adds to bare Ray, and how promptly it enforces limits there."""

import statistics
import subprocess
import sys
import time

from benchmarks import measure, memory, rows
from benchmarks.core import ROWS, number

ROUNDS = 25


def seconds_to_first_result(name, **options):
    program = (
        f"import {name} as api; api.init(num_cpus=2, **{options!r}); "
        "print(api.get(api.remote(lambda: 42).remote()), flush=True)"
    )
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"42\n"
        return time.perf_counter() - start


def paired(ours, theirs, rounds):
    """Return both median rates, and the median of the cost in pairs of rounds."""
    pairs = [(ours(), theirs()) if n % 2 else (theirs(), ours())[::-1] for n in range(rounds + 1)][
        1:
    ]
    cost = statistics.median(bare / adapted - 1 for adapted, bare in pairs)
    return *map(statistics.median, zip(*pairs, strict=True)), cost


def run():
    if not measure.offline():
        return
    import ray

    import tidegate

    found = {
        "start": paired(
            lambda: 1 / seconds_to_first_result("tidegate", engine="ray"),
            lambda: 1 / seconds_to_first_result("ray", include_dashboard=False),
            5,
        )
    }
    with tidegate.init(
        num_cpus=2, engine="ray", log_to_driver=False
    ):  # One Ray serves both, so they differ in no more.
        both = zip(rows.actions(tidegate), rows.actions(ray), strict=True)
        for (key, ours, count), (_, theirs, _) in both:
            found[key] = paired(
                lambda: measure.one_round(ours, count, 0.15),  # noqa: B023
                lambda: measure.one_round(theirs, count, 0.15),  # noqa: B023
                9 if key == "actor" else ROUNDS,
            )
        table = []
        for key, label, *_ in ROWS:
            ours, theirs, cost = found[key]
            met = measure.verdict(f"on Ray: {label}", cost < 0.1)
            table.append([label, number(ours), number(theirs), f"{cost:+.1%}", met])
        measure.show(
            "On Ray, per second", ["row", "tidegate", "bare Ray", "cost", "under 10%"], table
        )
        limits = [*memory.limit_rows(runs=10, calm_runs=20), memory.watching_row("tidegate-guard")]
    measure.show_targets("Memory limits on Ray", limits)
