"""What tidegate keeps in the key-value store of Ray's head, by topic."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from ray.experimental.internal_kv import internal_kv_get_gcs_client

Topic = Literal[
    "kill_reason",
    "kill",
    "usage",
    "training",
    "program",
    "dropped",
    "mail",
    "metrics",
    "map",
    "items",
    "failed_items",
    "profile",
]
"""Why a task or actor was stopped, by its id; each `Kill`, by its time; each node's `Usage`; the
progress of each training job; how each program ended; the `Drop` of a running generator, by its
task's id; letters to drivers, by job and time; what each job has recorded in its metrics;
each job's profile; and the three of `introspection/maps.py`."""

_NAMESPACE = b"tidegate/2"
"""Has the version of the values' formats, since a Ray cluster can outlive an upgrade."""
_TIMEOUT_S = 2.0


class Kill(msgspec.Struct, array_like=True):
    reason: bytes
    keys: list[str]
    """Those under which the reason was put."""


class Usage(msgspec.Struct, array_like=True):
    at: float
    actors: dict[str, tuple[int, int | None]]
    """By id, the bytes that each limited actor uses, and its limit."""


class Drop(msgspec.Struct, array_like=True):
    at: float
    stops: bool


def excuse_key(task_id: str) -> str:
    """A kill's reason is under this key too, if others' leftovers may be to blame."""
    return f"{task_id}/excused"


def timeout_key(task_id: str) -> str:
    """A kill's reason is under this key too, if the task's time was up."""
    return f"{task_id}/timed-out"


class KeyValueStore:
    def __init__(self, client: Any = None) -> None:
        self._client = client or internal_kv_get_gcs_client()

    def put(self, topic: Topic, key: str, value: bytes) -> None:
        self._client.internal_kv_put(f"{topic}/{key}".encode(), value, True, _NAMESPACE, _TIMEOUT_S)

    def delete(self, topic: Topic, key: str) -> None:
        self._client.internal_kv_del(f"{topic}/{key}".encode(), False, _NAMESPACE, _TIMEOUT_S)

    def delete_older(self, topic: Topic, kind: type[Usage | Drop], age_s: float) -> None:
        """A process that is killed cannot take away what it wrote."""
        for key, value in self.read(topic).items():
            if msgspec.msgpack.decode(value, type=kind).at < time.time() - age_s:
                self.delete(topic, key)

    def keys(self, topic: Topic, prefix: str = "") -> list[str]:
        found = self._client.internal_kv_keys(f"{topic}/{prefix}".encode(), _NAMESPACE, _TIMEOUT_S)
        return sorted(key.decode().partition("/")[2] for key in found)

    def read(self, topic: Topic, keys: Sequence[str] | None = None) -> dict[str, bytes]:
        """Return the values of those `keys` that exist, or of all."""
        full = [f"{topic}/{key}".encode() for key in (self.keys(topic) if keys is None else keys)]
        found = self._client.internal_kv_multi_get(full, _NAMESPACE, _TIMEOUT_S) if full else {}
        return {key.decode().partition("/")[2]: value for key, value in found.items()}


def kill_reasons(ids: Sequence[str]) -> dict[str, str]:
    """Return why each of these tasks and actors was stopped, for those that were."""
    try:
        found = KeyValueStore().read("kill_reason", ids)
    except Exception:  # Ray's head is out of reach. The caller has Ray's own error to go by.
        return {}
    return {key: value.decode() for key, value in found.items()}
