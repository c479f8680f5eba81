"""Takes waits out of Train's controller."""

from __future__ import annotations

import functools
from typing import Any

from tidegate.compat._ray.libraries import cluster

_POLL_EVERY_S = 0.1


def poll_often(module: Any) -> None:
    """The controller takes one report from each worker at each poll, and `report` waits for that.
    So at Ray's pace an epoch takes 2 s at least, as does noticing a death or the end."""
    module.DEFAULT_HEALTH_CHECK_INTERVAL_S = _POLL_EVERY_S


def stop_cleaner_at_once(module: Any) -> None:
    """Each run ends by waiting up to a second for a thread that is blocked on a queue of groups."""
    cleaner = module.PlacementGroupCleaner
    stop = cleaner.stop

    @functools.wraps(stop)
    def wake_and_stop(self: Any) -> Any:
        if hasattr(self, "_pg_queue"):
            self._stop_event.set()
            self._pg_queue.put(module.PlacementGroup.empty())
        return stop(self)

    cleaner.stop = wake_and_stop


def leave_out_lost_nodes(module: Any) -> None:
    """Train restarts by reservations that are up to 20 s old. It would ask for workers on the lost
    node too, and wait 60 s for them."""
    policy = module.ElasticScalingPolicy
    if (reserved := getattr(policy, "_get_reserved_resources", None)) is None:
        return  # Older versions do not say on which node a reservation is.

    @functools.wraps(reserved)
    def on_live_nodes(self: Any) -> Any:
        found, live = reserved(self), cluster.total_resources_per_node()
        if not isinstance(found, dict):
            return found
        return {node_id: amounts for node_id, amounts in found.items() if node_id in live}

    policy._get_reserved_resources = on_live_nodes
