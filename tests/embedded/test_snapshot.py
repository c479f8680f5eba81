import os

import tidegate as tg
from tidegate.engine import current


def test_snapshot_describes_clients_tasks_and_actors(embedded, flag):
    started, never = flag(), flag()
    tg.get(tg.remote(name="quick")(lambda: 1).remote())
    actor = tg.remote(max_memory="1GB")(type("Idle", (), {})).remote()
    tg.get(actor.__ray_ready__.remote())
    slow = tg.remote(num_cpus=2, name="slow")(lambda *_: (started.set(), never.wait()))
    refs = [slow.remote(), slow.remote()]
    refs.append(slow.remote(refs[0]))
    started.wait()
    seen = current.engine.snapshot(["clients", "tasks", "actors", "history", "demand", "usage"])
    assert [(client.pid, client.actors) for client in seen.clients] == [(os.getpid(), 1)]
    assert [task.state for task in seen.tasks] == ["RUNNING", "QUEUED", "WAITING_FOR_ARGUMENTS"]
    assert [task.task_id for task in seen.tasks] == [ref.hex() for ref in refs]
    assert [task.name for task in seen.history] == ["Idle.__ray_ready__", "quick"]
    assert [(row.bundles, row.count) for row in seen.demand] == [([{"CPU": 2}], 1)]
    assert 0 < seen.actors[0].memory_bytes < seen.actors[0].max_memory_bytes == 10**9
