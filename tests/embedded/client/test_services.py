import threading

import numpy as np
import pytest

import tidegate as tg
from tidegate.api.lifecycle import engine
from tidegate.embedded.ledger.members import key_values


def test_keys_are_shared_and_kept_apart_by_namespace(embedded):
    services = engine().services
    assert [services.put_key(b"a", b"key", value, False) for value in (b"1", b"2")] == [False, True]
    services.put_key(b"a", b"keys", b"3", True)
    services.put_key(b"b", b"key", b"4", True)
    assert tg.get(tg.remote(lambda: engine().services.get_key(b"a", b"key")).remote()) == b"1"
    assert services.list_keys(b"a", b"ke") == [b"key", b"keys"]
    assert [services.delete_keys(b"a", b"ke", is_prefix) for is_prefix in (False, True)] == [0, 2]
    assert [services.get_key(space, b"key") for space in (b"a", b"b")] == [None, b"4"]


def test_key_past_the_bound_is_refused_until_there_is_room(monkeypatch):
    from tidegate.embedded import wire
    from tidegate.embedded.ledger.base.outbox import Outbox

    monkeypatch.setattr(key_values, "MAX_BYTES", 1500)
    store, client = key_values.KeyValues(outbox := Outbox()), type("Client", (), {"number": 1})
    for key in (b"a", b"a", b"b"):
        store.on_put(client, wire.PutKey(1, b"", key, bytes(1000), True))
    store.on_delete(client, wire.DeleteKeys(1, b"", b"a", False))
    store.on_put(client, wire.PutKey(1, b"", b"b", bytes(1000), True))
    assert [bool(reply.error) for reply in outbox.take()[1]] == [False, False, True, False, False]


def test_object_is_freed_only_when_the_task_that_uses_it_has_ended(embedded, flag):
    release, freed, services = flag(), threading.Event(), engine().services
    ref = tg.put(np.zeros(100_000))
    (location,) = services.locate([ref])
    assert location.size_bytes == pytest.approx(800_000, rel=0.01)
    assert location.node_id == tg.get_runtime_context().get_node_id()
    services.when_freed(ref, freed.set)
    using = tg.remote(lambda _: release.wait()).remote(ref)
    del ref
    assert services.locate([using]) == [None]
    engine().head.sync()
    assert not freed.is_set()
    release.set()
    assert freed.wait(60)
