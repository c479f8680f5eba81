import os
import threading

import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.util import state

pytestmark = pytest.mark.one_session


def test_actor_pool_can_give_up_on_a_late_result(flag):
    release = flag()
    pool = tg.util.ActorPool([tg.remote(type("Any", (), {})).remote()])
    for step in (release.wait, lambda: "second"):
        pool.submit(lambda actor, step: actor.__ray_call__.remote(lambda _: step()), step)
    with pytest.raises(OSError, match="No result came"):
        pool.get_next(timeout=0.05, ignore_if_timedout=True)
    release.set()
    assert (pool.get_next(), pool.has_next()) == ("second", False)


def test_registered_serializer_is_used_until_it_is_taken_back():
    class Guarded:
        def __init__(self, value):
            self.value, self.lock = value, threading.Lock()

    tg.util.register_serializer(Guarded, serializer=lambda g: g.value, deserializer=str)
    try:
        assert tg.get(tg.put([Guarded(3)])) == ["3"]
    finally:
        tg.util.deregister_serializer(Guarded)
    with pytest.raises(TypeError, match=r"value\.lock is a _thread\.lock"):
        tg.put(Guarded(3))


def test_state_lists_can_be_filtered():
    actor = tg.remote(type("Listed", (), {})).options(name="listed").remote()
    group, ref = tg.util.placement_group([{"CPU": 64}]), tg.put(bytes(200_000))
    tg.get([actor.__ray_ready__.remote(), tg.remote(name="probe-7")(lambda: 1).remote()])
    (row,) = eventually(
        lambda: state.list_actors(filters=[("name", "=", "listed"), ("state", "=", "alive")])
    )
    assert (row.class_name, row["actor_id"]) == ("Listed", actor._actor_id.hex())
    assert row.pid in [worker.pid for worker in state.list_workers(limit=1000)]
    eventually(
        lambda: state.list_tasks(filters=[("name", "=", "probe-7"), ("state", "=", "FINISHED")])
    )
    assert state.get_placement_group(group.id).state == "PENDING"
    assert state.list_objects(filters=[("object_id", "=", ref.hex())])[0].object_size >= 200_000
    assert state.get_job(tg.get_runtime_context().get_job_id()).driver_info.pid == str(os.getpid())
    assert state.list_nodes()[0].node_ip == tg.util.get_node_ip_address()
    with pytest.raises(ValueError, match="Did you mean 'state'"):
        state.list_nodes(filters=[("stat", "=", "ALIVE")])
    tg.util.remove_placement_group(group)
