"""Finds a node for each bundle of a placement group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tidegate.embedded.ledger.resources import GpuShares, Resources, add_up, matches
from tidegate.engine.specs import Demand, GroupSpec, Selector, Strategy

_MAX_BACKTRACKS = 20_000
"""Packing is NP-hard, and the head must not stall. Real groups need a few dozen at most."""


def pack(
    bundles: Sequence[Demand], strategy: Strategy, bins: Sequence[Resources], used: Sequence[int]
) -> list[int] | None:
    """Return the index of a bin for each bundle, or None if they do not all fit.

    `used` counts the group's bundles that each bin has already. The bins are left unchanged.
    Bundles must be taken from them in `taking_order`, for fractions of GPUs to fit as planned.
    """
    if strategy == "STRICT_SPREAD":
        return _match(bundles, bins, used)
    total = add_up(bundles)
    if strategy != "SPREAD":
        for index in sorted(range(len(bins)), key=lambda index: -used[index]):
            if _holds_all(bins[index], bundles, total):
                return [index] * len(bundles)
    enough = all(sum(room.free.get(name, 0) for room in bins) >= need for name, need in total)
    if strategy == "STRICT_PACK" or not enough:
        return None
    return _search(bundles, [room.copy() for room in bins], list(used), strategy == "SPREAD")


def pack_by_label(
    spec: GroupSpec,
    wanted: Sequence[tuple[Demand, Selector]],
    bins: Sequence[tuple[Resources, dict[str, str]]],
    used: Sequence[int],
) -> list[int] | None:
    """`pack`, with each selector as a resource that only the bins which meet it have."""
    marks = {selector: f"\0{index}" for index, (_, selector) in enumerate(wanted)}
    bundles = [(*bundle, (marks[selector], 1)) for bundle, selector in wanted]
    values: list[str | None] = [None]
    if key := spec.shared_label:
        homes = [each for each, count in zip(bins, used, strict=True) if count] or bins
        values = list(dict.fromkeys(labels[key] for _, labels in homes if key in labels))
    for value in values:
        rooms = [room.copy() for room, _ in bins]
        for room, (_, labels) in zip(rooms, bins, strict=True):
            if value is None or labels.get(key) == value:
                met = (mark for selector, mark in marks.items() if matches(selector, labels))
                room.free.update(dict.fromkeys(met, len(bundles)))
        if (chosen := pack(bundles, spec.strategy, rooms, used)) is not None:
            return chosen
    return None


def taking_order(bundles: Sequence[Demand]) -> list[int]:
    """Return the bundles' indexes, hardest to place first, with equal ones together."""

    def weight(index: int) -> tuple[object, ...]:
        amounts = dict(bundles[index])
        return amounts.get("GPU", 0), len(amounts), amounts.get("CPU", 0), bundles[index]

    return sorted(range(len(bundles)), key=weight, reverse=True)


def _holds_all(room: Resources, bundles: Sequence[Demand], total: Demand) -> bool:
    if any(room.free.get(name, 0) < need for name, need in total):
        return False
    if all(name != "GPU" for name, _ in total):
        return True
    return _search(bundles, [room.copy()], [0], spread=False) is not None


def _match(
    bundles: Sequence[Demand], bins: Sequence[Resources], used: Sequence[int]
) -> list[int] | None:
    """Give each bundle a bin of its own, moving earlier ones aside where that makes room."""
    if len(bundles) > len(bins):
        return None
    options = {
        bundle: [i for i, room in enumerate(bins) if not used[i] and room.fits(bundle)]
        for bundle in set(bundles)
    }
    holder: dict[int, int] = {}
    chosen = [-1] * len(bundles)
    for start in range(len(bundles)):
        reached_from: dict[int, int] = {}
        frontier, free_bin = [start], None
        for bundle in frontier:  # The list grows as we walk it.
            fresh = [i for i in options[bundles[bundle]] if i not in reached_from]
            reached_from.update(dict.fromkeys(fresh, bundle))
            free_bin = next((i for i in fresh if i not in holder), None)
            if free_bin is not None:
                break
            frontier += [holder[i] for i in fresh]
        if free_bin is None:
            return None
        while free_bin >= 0:
            bundle = holder[free_bin] = reached_from[free_bin]
            chosen[bundle], free_bin = free_bin, chosen[bundle]
    return chosen


def _search(
    bundles: Sequence[Demand], bins: list[Resources], used: list[int], spread: bool
) -> list[int] | None:
    """Try the bins in the strategy's order of liking, and go back where that leads nowhere."""
    order = taking_order(bundles)
    dead_ends: set[object] = set()

    def look(room: Resources) -> tuple[object, ...]:
        return tuple(sorted(room.free.items())), tuple(sorted(room.free_gpus.values()))

    def state() -> object:
        return len(placed), tuple(sorted(map(look, bins)))

    def choices(bundle: Demand) -> Iterator[int]:
        if dead_ends and state() in dead_ends:
            return
        tried = set()
        for index in sorted(range(len(bins)), key=lambda i: used[i] if spread else -used[i]):
            if bins[index].fits(bundle) and look(bins[index]) not in tried:
                tried.add(look(bins[index]))
                yield index

    placed: list[tuple[int, GpuShares]] = []
    trail: list[Iterator[int]] = []
    backtracks = 0
    while len(placed) < len(order):
        bundle = bundles[order[len(placed)]]
        if len(trail) == len(placed):
            trail.append(choices(bundle))
        index = next(trail[-1], None)
        if index is not None:
            placed.append((index, bins[index].take(bundle)))
            used[index] += 1
            continue
        backtracks += 1
        if not placed or backtracks > _MAX_BACKTRACKS:
            return None
        dead_ends.add(state())
        trail.pop()
        index, shares = placed.pop()
        bins[index].give(bundles[order[len(placed)]], shares)
        used[index] -= 1
    return [index for _, (index, _) in sorted(zip(order, placed, strict=True))]
