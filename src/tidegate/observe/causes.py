"""Names the main reason why a profiled program took as long as it did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from tidegate._sizes import format_size
from tidegate.debugging.wording import duration
from tidegate.engine.records import Costs, ProfileRecord, TaskRecord

Cause = Literal[
    "busy workers",
    "large argument",
    "large result",
    "short calls",
    "straggler",
    "busy driver",
    "memory",
    "killed calls",
    "too few calls",
    "too little to tell",
]

_BUSY, _WORTH_NAMING = 0.75, 0.15
"""Shares of the workers' time, and of the run's."""
_LEAST_RUN_S = 0.5
_LARGE_BYTES, _SHORT_S, _STRAGGLES_BY = 100_000, 0.001, 5
_MOST_FOR_A_CALL_S, _MOST_FOR_AN_ITEM_S = 0.003, 0.00001
"""What sending one can be blamed for."""
_DEATHS = frozenset(
    [
        *("TaskTimeoutError", "OutOfMemoryError", "WorkerCrashedError", "NodeDiedError"),
        *("ActorDiedError", "ActorUnavailableError"),
    ]
)
_MAX_NAMED = 3


class Verdict(Struct):
    busy: str
    cause: Cause
    sentence: str


def judge(profile: ProfileRecord, failures: Sequence[TaskRecord] = ()) -> Verdict:
    """Each cause claims the seconds by which it has lengthened the run. The largest claim wins."""
    called = [each for each in profile.costs.values() if each.calls]
    wall_s = max(profile.wall_s, 1e-6)
    cpus = max(profile.capacity_s / wall_s, 1.0)
    work_s = sum(map(_work_s, called)) / cpus
    share = min(1.0, work_s / wall_s)
    busy = (
        f"In {duration(wall_s)} on {cpus:.3g} CPUs, workers ran your code {share:.0%} of the time."
    )
    if share >= _BUSY:
        most = max(called, key=_work_s)
        remedy = "Make it faster, or add CPUs."
        if most.cpu_s < most.run_s / 2:
            remedy = (
                "It mostly waits, so let more of it run at once: by a num_cpus below 1, a larger "
                "pool, or if it is async, max_concurrency."
            )
        return Verdict(
            busy, "busy workers", f"The workers were busy, most of all with {most.name}. {remedy}"
        )
    killed = _killed_calls(profile, failures)
    if not called:
        cause: Cause = "killed calls" if killed else "too little to tell"
        return Verdict(busy, cause, killed or "No call was measured.")
    lost_s, cause, sentence = max(_claims(profile, called, cpus, wall_s - work_s))
    if lost_s < _WORTH_NAMING * wall_s and killed:
        return Verdict(busy, "killed calls", f"{killed} No other cause stands out.")
    if lost_s < _WORTH_NAMING * wall_s and wall_s < _LEAST_RUN_S:
        cause, sentence = (
            "too little to tell",
            "No cause stands out. In so short a run, the workers' start is much of the time.",
        )
    elif lost_s < _WORTH_NAMING * wall_s:
        cause, sentence = (
            "too few calls",
            "Too few calls ran at once, unless the time went to what is not measured: workers' "
            "starts, constructors and calls that were killed. Submit more calls before you get "
            "their results, or raise what limits them: actors, max_workers or rate_limit.",
        )
    return Verdict(busy, cause, f"{sentence} {killed}".rstrip())


def _killed_calls(profile: ProfileRecord, failures: Sequence[TaskRecord]) -> str:
    """Name them, unless their records show that they were short. An item's record has no time."""
    killed = [
        each
        for each in failures
        if each.job_id == profile.job_id and each.error_type in _DEATHS
        if each.attempts and not (each.cancelled or each.is_batch)
        if not (each.traceback or "").startswith("Traceback")  # It only waited for such a call.
    ]
    most_s = sum(each.attempts * (each.duration_s or profile.wall_s) for each in killed)
    if most_s <= _WORTH_NAMING * profile.wall_s:
        return ""
    names = list(dict.fromkeys(f"{each.name} ({each.error_type})" for each in killed))
    listed = ", ".join(names[:_MAX_NAMED]) + " and others" * (len(names) > _MAX_NAMED)
    return f"Calls of {listed} timed out or were killed, and their time is not measured."


def _work_s(each: Costs) -> float:
    return max(each.run_s * max(each.cpus, 1), each.cpu_s)


_Claim = tuple[float, Cause, str]


def _claims(
    profile: ProfileRecord, called: list[Costs], cpus: float, idle_s: float
) -> list[_Claim]:
    claims: list[_Claim] = [
        (
            min(profile.memory_wait_s, idle_s),
            "memory",
            f"Work waited for memory for {duration(profile.memory_wait_s)}, while CPUs were free. "
            "Have each call hold less or declare a smaller memory=, or add memory.",
        ),
        *_transfers(called, cpus),
        *_stragglers(called, cpus),
    ]
    # A driver's own time, or the cost of small calls, counts only where nothing else explains it.
    idle_s -= max(claims)[0]
    if own_s := sum(profile.driver_s.values()):
        line = max(profile.driver_s, key=profile.driver_s.__getitem__)
        text = (
            f"The driver was busy: it spent {duration(own_s)} in its own code, most of all at "
            f"{line}. Move that work into tasks, or submit calls before it."
        )
        claims.append((min(own_s, idle_s), "busy driver", text))
    for each in called:
        if (mean_s := each.run_s / each.calls) < _SHORT_S:
            items = max(0, each.calls - each.submitted)
            most_s = each.submitted * _MOST_FOR_A_CALL_S + items * _MOST_FOR_AN_ITEM_S
            remedy = (
                ", or use imap, which batches them" if each.submitted else ", as by batch_size="
            )
            text = (
                f"Calls of {each.name} are too short: each ran for {duration(max(mean_s, 1e-6))}, "
                f"less than it costs to send. Give each call more work{remedy}."
            )
            claims.append((min(most_s, idle_s - own_s), "short calls", text))
    return claims


def _transfers(called: list[Costs], cpus: float) -> Iterator[_Claim]:
    """A caller pickles one after the other, and workers do so side by side."""
    for each in called:
        if (size := each.argument_bytes // max(each.calls, each.submitted)) >= _LARGE_BYTES:
            cost_s = each.pickle_arguments_s + each.unpickle_arguments_s / cpus
            yield (
                cost_s,
                "large argument",
                f"Each call of {each.name} was sent {format_size(size)} of arguments, and pickling "
                "them took the time. put() a large argument once, and pass its reference.",
            )
        if (size := each.result_bytes // each.calls) >= _LARGE_BYTES:
            cost_s = each.unpickle_results_s + each.pickle_results_s / cpus
            yield (
                cost_s,
                "large result",
                f"Each call of {each.name} returned {format_size(size)}, and pickling that took "
                "the time. Return less, or NumPy arrays, which are read in place.",
            )


def _stragglers(called: list[Costs], cpus: float) -> Iterator[_Claim]:
    calls, run_s = sum(each.calls for each in called), sum(each.run_s for each in called)
    if calls > 1:
        worst = max(called, key=lambda each: each.slowest_s)
        usual_s = max(0.0, run_s - worst.slowest_s) / (calls - 1)
        if worst.slowest_s > _STRAGGLES_BY * usual_s:
            yield (
                worst.slowest_s - sum(map(_work_s, called)) / cpus,
                "straggler",
                f"One call of {worst.name} was a straggler: it ran for "
                f"{duration(worst.slowest_s)}, and the others for {duration(usual_s)} on average. "
                "Split it, or start it first.",
            )
