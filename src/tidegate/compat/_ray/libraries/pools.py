"""Data's actor pools, which shrink when they do not fit a node's memory.

A preempted actor restarts only when one of its like has ended. Data gives it no new batches
meanwhile, and lets the others go once its input is used up. Then the actor does the batches it had.
"""

from __future__ import annotations

import functools
from typing import Any

from tidegate.embedded.client.engine import preemptible_bases


def make_preemptible(module: Any) -> None:
    start = module.ActorPoolMapOperator.start

    @functools.wraps(start)
    def start_preemptible(operator: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        cls = getattr(operator, "_map_worker_cls", module._MapWorker)
        name = f"{cls.__module__}.{cls.__name__}"
        # In order, all later batches would wait for a preempted actor's, and it for them.
        can_wait = (
            not options.preserve_order and operator._ray_remote_args.get("max_restarts") == -1
        )
        (preemptible_bases.add if can_wait else preemptible_bases.discard)(name)
        return start(operator, options, *args, **kwargs)

    module.ActorPoolMapOperator.start = start_preemptible
