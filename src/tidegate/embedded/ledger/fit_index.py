"""Finds the first of many waiting things that fits, without a look at those that do not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tidegate.engine.specs import Demand

Item = TypeVar("Item")


class FitIndex(Generic[Item]):
    """A line of items whose demands name the same resources in the same order.

    It is a binary tree over their places in line, in which a node has the least amount of each
    resource below it. If that does not fit, nothing below does. So each operation takes time in
    proportion to the logarithm of the line's length, unless the amounts of two resources vary
    against each other.
    """

    def __init__(self) -> None:
        self._items: dict[int, Item] = {}
        self._places: dict[Item, int] = {}
        self._levels: list[dict[int, Demand]] = [{}]
        """From the leaves up. The parent of node n is n >> 1, and the top has at most two."""
        self._front = self._back = 0
        self.largest: Item | None = None
        """The largest to have come since the last of that name left."""

    def add(self, item: Item, demand: Demand, first: bool = False) -> None:
        if first:
            place = self._front = self._front - 1
        else:
            place, self._back = self._back, self._back + 1
        if self.largest is None or demand > self._levels[0][self._places[self.largest]]:
            self.largest = item
        self._items[place], self._places[item] = item, place
        self._set(place, demand)
        while len(top := self._levels[-1]) > 2:
            above: dict[int, Demand] = {}
            for node, least in top.items():
                above[node >> 1] = _least(least, above.get(node >> 1, least))
            self._levels.append(above)

    def remove(self, item: Item) -> None:
        place = self._places.pop(item)
        del self._items[place]
        if item is self.largest:
            self.largest = None
        if self._items:
            self._set(place, None)
        else:
            self._levels, self._front, self._back = [{}], 0, 0

    def _set(self, node: int, least: Demand | None) -> None:
        for level in self._levels:
            if least is None:
                del level[node]
            elif level.get(node) == least:
                return
            else:
                level[node] = least
            sibling = level.get(node ^ 1)
            if sibling is not None:
                least = sibling if least is None else _least(least, sibling)
            node >>= 1

    def fitting(self, fits: Callable[[Demand], bool]) -> Iterator[Item]:
        """Yield in order the items that fit. Whatever is smaller than one that fits must fit."""
        levels, top = self._levels, len(self._levels) - 1
        to_visit = [(top, node) for node in sorted(levels[top], reverse=True)]
        known_to_fit = None
        while to_visit:
            height, node = to_visit.pop()
            least = levels[height].get(node)
            if least is None or (least != known_to_fit and not fits(least)):
                continue
            known_to_fit = least
            if height:
                to_visit += (height - 1, 2 * node + 1), (height - 1, 2 * node)
            else:
                yield self._items[node]


def _least(one: Demand, other: Demand) -> Demand:
    return one if one == other else tuple(map(min, one, other))
