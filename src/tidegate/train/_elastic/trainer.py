"""What the process of one attempt does: it meets the others, boosts, and reports each round."""

from __future__ import annotations

import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

import tidegate
from tidegate._os.pages import release_free_heap
from tidegate.engine import current
from tidegate.train import _context
from tidegate.train._elastic.attempt import Attempt, Holding, Library, Recipe
from tidegate.train._elastic.peers import PeerLost, Peers


def train(
    library: Library,
    recipe: Recipe,
    attempt: Attempt,
    data: dict[str, list[Holding]],
    holder: Connection,
    should_pause: Callable[[], bool],
) -> None:
    """Return when there is no more to say. The process must then stay, for its peers' sake."""

    def send(kind: str, *details: Any) -> None:
        holder.send_bytes(cloudpickle.dumps((kind, attempt.number, *details)))

    def meet(own: Any) -> tuple[list[Any], Peers]:
        peers = Peers(attempt.host, attempt.rank, attempt.world_size)
        if attempt.world_size == 1:
            return [own], peers
        send("met", (own, peers.invitation))
        told = holder.recv()
        peers.invitation = told[0][1]
        return [point for point, _ in told], peers

    context = _context.WorkerContext(attempt.rank, attempt.world_size, attempt.worker)
    cluster: dict[str, Any] = recipe.cluster or {}
    current.join = lambda: tidegate.init(**cluster, ignore_reinit_error=True)
    _context.current.append(context)
    try:
        steps = library.boost(recipe, attempt, data, meet)
        for done, step in enumerate(steps, attempt.done):
            reports, context.outbox = context.outbox, []
            send("round", done, step, cloudpickle.dumps(reports))
            if done == attempt.done:
                release_free_heap()  # What setting up took.
            if should_pause() and not step.stop and done + 1 < recipe.rounds:
                send("paused")
                signal.pause()
        send("ended", cloudpickle.dumps(context.outbox))
    except BaseException as error:
        from tidegate.serialization.errors import pack_error

        is_broken = isinstance(error, PeerLost) or library.is_network_error(error)
        text, packed = pack_error(error, "training", cloudpickle.dumps)
        if is_broken:
            send("broken", text)
        else:
            send("raised", packed)
        signal.pause()
