"""The table of actors, and each change of an actor's state."""

from __future__ import annotations

from tidegate.debugging.incidents import STATE_IS_GONE, gist, kind_of
from tidegate.debugging.wording import actor_title
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, DetachedActorDied
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Actor, Client, JobClient, KillReason, Scope, Worker
from tidegate.embedded.ledger.objects.inline import MIN_COUNTED_BYTES, InlineBudget, argument_values
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.scheduling import memory
from tidegate.embedded.ledger.scheduling.classes import Classes, worker_kind
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import ActorState
from tidegate.embedded.ledger.work.callers import Callers
from tidegate.embedded.ledger.workers.pools import WorkerPools
from tidegate.embedded.ledger.workers.processes import Workers
from tidegate.engine.records import ActorRecord
from tidegate.engine.specs import to_amounts

_WAITING, _QUEUED, _STARTING, _ALIVE, _BACKING_OFF, _DEAD = ActorState

_QUICK_DEATH_S = 10.0
"""A death in the constructor, or this soon after it, is quick."""
_IMMEDIATE_RESTARTS = 5
_FIRST_BACK_OFF_S, _MAX_BACK_OFF_S = 0.1, 10.0

_DEATHS = (
    "ActorDiedError",
    "ActorPlacementGroupRemoved",
    "ActorUnschedulableError",
    "RuntimeEnvSetupError",
    "TaskTimeoutError",
    wire.ACTOR_ENDED,
    wire.ACTOR_PREEMPTED,
)
"""The kinds of failure that a dead actor's callers are given. Any other becomes the first."""

_NORMAL_ENDS = wire.ACTOR_ENDED, "ActorPlacementGroupRemoved"


