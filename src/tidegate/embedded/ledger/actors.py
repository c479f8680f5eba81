"""An actor's life. Its calls go straight to it, and pass here only with results that we count."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Actor, ActorState, Client, Scope, Worker
from tidegate.engine.records import ActorRecord

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_WAITING, _QUEUED, _STARTING, _ALIVE, _DEAD = ActorState
_KEPT_AS_THEY_ARE = ("ActorPlacementGroupRemoved", "ActorUnschedulableError", wire.ACTOR_ENDED)


class Actors:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.living: dict[int, Actor] = {}
        self.named: dict[tuple[str, str], Actor] = {}
        self.recently_dead: deque[ActorRecord] = deque(maxlen=1000)

    # Creation and look-up

    def on_create(self, client: Client, create: wire.CreateActor) -> None:
        ledger, spec, scope = self._ledger, create.spec, client.scope
        assert scope is not None
        objects, namespace = ledger.objects, spec.namespace or scope.config.namespace
        twin = self.named.get((namespace, spec.name or ""))
        if twin is not None:
            if spec.get_if_exists:
                self._hand_over(client, create.request, twin)
            else:
                text = (
                    f"The name {spec.name!r} is taken by a live actor in namespace {namespace!r}. "
                    "Use another name, get_actor(), or get_if_exists=True."
                )
                ledger.refuse(client.number, create.request, text, "ActorAlreadyExistsError")
            return
        objects.check_new(create.id, 1, create.deps + create.nested)
        handle = objects.hold(client, create.id, expected=True)
        objects.supply(handle, b"")
        if spec.detached:
            handle.refs += 1
            scope = Scope(ledger.new_number(), scope.job, scope.config, scope.encoded_config)
        actor = handle.role = self.living[create.id] = Actor(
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
            order=ledger.next_order(),
            near=client.node.number,
        )
        if spec.name:
            self.named[namespace, spec.name] = actor
        ledger.reply(client.number, create.request, wire.FoundActor(actor.id, spec, b""))
        objects.await_arguments(actor)

    def on_find(self, client: Client, find: wire.FindActor) -> None:
        assert client.scope is not None
        actor = self.named.get((find.namespace or client.scope.config.namespace, find.name))
        if actor is None:
            self._ledger.reply(client.number, find.request)
        else:
            self._hand_over(client, find.request, actor)

    def _hand_over(self, client: Client, request: int, actor: Actor) -> None:
        self._ledger.objects.hold(client, actor.id)
        found = wire.FoundActor(actor.id, actor.spec, actor.interface)
        self._ledger.reply(client.number, request, found)

    def arguments_ready(self, actor: Actor) -> None:
        if actor.state is not _WAITING:
            return
        for obj in actor.deps:
            if isinstance(obj.value, wire.Failure):
                self._fail_to_start(actor, obj.value, "an argument of its constructor is an error")
                return
        self._enqueue(actor)

    def _enqueue(self, actor: Actor) -> None:
        scheduler = self._ledger.scheduler
        actor.state = _QUEUED
        shape = scheduler.shape_for(actor.scope, actor.spec, 0, actor.near, 0)
        scheduler.enqueue(actor, shape, first=actor.restarts > 0)

    def start(self, actor: Actor, worker: Worker) -> None:
        actor.state, actor.worker, worker.actor = _STARTING, worker, actor
        worker.label, worker.running = actor.spec.class_name, wire.Running([], "__init__")
        assert isinstance(actor.code.value, bytes)
        become = wire.StartActor(
            id=actor.id,
            spec=actor.spec,
            interface=actor.interface,
            code_value=actor.code.value,
            args=actor.args,
            deps=[obj.id for obj in actor.deps],
            values=[obj.value for obj in actor.deps],
            restarted=actor.restarts > 0,
        )
        self._ledger.send(worker.number, become)

    def on_started(self, worker: Worker, started: wire.ActorStarted) -> None:
        actor = worker.actor
        if actor is None:
            return
        if started.failure is not None:
            self._fail_to_start(actor, started.failure, "its constructor raised")
            return
        actor.state, worker.running = _ALIVE, None
        self._announce(actor, wire.ActorUp(actor.id, worker.number, worker.node.number))
        if not _can_restart(actor):
            self._drop_arguments(actor)

    def _fail_to_start(self, actor: Actor, cause: wire.Failure, why: str) -> None:
        text = f"Actor {actor.spec.class_name} could not start: {why}.\n{cause.text}"
        if not actor.watchers:
            self._ledger.warn(actor.scope, text)
        kind = cause.kind if cause.kind == "RuntimeEnvSetupError" else "ActorDiedError"
        self.end(actor, wire.Failure(kind, text, cause.packed), gently=True)

    # Callers

    def on_watch(self, client: Client, watch: wire.WatchActor) -> None:
        ledger = self._ledger
        handle = ledger.objects.all.get(watch.id)
        actor = handle and handle.role
        if not isinstance(actor, Actor) or actor.death is not None:
            gone = wire.Failure("ActorDiedError", "The actor ended when its last handle was gone.")
            death = actor.death if isinstance(actor, Actor) else None
            ledger.send(client.number, wire.ActorDown(watch.id, death or gone, final=True))
            return
        actor.watchers[client.number], client.watching[actor.id] = client, actor
        if actor.state is _ALIVE and actor.worker is not None:
            worker = actor.worker
            ledger.send(client.number, wire.ActorUp(actor.id, worker.number, worker.node.number))

    def on_running(self, worker: Worker, running: wire.Running) -> None:
        worker.running = running

    def on_publish(self, worker: Worker, publish: wire.Publish) -> None:
        ledger, objects = self._ledger, self._ledger.objects
        caller = ledger.clients.connected.get(wire.maker_of(publish.id))
        if worker.actor is None:  # Its callers have been told that it is dead.
            caller = None
        if caller is not None and publish.wants_retry:
            ledger.send(caller.number, wire.Delivered(publish.id, publish.values, None))
            return
        granted = []
        for index, value in enumerate(publish.values):
            obj = objects.all.get(publish.id + index) if caller else None
            granted.append(obj is None)
            if caller is not None:
                obj = obj or objects.hold(caller, publish.id + index, expected=True)
                caller.promised.pop(obj.id, None)
            objects.supply(obj, value, publish.contained[index] if publish.contained else ())
        if caller is not None:
            ledger.send(caller.number, wire.Delivered(publish.id, publish.values, granted))

    def _announce(self, actor: Actor, news: wire.Message) -> None:
        for number in actor.watchers:
            self._ledger.send(number, news)

    # Endings

    def on_kill(self, client: Client, kill: wire.KillActor) -> None:
        actor = self.living.get(kill.id)
        if actor is not None:
            failure = _died(actor, "it was killed with kill()")
            worker = actor.worker
            if kill.no_restart:
                self.end(actor, failure)
            elif worker is not None:
                self._ledger.workers.kill(worker, failure)
                self.on_worker_lost(actor, failure)
        self._ledger.reply(client.number, kill.request)

    def on_exiting(self, worker: Worker, _: wire.ActorExiting) -> None:
        if worker.actor is not None:
            self.end(worker.actor, _died(worker.actor, "it called exit_actor()"), gently=True)

    def on_unreferenced(self, actor: Actor) -> None:
        self.end(actor, _died(actor, "its last handle was gone"), gently=True)

    def end_scope(self, scope: Scope, why: str) -> None:
        for actor in [actor for actor in self.living.values() if actor.scope is scope]:
            self.end(actor, _died(actor, why), gently=True)

    def on_worker_lost(self, actor: Actor, why: wire.Failure) -> None:
        worker = actor.worker
        assert worker is not None
        blame = why if why.kind == "OutOfMemoryError" else None
        blamed = worker.running.calls if blame and worker.running else []
        if not _can_restart(actor):
            if not actor.watchers and why.kind != wire.ACTOR_ENDED:
                self._ledger.warn(actor.scope, why.text)
            self.end(actor, why, news=wire.ActorDown(actor.id, why, True, blamed, blame))
            return
        actor.restarts += 1
        actor.worker = worker.actor = None
        failure = wire.Failure(
            "ActorUnavailableError",
            f"{why.text} The actor is restarting, and this call may or may not have run. Set "
            "max_task_retries to have such calls sent again.",
        )
        self._announce(actor, wire.ActorDown(actor.id, failure, False, blamed, blame))
        self._enqueue(actor)

    def end(
        self,
        actor: Actor,
        why: wire.Failure,
        gently: bool = False,
        news: wire.ActorDown | None = None,
    ) -> None:
        """Make an actor dead for good. `gently` lets its process run its exit handlers."""
        ledger, worker, state = self._ledger, actor.worker, actor.state
        if state is _DEAD:
            return
        if why.kind not in (*_KEPT_AS_THEY_ARE, "ActorDiedError", "RuntimeEnvSetupError"):
            why = wire.Failure("ActorDiedError", why.text)
        actor.state, actor.death = _DEAD, why
        del self.living[actor.id]
        self.named.pop((actor.namespace, actor.spec.name or ""), None)
        self.recently_dead.append(ledger.reports.actor_record(actor, {}))
        news = news or wire.ActorDown(actor.id, why, final=True)
        news.failure = why
        self._announce(actor, news)
        for watcher in actor.watchers.values():
            del watcher.watching[actor.id]
        actor.watchers.clear()
        if state is _WAITING:
            ledger.objects.stop_awaiting(actor)
        elif worker is None:
            ledger.scheduler.withdraw(actor)
        else:
            actor.worker = worker.actor = None
            self._dismiss(worker, why, gently)
        self._drop_arguments(actor)
        if actor.spec.detached:
            ledger.clients.end(actor.scope, "the detached actor that started it died")
            ledger.objects.unpin([actor.handle])

    def _dismiss(self, worker: Worker, why: wire.Failure, gently: bool) -> None:
        workers = self._ledger.workers
        if not gently:
            workers.kill(worker, why)
        elif worker.number in workers.all:
            workers.retire(worker, deadline=True)
        workers.release_early(worker)

    def _drop_arguments(self, actor: Actor) -> None:
        if actor.holds_arguments:
            held = [actor.code, *actor.deps, *actor.nested]
            actor.holds_arguments, actor.args, actor.deps, actor.nested = False, None, (), ()
            self._ledger.objects.unpin(held)


def _can_restart(actor: Actor) -> bool:
    return actor.spec.max_restarts < 0 or actor.restarts < actor.spec.max_restarts


def _died(actor: Actor, why: str) -> wire.Failure:
    return wire.Failure(wire.ACTOR_ENDED, f"Actor {actor.spec.class_name} ended: {why}.")
