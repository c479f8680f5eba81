"""Whether a job that Slurm's time limit or a preemption has stopped is worth another run."""

from __future__ import annotations

from typing import NamedTuple

from tidegate.launch.records import State

MAX_RUNS = 100
MAX_PREEMPTIONS_WITHOUT_PROGRESS = 5


class Marks(NamedTuple):
    """What one run has left, as `_progress_marks` describes."""

    own: bool
    kept: bool
    resumed: bool


def note_run(state: State, marks: Marks) -> None:
    has_progressed = marks.own or (marks.kept and (marks.resumed or not state.has_kept))
    state.runs_without_progress = 0 if has_progressed else state.runs_without_progress + 1
    state.has_kept |= has_progressed


def objection(state: State, marks: Marks, is_out_of_time: bool) -> str | None:
    """Call this after `note_run`. A preempted run may have been too short to show anything."""
    if state.runs >= MAX_RUNS:
        return f"It has run {state.runs} times. Submit it again to go on."
    if state.runs_without_progress < (1 if is_out_of_time else MAX_PREEMPTIONS_WITHOUT_PROGRESS):
        return None
    if marks.kept:
        return (
            "It used nothing that its earlier runs had kept. Keep caches and checkpoints in a "
            "folder that all nodes share, and their keys the same from run to run."
        )
    if state.has_kept or marks.resumed:
        return "Its last run made no progress. One step may need more time than the limit."
    return (
        "It has kept nothing, so another run would start over. Use cache= or checkpoint_dir=, or "
        "ask for more time."
    )
