"""Finds the clusters to watch. It looks at each once, however many people watch."""

from __future__ import annotations

import threading
from typing import Any

import msgspec

from tidegate.api import lifecycle
from tidegate.engine.metrics import Series
from tidegate.engine.records import Snapshot
from tidegate.engine.selection import Selection
from tidegate.observe import relay
from tidegate.observe.cluster_view import ClusterView

_SEARCH_EVERY_S = {"embedded": 0.25, "ray": 1.0}
_MAX_LIVE, MAX_ENDED = 8, 5


def choices(views: list[ClusterView]) -> list[dict[str, Any]]:
    return [
        {"key": v.key, "address": v.address, "title": v.title, "has_ended": v.has_ended}
        for v in views
    ]


class Sampler:
    def __init__(self, address: str, engine: str | None) -> None:
        self._address, self._engine = address, lifecycle.engine_module(engine)
        self._engine_name = lifecycle.engine_name(engine)
        self._every_s = _SEARCH_EVERY_S[self._engine_name]
        self._views: list[ClusterView] = []
        """The first is the one that the commands would show, or else the last to have ended."""
        self._problem = "The first look has not been taken yet."
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tidegate-search", daemon=True)

    def start(self) -> None:
        self._search()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(self._every_s)
        for view in self._views:
            view.close()

    def latest(self, key: str | None = None) -> Snapshot | None:
        view = self._view(key)
        return view.latest() if view else None

    def recorded(self, key: str | None = None) -> list[Series]:
        view = self._view(key)
        return view.recorded() if view else []

    def page(self, key: str | None = None) -> bytes:
        """Return all that the page shows of one cluster, as JSON."""
        view = self._view(key)
        page = view.page() if view else {"problem": self._problem}
        return msgspec.json.encode(page | {"clusters": choices(self._views)})

    def find(self, key: str | None, selection: Selection) -> bytes:
        """Return the chosen tasks and actors as JSON, or null if the cluster does not answer."""
        view = self._view(key)
        try:
            return msgspec.json.encode(view and view.find(selection))
        except Exception:
            return b"null"

    def _view(self, key: str | None) -> ClusterView | None:
        views = self._views
        meant = [view for view in views if key in (view.key, view.address)]
        return next(iter(meant or views), None)

    def _run(self) -> None:
        while not self._stopped.wait(self._every_s):
            self._search()

    def _search(self) -> None:
        live = {view.address: view for view in self._views if not view.has_ended}
        ended = [view for view in self._views if view.has_ended][:MAX_ENDED]
        found: list[str] = []
        try:
            found = self._engine.addresses() if self._address == "auto" else []
            for address in found[:_MAX_LIVE] or ([] if live else [self._address]):
                if address not in live:
                    view = ClusterView(relay.watch(self._engine_name, address))
                    view.start()
                    live[view.address] = view
        except Exception as error:  # Whatever it is, the page says so, and we try again.
            self._problem = str(error)
        order = {address: place for place, address in enumerate(found)}
        self._views = [
            *sorted(live.values(), key=lambda v: order.get(v.address, len(order))),
            *ended,
        ]
