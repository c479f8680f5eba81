"""`xgboost_ray.session`: in our workers, and in the installed package's own, as lightgbm_ray's."""

from __future__ import annotations

import sys
from typing import Any

from tidegate import train


def _installed_session() -> Any:
    module = sys.modules.get("xgboost_ray.session")
    return module and vars(module).get("_session")


def get_actor_rank() -> int:
    session = _installed_session()
    return int(session.get_actor_rank()) if session else train.worker_index()


def put_queue(item: Any) -> None:
    session = _installed_session()
    (session.put_queue if session else train.report)(item)
