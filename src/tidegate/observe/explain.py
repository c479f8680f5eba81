"""`explain`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tidegate.api.actors import ActorHandle
from tidegate.api.placement import PlacementGroup
from tidegate.api.watching import watching
from tidegate.engine.ids import BaseID
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator

NOTHING_WAITS = "Nothing waits."


def explain(subject: Any = None, *, address: str | None = None, engine: str | None = None) -> str:
    """Say why something waits, stays or lives. With no subject, say why anything waits.

    `subject` is a reference, generator, actor handle or placement group, or the id of one of
    those, of a task or of a node; or "workers", for how those are started and why. `address` is as
    for `state.snapshot`.
    """
    subject = plain_subject(subject)
    if not isinstance(subject, ObjectRef | str | None):
        raise TypeError(
            f"explain() takes a reference, a handle, a group or an id, not {subject!r}."
        )
    with watching(address, engine) as watcher:
        return "\n".join(sentences_on(watcher, subject)) or NOTHING_WAITS


def plain_subject(subject: Any) -> Any:
    """Return a reference or an id in place of whatever stands for one."""
    if isinstance(subject, ObjectRefGenerator):
        subject = subject.completed()
    elif isinstance(subject, ActorHandle):
        subject = subject._actor_id
    elif isinstance(subject, PlacementGroup):
        subject = subject.id
    if isinstance(subject, BaseID):
        subject = subject.hex()
    return subject


def sentences_on(watcher: Engine, subject: ObjectRef[Any] | str | None) -> list[str]:
    """Calls go straight to an actor, so only the actor itself can say which it is in."""
    explanation = watcher.explain(subject)
    sentences, pids = explanation.sentences, {each.pid for each in explanation.running}
    if actor_ids := {each.actor_id for each in explanation.running if each.actor_id}:
        from tidegate.observe import stacks

        sentences += stacks.what_actors_run(watcher, actor_ids)
    if subject is None or pids:
        sentences += _stopped_for_a_debugger(watcher, None if subject is None else pids)
    return sentences


def _stopped_for_a_debugger(watcher: Engine, pids: set[int | None] | None) -> Iterator[str]:
    """Yield a sentence for each stop on this host, or for those in `pids`."""
    from tidegate.debugging import sockets

    with contextlib.suppress(OSError):  # The folder is another user's, or has just gone.
        for stop in sockets.waiting(watcher.debug_folder).values():
            if pids is None or stop.pid in pids:
                yield f"{stop.description}, and waits for `tidegate debug {stop.pid}`."
