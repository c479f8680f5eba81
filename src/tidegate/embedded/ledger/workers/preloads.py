"""The libraries that a job's new workers are born with."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Client, JobClient, Node, Scope, Worker
from tidegate.embedded.ledger.workers.processes import Workers

_MAX_MODULES = 20_000


class Preloads:
    def __init__(
        self, outbox: Outbox, history: History, nodes: Nodes, clients: Clients, workers: Workers
    ) -> None:
        self._outbox, self._history = outbox, history
        self._nodes, self._clients, self._workers = nodes, clients, workers

    def on_imported(self, client: JobClient, imported: wire.Imported) -> None:
        preload, way = client.scope.preload, client.scope.config.warm_start.way
        if way not in ("driver", "template") or client.scope.job not in self._clients.drivers:
            return
        count = len(preload.modules)
        preload.modules.update(dict.fromkeys(imported.modules[: _MAX_MODULES - count]))
        if len(preload.modules) > count and not isinstance(client, Worker):
            # Each worker that was started on a guess would import them for itself.
            for worker in list(self._workers.all.values()):
                if worker.scope is client.scope and worker.is_unused and not worker.lease:
                    self._workers.retire(worker)

    def on_not_preloaded(self, _: Node, news: wire.NotPreloaded) -> None:
        driver = self._clients.drivers.get(news.job)
        if driver is not None and news.package not in driver.scope.preload.refused:
            driver.scope.preload.refused[news.package] = news.why
            if driver.scope.config.warm_start.way == "named":
                text = f"{news.package} is in preload=, but each worker imports it: {news.why}."
                self._history.warn(driver.scope, text)

    def end_scope(self, scope: Scope) -> None:
        if scope.number == scope.job:
            for node in scope.preload.sent.keys() & self._nodes.living.keys():
                self._outbox.send(node, wire.JobEnded(scope.job))
            scope.preload.modules.clear()

    def on_explain(self, client: Client, explain: wire.ExplainWorkers) -> None:
        """For a driver or worker, of its own job; for a tool, of each."""
        jobs = [client] if isinstance(client, JobClient) else self._clients.drivers.values()
        sentences = [sentence for each in jobs for sentence in _describe(each.scope)]
        self._outbox.reply(client.number, explain.request, sentences or ["No job is running."])


def _describe(scope: Scope) -> Iterator[str]:
    start, preload = scope.config.warm_start, scope.preload
    yield (
        f"The workers of {scope.config.name or 'the job'} "
        + {
            "driver": "are forked from a copy of its driver, made at init().",
            "template": "are forked from a template process, which imports each library once. "
            f"The driver itself was not copied, because {start.why}.",
            "named": "are forked from a template process, which imports the modules in preload=.",
            "off": "each import their own libraries, because preload is off.",
        }[start.way]
    )
    packages = {module.partition(".")[0] for module in (*start.modules, *preload.modules)}
    if shown := sorted(packages - preload.refused.keys() - sys.stdlib_module_names):
        yield f"They are born with {', '.join(name for name in shown if name[0] != '_')}."
    for package, why in preload.refused.items():
        yield f"Each imports {package} for itself: {why}."