class Actors:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        history: History,
        clients: Clients,
        inline: InlineBudget,
        objects: Objects,
        queues: Queues,
        classes: Classes,
        leases: Leases,
        workers: Workers,
        pools: WorkerPools,
        callers: Callers,
    ) -> None:
        self._ids, self._outbox, self._agenda, self._history = ids, outbox, agenda, history
        self._clock, self._clients, self._inline, self._objects = clock, clients, inline, objects
        self._queues, self._classes, self._leases = queues, classes, leases
        self._workers, self._pools, self._callers = workers, pools, callers
        self.living: dict[int, Actor] = {}
        self._named: dict[tuple[str, str], Actor] = {}

    # Creation and look-up

    def on_create(self, client: JobClient, create: wire.CreateActor) -> None:
        objects, spec, scope = self._objects, create.spec, client.scope
        namespace = spec.namespace or scope.config.namespace
        twin = self._named.get((namespace, spec.name or ""))
        if twin is not None:
            if spec.get_if_exists:
                self._hand_over(client, create.request, twin)
            else:
                text = (
                    f"The name {spec.name!r} is already taken by a live actor in namespace "
                    f"{namespace!r}. Use another name, get_actor(), or get_if_exists=True."
                )
                self._outbox.refuse(client.number, create.request, text, "ActorAlreadyExistsError")
            return
        objects.check_new(create.id, 1, create.deps + create.nested)
        objects.check_code(create.code)
        handle = objects.hold(client, create.id, expected=True)
        objects.supply(handle, b"")
        if spec.detached:
            objects.pin([handle.id])
            scope = self._clients.detached_scope(scope)
        actor = self.living[create.id] = Actor(
            id=create.id,
            spec=spec,
            interface=create.interface,
            scope=scope,
            namespace=namespace,
            handle=handle,
            code=objects.pin([create.code])[0],
            args=create.args,
            deps=objects.pin(create.deps),
            nested=objects.pin(create.nested),
            order=self._ids.next_order(),
            near=client.node.number,
            demand=spec.needs.demand,
            worker_kind=worker_kind(scope, spec.needs, for_actor=True),
        )
        objects.set_role(handle, actor)
        scope.actors[actor] = None
        self._inline.add(_counted_bytes(actor))
        if spec.name:
            self._named[namespace, spec.name] = actor
        self._outbox.reply(client.number, create.request, wire.FoundActor(actor.id, spec, b""))
        objects.await_arguments(actor)

    def on_find(self, client: JobClient, find: wire.FindActor) -> None:
        actor = self._named.get((find.namespace or client.scope.config.namespace, find.name))
        if actor is None:
            self._outbox.reply(client.number, find.request)
        else:
            self._hand_over(client, find.request, actor)

    def _hand_over(self, client: Client, request: int, actor: Actor) -> None:
        self._objects.hold(client, actor.id)
        found = wire.FoundActor(actor.id, actor.spec, actor.interface)
        self._outbox.reply(client.number, request, found)

    def record(self, actor: Actor, usage: dict[int, int]) -> ActorRecord:
        to_hex, worker, spec = self._ids.hex, actor.worker, actor.spec
        state = "RESTARTING" if actor.restarts else "PENDING_CREATION"
        if actor.state in (_ALIVE, _DEAD):
            state = actor.state.name
        node = worker.node if worker else actor.lease.pool.node if actor.lease else None
        return ActorRecord(
            actor_id=to_hex(actor.id),
            class_name=spec.class_name,
            state=state,  # type: ignore[arg-type]
            job_id=to_hex(actor.scope.job),
            name=spec.name,
            namespace=actor.namespace,
            resources=to_amounts(spec.needs.demand),
            node_id=to_hex(node.number) if node else None,
            pid=worker.pid if worker else None,
            restarts=actor.restarts,
            death_cause=actor.death.text if actor.death else None,
            memory_bytes=usage.get(worker.number) if worker else None,
            max_memory_bytes=spec.needs.max_memory_bytes,
            failed=actor.death is not None and actor.death.kind not in _NORMAL_ENDS,
            restart_cause=actor.restart_cause or None,
            started_at=actor.started_at,
            ended_at=self._clock.now if actor.death else None,
        )

    # Starting

    def arguments_ready(self, actor: Actor) -> None:
        if actor.state is not _WAITING:
            return
        for obj in actor.deps:
            if isinstance(obj.value, wire.Failure):
                self._fail_to_start(actor, obj.value, "an argument of its constructor is an error")
                return
        self.enqueue(actor, first=actor.restarts > 0)

    def enqueue(self, actor: Actor, first: bool) -> None:
        actor.state = _QUEUED
        sched_class = self._classes.find(actor.scope, actor.spec, actor.near)
        self._queues.enqueue(actor, sched_class, first)

    def awaits_lost_arguments(self, actor: Actor) -> bool:
        """Have an actor that is about to get resources wait first for any argument that is lost.

        An actor lends nothing out, and making the argument again may take what it would hold.
        """
        if all(obj.value is not None for obj in actor.deps):
            return False
        actor.state = _WAITING
        self._objects.await_arguments(actor)
        return True

    def start(self, actor: Actor, worker: Worker) -> None:
        actor.state, actor.worker, worker.actor = _STARTING, worker, actor
        worker.actor_name, worker.running = actor.spec.class_name, wire.Running([], "__init__")
        worker.actor_id, actor.started_at = actor.id, actor.started_at or self._clock.now
        assert isinstance(actor.code.value, bytes)
        ids, values, _ = argument_values(actor.deps)
        start = wire.StartActor(
            id=actor.id,
            spec=actor.spec,
            interface=actor.interface,
            code_value=actor.code.value,
            args=actor.args,
            deps=ids,
            values=values,
            restarted=actor.restarts > 0,
        )
        self._outbox.send(worker.number, start)

    def on_started(self, worker: Worker, started: wire.ActorStarted) -> None:
        actor = worker.actor
        if actor is None:
            return
        if started.failure is not None:
            why = f"its constructor raised {gist(started.failure.text).removesuffix('.')}"
            self._fail_to_start(actor, started.failure, why)
            return
        actor.state, actor.alive_since, worker.running = _ALIVE, self._clock.now, None
        self._callers.announce(actor, wire.ActorUp(actor.id, worker.number, worker.node.number))
        if not _can_restart(actor):
            self._drop_arguments(actor)

    def _fail_to_start(self, actor: Actor, cause: wire.Failure, why: str) -> None:
        text = f"Actor {actor.spec.class_name} could not start: {why}.\n{cause.text}"
        if not actor.watchers:
            self._history.warn(actor.scope, text)
        kind = cause.kind if cause.kind == "RuntimeEnvSetupError" else "ActorDiedError"
        self.end(actor, wire.Failure(kind, text, cause.packed), gently=True)

    def on_running(self, worker: Worker, running: wire.Running) -> None:
        worker.running = running

    # Endings

    def on_kill(self, client: Client, kill: wire.KillActor) -> None:
        actor = self.living.get(kill.id)
        if actor is not None:
            failure = _ended(actor, "it was killed by `ray.kill` or `tidegate.kill`")
            worker = actor.worker
            if actor.state is _ALIVE and worker and not worker.connected:  # Its exit is not in yet.
                who = actor_title(actor.spec.class_name, actor.spec.name)
                text = f"{who} (pid {worker.pid}) had just died when kill() was called on it."
                failure = wire.Failure("ActorDiedError", text)
            if kill.no_restart:
                self.end(actor, failure)
            elif actor.worker is not None:
                reason = KillReason(failure, is_blameless=True)
                self._workers.kill(actor.worker, reason)
                self.lose_worker(actor, reason)
        self._outbox.reply(client.number, kill.request)

    def on_exiting(self, worker: Worker, _: wire.ActorExiting) -> None:
        if worker.actor is not None:
            self.dismiss(worker.actor, "it called exit_actor()")

    def end_scope(self, scope: Scope, why: str) -> None:
        for actor in list(scope.actors):
            self.dismiss(actor, why)

    def dismiss(self, actor: Actor, why: str) -> None:
        """End an actor that the program has no more use for."""
        self.end(actor, _ended(actor, why), gently=True)

    def lose_worker(self, actor: Actor, reason: KillReason) -> None:
        """Restart or end an actor whose process is gone."""
        worker, why = actor.worker, reason.failure
        assert worker is not None
        blame = why if why.kind == "OutOfMemoryError" else None
        blamed = worker.running.calls if blame and worker.running else []
        if not _can_restart(actor):
            if not actor.watchers and why.kind != wire.ACTOR_ENDED:
                self._history.warn(actor.scope, why.text)
            elif blame or why.kind == wire.ACTOR_PREEMPTED:
                self._history.tell(actor.scope, kind_of(why.text), gist(why.text))
            self.end(actor, why, down=wire.ActorDown(actor.id, why, True, blamed, blame))
            return
        actor.restarts, actor.restart_cause = actor.restarts + 1, why.text
        actor.worker = worker.actor = None
        outcome = f"Actor {actor.spec.class_name} starts again"
        line = f"{gist(why.text)} {outcome} (restart {actor.restarts:,})."
        line += "" if actor.spec.keeps_state else STATE_IS_GONE
        self._history.tell(actor.scope, kind_of(why.text) + outcome, line)
        failure = wire.Failure(
            "ActorUnavailableError",
            f"{why.text} The actor is restarting, and this call may or may not have run. Set "
            "max_task_retries to have such calls sent again.",
        )
        self._callers.announce(actor, wire.ActorDown(actor.id, failure, False, blamed, blame))
        alive_since, actor.alive_since = actor.alive_since, None
        if alive_since is not None and self._clock.now - alive_since >= _QUICK_DEATH_S:
            actor.quick_deaths = 0
        elif blame or not reason.is_blameless:
            actor.quick_deaths += 1
            if alive_since is not None and actor.spec.keeps_state:  # It gets on between deaths.
                actor.quick_deaths = min(actor.quick_deaths, _IMMEDIATE_RESTARTS + 1)
            if actor.quick_deaths > _IMMEDIATE_RESTARTS:
                self._back_off(actor)
                return
        self.enqueue(actor, first=True)

    def _back_off(self, actor: Actor) -> None:
        doublings = min(actor.quick_deaths - _IMMEDIATE_RESTARTS - 1, 20)
        delay_s = min(_FIRST_BACK_OFF_S * 2**doublings, _MAX_BACK_OFF_S)
        actor.state, actor.restart_at = _BACKING_OFF, self._clock.now + delay_s
        self._clock.at(actor.restart_at, lambda: self.enqueue(actor, first=True), actor)
        if not actor.has_crash_looped and (doublings or not actor.spec.keeps_state):
            actor.has_crash_looped = True
            self._history.warn(
                actor.scope,
                f"Actor {actor.spec.class_name} has died soon after its start "
                f"{actor.quick_deaths} times in a row, so its restarts now wait, for up to "
                f"{_MAX_BACK_OFF_S:g} s each. Fix the cause, or lower max_restarts. The last "
                f"time: {actor.restart_cause}",
            )

    def end(
        self,
        actor: Actor,
        why: wire.Failure,
        gently: bool = False,
        down: wire.ActorDown | None = None,
    ) -> None:
        """Make an actor dead for good. `gently` lets its process run its exit handlers."""
        worker, state = actor.worker, actor.state
        if state is _DEAD:
            return
        if why.kind not in _DEATHS:
            why = wire.Failure("ActorDiedError", why.text)
        actor.state, actor.death = _DEAD, why
        del self.living[actor.id], actor.scope.actors[actor]
        memory.note_ended(actor)
        self._named.pop((actor.namespace, actor.spec.name or ""), None)
        self._history.bury(self.record(actor, {}))
        down = down or wire.ActorDown(actor.id, why, final=True)
        down.failure = why
        self._callers.announce_death(actor, down)
        if state is _WAITING:
            self._objects.stop_awaiting(actor)
        elif state is _BACKING_OFF:
            self._clock.cancel(actor)
        elif worker is None:
            self._pools.withdraw(actor)
        else:
            actor.worker = worker.actor = None
            worker.actor_death = why
            if gently:
                self._workers.retire(worker, deadline=True)
            else:
                self._workers.kill(worker, KillReason(why))
            self._leases.release_early(worker)
        self._drop_arguments(actor)
        if actor.spec.detached:
            self._agenda.news.append(DetachedActorDied(actor.scope))
            self._objects.unpin([actor.handle])

    def _drop_arguments(self, actor: Actor) -> None:
        if actor.holds_arguments:
            self._inline.remove(_counted_bytes(actor))
            held = [actor.code, *actor.deps, *actor.nested]
            actor.holds_arguments, actor.args, actor.deps, actor.nested = False, None, (), ()
            self._objects.unpin(held)


def _counted_bytes(actor: Actor) -> int:
    size_bytes = len(actor.args or b"")
    return size_bytes if size_bytes >= MIN_COUNTED_BYTES else 0


def _can_restart(actor: Actor) -> bool:
    return actor.spec.max_restarts < 0 or actor.restarts < actor.spec.max_restarts


def _ended(actor: Actor, why: str) -> wire.Failure:
    return wire.Failure(wire.ACTOR_ENDED, f"Actor {actor.spec.class_name} ended: {why}.")
