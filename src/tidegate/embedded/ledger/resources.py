"""Resource arithmetic for a node, or for a bundle carved out of one."""

from __future__ import annotations

from collections.abc import Iterable

from tidegate.debugging.wording import amounts
from tidegate.engine.specs import UNIT, Demand, Selector, parse_condition, to_amounts

GpuShares = tuple[tuple[int, int], ...]
"""Amounts by the index of a node's GPU."""


class Resources:
    """Amounts that can be taken and given back. A fraction of a GPU never spans two devices."""

    __slots__ = ("free", "free_gpus", "total", "total_gpus")

    def __init__(self, total: Demand, gpus: GpuShares | None = None) -> None:
        self.total = dict(total)
        self.free = dict(total)
        whole = ((index, UNIT) for index in range(self.total.get("GPU", 0) // UNIT))
        self.total_gpus = dict(whole if gpus is None else gpus)
        self.free_gpus = dict(self.total_gpus)

    def copy(self) -> Resources:
        twin = Resources.__new__(Resources)
        twin.total, twin.total_gpus = self.total, self.total_gpus
        twin.free, twin.free_gpus = dict(self.free), dict(self.free_gpus)
        return twin

    def emptied(self) -> Resources:
        """Return a copy of which nothing is taken."""
        return Resources(tuple(self.total.items()), tuple(self.total_gpus.items()))

    def could_fit(self, demand: Demand) -> bool:
        total = self.total
        return all(total.get(name, 0) >= amount for name, amount in demand)

    def fits(self, demand: Demand) -> bool:
        free = self.free
        for name, amount in demand:
            if free.get(name, 0) < amount or (name == "GPU" and not self._pick_gpus(amount)):
                return False
        return True

    def take(self, demand: Demand) -> GpuShares:
        shares: GpuShares = ()
        for name, amount in demand:
            self.free[name] -= amount
            if name == "GPU":
                shares = self._pick_gpus(amount)
                for index, share in shares:
                    self.free_gpus[index] -= share
        return shares

    def give(self, demand: Demand, shares: GpuShares = ()) -> None:
        for name, amount in demand:
            self.free[name] += amount
        for index, share in shares:
            self.free_gpus[index] += share

    def _pick_gpus(self, amount: int) -> GpuShares:
        if amount < UNIT:  # The fullest device that fits, so that whole ones stay whole.
            fitting = [(free, index) for index, free in self.free_gpus.items() if free >= amount]
            return ((min(fitting)[1], amount),) if fitting else ()
        whole = [(index, UNIT) for index, free in self.free_gpus.items() if free == UNIT]
        count = amount // UNIT
        return tuple(whole[:count]) if len(whole) >= count else ()


def add_up(demands: Iterable[Demand]) -> Demand:
    total: dict[str, int] = {}
    for demand in demands:
        for name, amount in demand:
            total[name] = total.get(name, 0) + amount
    return tuple(sorted(total.items()))


_COMMON_AMOUNTS = frozenset(
    [*range(0, UNIT, UNIT // 10), *range(0, UNIT, UNIT // 4), *range(0, 9 * UNIT, UNIT)]
)


def outline(demand: Demand) -> Demand:
    """Return a demand with 0 for memory and for each uncommon amount. There are few outlines."""
    return tuple(
        (name, amount if amount in _COMMON_AMOUNTS and name != "memory" else 0)
        for name, amount in demand
    )


def memory_of(demand: Demand) -> int:
    return dict(demand).get("memory", 0)


def with_memory(demand: Demand, size_bytes: int) -> Demand:
    """Return a demand that has memory, with another amount of it."""
    return tuple((name, size_bytes if name == "memory" else amount) for name, amount in demand)


def describe(demand: Demand) -> str:
    return amounts(to_amounts(demand))


def matches(selector: Selector, labels: dict[str, str]) -> bool:
    for key, condition in selector:
        is_negated, values = parse_condition(condition)
        if (key in labels and (values is None or labels[key] in values)) == is_negated:
            return False
    return True
