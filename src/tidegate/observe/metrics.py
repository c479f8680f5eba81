"""A snapshot, and what programs have recorded themselves, as Prometheus metrics."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tidegate.engine.metrics import Series, are_alike
from tidegate.engine.records import MapRecord, Snapshot

_Samples = Iterable[tuple[Sequence[str], float]]


def _gauge(name: str, meaning: str, labels: str, samples: _Samples) -> Metric:
    family = GaugeMetricFamily(f"tidegate_{name}", meaning, labels=labels.split())
    for values, number in samples:
        family.add_metric(values, number)
    return family


class _Collector:
    def __init__(self, taken: Snapshot | None, recorded: Sequence[Series]) -> None:
        self._taken, self._recorded = taken, recorded

    def collect(self) -> Iterator[Metric]:
        taken = self._taken
        yield _gauge("up", "Whether the cluster answers.", "", [((), taken is not None)])
        if taken is None:
            return
        for kind in ("tasks", "actors", "groups"):
            yield _gauge(
                kind, f"The {kind} that have not ended.", "", [((), taken.totals.get(kind, 0))]
            )
        for kind in ("tasks_finished", "tasks_failed"):
            meaning = f"The {kind.replace('_', ' that have ')}."
            yield CounterMetricFamily(f"tidegate_{kind}", meaning, taken.totals.get(kind, 0))
        yield _gauge("clients", "Connected drivers.", "", [((), len(taken.clients))])
        states = Counter((node.state,) for node in taken.nodes)
        yield _gauge("nodes", "Nodes by state.", "state", states.items())
        waiting: Counter[Sequence[str]] = Counter()
        for demand in taken.demand:
            waiting[demand.kind, str(demand.feasible).lower()] += demand.count
        yield _gauge("waiting", "Work that waits for resources.", "kind feasible", waiting.items())
        yield from _of_nodes(taken)
        for field in ("memory_bytes", "max_memory_bytes"):
            sizes = (
                ((actor.actor_id, actor.class_name, actor.name or ""), getattr(actor, field))
                for actor in taken.actors
                if actor.state == "ALIVE" and getattr(actor, field) is not None
            )
            yield _gauge(f"actor_{field}", f"Each actor's {field[:-6]}.", "actor class name", sizes)
        rounds = (((job.run_id,), job.rounds_done) for job in taken.training)
        yield _gauge("training_rounds", "Finished rounds.", "run", rounds)
        scores = (
            ((j.run_id, n), c[-1][1]) for j in taken.training for n, c in j.curves.items() if c
        )
        yield _gauge("training_metric", "The latest value of each metric.", "run metric", scores)
        yield from _of_maps(taken.maps)
        yield from _of_programs(self._recorded)


def _of_maps(maps: Sequence[MapRecord]) -> Iterator[Metric]:
    for name, field, meaning in (
        ("items", "total", "Each map's items, if it knows how many."),
        ("items_done", "done", "Items that have a result."),
        ("items_reused", "reused", "Items whose result came from a cache."),
        ("items_retried", "retried", "Items that were run again."),
        ("items_failed", "failed", "Items that have failed."),
        ("items_per_second", "per_s", "Each map's rate."),
        ("seconds_left", "left_s", "How long the rest may take."),
    ):
        values = (((m.map_id, m.name, m.kind), getattr(m, field)) for m in maps)
        known = ((labels, value) for labels, value in values if value is not None)
        yield _gauge(f"map_{name}", meaning, "map name kind", known)


def _of_nodes(taken: Snapshot) -> Iterator[Metric]:
    nodes = [node for node in taken.nodes if node.state != "DEAD"]
    for name, field in (("resource_capacity", "total"), ("resource_available", "available")):
        amounts = (
            ((node.node_id, resource), getattr(node, field).get(resource, 0))
            for node in nodes
            for resource in node.total
        )
        yield _gauge(name, f"The {field} amount of each resource.", "node resource", amounts)
    for field in ("capacity_bytes", "used_bytes", "spilled_bytes"):
        sizes = (((node.node_id,), getattr(node.store, field)) for node in nodes)
        yield _gauge(f"store_{field}", f"Each store's {field.replace('_', ' ')}.", "node", sizes)


def _of_programs(recorded: Sequence[Series]) -> Iterator[Metric]:
    """They have the names that Ray gives them, so that queries written for Ray go on working."""
    by_name: dict[str, list[Series]] = {}
    for series in recorded:
        name = f"ray_{_identifier(series.definition.name)}"
        is_counter = series.definition.kind == "counter"
        by_name.setdefault(name.removesuffix("_total") if is_counter else name, []).append(series)
    for name, listed in by_name.items():
        newest = listed[-1]
        family = Metric(name, newest.definition.description, newest.definition.kind)
        for series in listed:
            if are_alike(series, newest):
                _add_samples(family, series)
        yield family


def _add_samples(family: Metric, series: Series) -> None:
    labels = {_identifier(key): text for key, text in series.tags}
    if family.type != "histogram":
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, series.value)
        return
    if "le" in labels:  # Prometheus keeps that name for the boundaries.
        labels["exported_le"] = labels.pop("le")
    count, finite = 0, (each for each in series.definition.boundaries if each < math.inf)
    for index, boundary in enumerate((*finite, math.inf)):
        count += series.counts.get(index, 0)
        limit = floatToGoString(boundary)  # type: ignore[no-untyped-call]
        family.add_sample(f"{family.name}_bucket", labels | {"le": limit}, count)
    family.add_sample(f"{family.name}_count", labels, count)
    family.add_sample(f"{family.name}_sum", labels, series.value)


def _identifier(text: str) -> str:
    return re.sub(r"^(?=\d|$)|\W", "_", text, flags=re.ASCII)


def exposition(taken: Snapshot | None, recorded: Sequence[Series] = ()) -> bytes:
    return generate_latest(_Collector(taken, recorded))
