"""Tune's trials: whether this process runs one, and how they give way when memory is short."""

from __future__ import annotations

import os
import sys

from tidegate.embedded.client import failures
from tidegate.embedded.client.engine import preemptible_bases

_RESTORE_RETRIES = "TUNE_RESTORE_RETRY_NUM"


def is_in_trial() -> bool:
    sessions = sys.modules.get("ray.tune.trainable.trainable_fn_utils")
    return sessions is not None and bool(sessions._in_tune_session())


def make_preemptible() -> None:
    preemptible_bases.add("ray.tune.trainable.trainable.Trainable")
    failures.on_preemption.append(_allow_another_restore)


def _allow_another_restore() -> None:
    """Tune forgives a preemption, except in a restore. There it forgives as many errors of any
    kind as this variable says, which it reads just after it has been given the error."""
    os.environ[_RESTORE_RETRIES] = str(int(os.environ.get(_RESTORE_RETRIES, 0)) + 1)
