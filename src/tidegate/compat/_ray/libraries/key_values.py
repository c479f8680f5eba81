"""The part of Ray's `GcsClient` that `internal_kv` calls, on the engine's key-value store."""

from __future__ import annotations

from tidegate.compat._ray.libraries.connection import embedded


class _Client:
    def internal_kv_put(
        self, key: bytes, value: bytes, overwrite: bool = False, namespace: bytes | None = None
    ) -> int:
        """Return how many keys were added."""
        return int(not embedded().services.put_key(namespace or b"", key, value, overwrite))

    def internal_kv_get(self, key: bytes, namespace: bytes | None = None) -> bytes | None:
        return embedded().services.get_key(namespace or b"", key)

    def internal_kv_exists(self, key: bytes, namespace: bytes | None = None) -> bool:
        return key in self.internal_kv_keys(key, namespace)

    def internal_kv_del(
        self, key: bytes, del_by_prefix: bool, namespace: bytes | None = None
    ) -> int:
        return embedded().services.delete_keys(namespace or b"", key, del_by_prefix)

    def internal_kv_keys(self, prefix: bytes, namespace: bytes | None = None) -> list[bytes]:
        return embedded().services.list_keys(namespace or b"", prefix)


client = _Client()
