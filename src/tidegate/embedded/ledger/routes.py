"""Which part handles each message, by who sent it, and each piece of news."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tidegate.embedded import wire
from tidegate.embedded.ledger.assembly import Parts
from tidegate.embedded.ledger.base import agenda
from tidegate.embedded.ledger.base.trace import id_reader
from tidegate.embedded.ledger.model import Actor, Client, Group, JobClient, Node, Task, Worker
from tidegate.embedded.ledger.states import NodeState

_Handler = Callable[[Any, Any], None]
_Handlers = dict[type[wire.Message], _Handler]
Routes = dict[type[wire.Message], tuple[_Handler, Callable[[wire.Message], object]]]
"""For each kind of message, its handler and its `id_reader`."""


def message_routes(parts: Parts) -> dict[type, Routes]:
    """Return the routes by the type of the sender's record. The loop around us has None."""

    def on_stuck(worker: Worker, stuck: wire.Stuck) -> None:
        parts.dispatcher.note_stuck(worker, stuck)
        if text := parts.deadlocks.describe_cycle(worker):
            parts.history.warn(worker.scope, text)

    def on_node_report(node: Node, report: wire.NodeReport) -> None:
        for worker in report.usage.keys() & node.workers.keys():
            parts.calls.note_memory(node.workers[worker], report.usage[worker])
        parts.surveys.on_node_report(node, report)

    from_any_client: _Handlers = {
        wire.Closed: parts.departures.on_closed,
        wire.Sync: lambda client, sync: parts.outbox.reply(client.number, sync.request),
        wire.StopCluster: lambda _, stop: parts.outbox.send(wire.HEAD, stop),
        wire.NameSite: parts.clients.on_name_site,
        wire.Share: parts.objects.on_share,
        wire.MadeAt: parts.objects.on_made_at,
        wire.Resolve: parts.objects.on_resolve,
        wire.Hold: parts.objects.on_hold,
        wire.Release: parts.objects.on_release,
        wire.Fetch: parts.objects.on_fetch,
        wire.AwaitFree: parts.objects.on_await_free,
        wire.PutKey: parts.key_values.on_put,
        wire.GetKey: parts.key_values.on_get,
        wire.DeleteKeys: parts.key_values.on_delete,
        wire.ListKeys: parts.key_values.on_list,
        wire.Localize: parts.reads.on_localize,
        wire.Cancel: parts.cancelling.on_cancel,
        wire.Consumed: parts.streams.on_consumed,
        wire.WatchActor: parts.callers.on_watch,
        wire.KillActor: parts.actors.on_kill,
        wire.AwaitGroup: parts.groups.on_await,
        wire.RemoveGroup: parts.evictions.on_remove,
        wire.AddNode: parts.nodes.on_add,
        wire.RemoveNode: parts.nodes.on_remove,
        wire.DrainNode: parts.drains.on_drain,
        wire.AddMetrics: parts.metrics.on_add,
        wire.ReadMetrics: parts.metrics.on_read,
        wire.Training: parts.journal.on_training,
        wire.Maps: parts.journal.on_maps,
        wire.Profile: parts.journal.on_profile,
        wire.Inspect: parts.questions.on_inspect,
        wire.AwaitEnd: parts.questions.on_await_end,
        wire.Leaving: parts.clients.on_leaving,
        wire.Explain: parts.questions.on_explain,
        wire.ExplainWorkers: parts.preloads.on_explain,
        wire.CountUnfinished: parts.questions.on_count_unfinished,
        wire.FlushWorkers: parts.flushes.on_flush,
        wire.FlushLogs: parts.questions.on_flush_logs,
        wire.ClientReport: parts.surveys.on_client_report,
    }
    from_job: _Handlers = from_any_client | {
        wire.Incident: lambda client, news: parts.history.tell(client.scope, news.kind, news.line),
        wire.CancelAll: parts.cancelling.on_cancel_all,
        wire.Define: parts.definitions.on_define,
        wire.Submit: parts.tasks.on_submit,
        wire.Imported: parts.preloads.on_imported,
        wire.CreateActor: parts.actors.on_create,
        wire.FindActor: parts.actors.on_find,
        wire.CallUnanswered: parts.calls.on_unanswered,
        wire.StdoutClosed: parts.workers.on_stdout_closed,
        wire.CallsListed: parts.surveys.on_calls_listed,
        wire.CreateGroup: parts.groups.on_create,
        wire.FindGroup: parts.groups.on_find,
        wire.RequestResources: parts.autoscaler.on_request,
    }
    from_worker: _Handlers = from_job | {
        wire.Attach: parts.dispatcher.on_attach,
        wire.Done: parts.dispatcher.on_done,
        wire.TookBack: parts.dispatcher.on_took_back,
        wire.GaveBack: parts.dispatcher.on_gave_back,
        wire.Blocked: parts.dispatcher.on_blocked,
        wire.RunChild: parts.nesting.on_run_child,
        wire.Bars: parts.clients.on_bars,
        wire.LogRecord: parts.clients.on_log_record,
        wire.Stuck: on_stuck,
        wire.Flushed: parts.flushes.on_flushed,
        wire.Leftovers: parts.workers.on_leftovers,
        wire.Yielded: parts.streams.on_yielded,
        wire.ActorStarted: parts.actors.on_started,
        wire.ActorExiting: parts.actors.on_exiting,
        wire.Running: parts.actors.on_running,
        wire.CallEnded: parts.calls.on_ended,
        wire.Publish: parts.callers.on_publish,
    }
    from_node: _Handlers = {
        wire.Attach: parts.nodes.on_attach,
        wire.Closed: parts.node_loss.on_closed,
        wire.Heartbeat: parts.nodes.on_heartbeat,
        wire.Exited: parts.worker_loss.on_exited,
        wire.Output: parts.clients.on_output,
        wire.WorkerWarning: parts.workers.on_warning,
        wire.NotPreloaded: parts.preloads.on_not_preloaded,
        wire.Pressure: parts.pressure.on_pressure,
        wire.TaskRoom: parts.nodes.on_task_room,
        wire.Copied: parts.reads.on_copied,
        wire.CopyFailed: parts.reads.on_copy_failed,
        wire.CopyGone: parts.reads.on_copy_gone,
        wire.Unclaimed: parts.copies.on_unclaimed,
        wire.NodeReport: on_node_report,
        wire.RingNews: parts.calls.on_ring,
    }
    by_sender: dict[type, _Handlers] = {
        Client: from_any_client,
        JobClient: from_job,
        Worker: from_worker,
        Node: from_node,
        type(None): {wire.Exited: parts.node_loss.on_exited},
    }
    return {
        sender: {kind: (handler, id_reader(kind)) for kind, handler in handlers.items()}
        for sender, handlers in by_sender.items()
    }


