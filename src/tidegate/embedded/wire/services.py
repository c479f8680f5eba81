"""Requests for what libraries need beyond tasks, actors and objects."""

from tidegate.embedded.wire.base import Request


class PutKey(Request):
    """Answered with whether the key was there before."""

    namespace: bytes
    key: bytes
    value: bytes
    overwrite: bool


class GetKey(Request):
    namespace: bytes
    key: bytes


class DeleteKeys(Request):
    """Answered with how many there were."""

    namespace: bytes
    key: bytes
    is_prefix: bool


class ListKeys(Request):
    namespace: bytes
    prefix: bytes


class AwaitFree(Request):
    """Answered once nothing refers to the object."""

    id: int