def news_routes(parts: Parts) -> dict[type[agenda.News], Callable[[Any], None]]:
    def on_node_state_changed(_: agenda.NodeStateChanged) -> None:
        parts.queues.wake_all()
        parts.autoscaler.reconsider()
        parts.drains.advance_soon()

    def on_node_use_changed(news: agenda.NodeUseChanged) -> None:
        if news.node.state is NodeState.DRAINING:
            parts.drains.advance_soon()
        else:
            parts.autoscaler.reconsider()

    def on_unreferenced(news: agenda.Unreferenced) -> None:
        parts.definitions.unload(news.obj)
        if isinstance(news.role, Actor):
            parts.actors.dismiss(news.role, "its last handle was gone")
        elif isinstance(news.role, Task):
            parts.streams.lose_end(news.role)
        elif isinstance(news.role, Group):
            parts.groups.stop_awaiting(news.role, news.obj)

    def on_scope_ended(news: agenda.ScopeEnded) -> None:
        parts.autoscaler.forget_request(news.scope)
        parts.preloads.end_scope(news.scope)

    def on_peer_gone(news: agenda.PeerGone) -> None:
        parts.surveys.stop_waiting_for(news.number)
        parts.flushes.stop_waiting_for(news.number)
        parts.questions.forget(news.number)

    def on_head_node_silent(news: agenda.HeadNodeSilent) -> None:
        text = (
            f"The cluster's first node (pid {parts.nodes.head.pid}) has been silent for "
            f"{news.silent_s:g} s. Work that needs it waits until it goes on."
        )
        for client in parts.clients.connected.values():
            if type(client) is JobClient:
                parts.history.warn(client.scope, text)

    def on_detached_actor_died(news: agenda.DetachedActorDied) -> None:
        parts.jobs.end(news.scope, "the detached actor that started it died")

    return {
        agenda.NodeStateChanged: on_node_state_changed,
        agenda.HeadNodeSilent: on_head_node_silent,
        agenda.NodeUseChanged: on_node_use_changed,
        agenda.NodeFailedToStart: lambda news: parts.autoscaler.note_failed_start(news.node),
        agenda.TransferEnded: lambda _: parts.drains.advance_soon(),
        agenda.EvacuationFailed: parts.drains.call_off,
        agenda.Unreferenced: on_unreferenced,
        agenda.Readable: parts.reads.on_readable,
        agenda.LineageOverBudget: lambda _: parts.objects.trim_lineage(),
        agenda.GroupWaits: lambda _: parts.fairness.review_soon(),
        agenda.DemandWaits: lambda _: parts.autoscaler.reconsider(),
        agenda.LongWait: parts.stalls.on_long_wait,
        agenda.DetachedActorDied: on_detached_actor_died,
        agenda.ScopeEnded: on_scope_ended,
        agenda.PeerGone: on_peer_gone,
    }
