"""A master, a worker with one CPU, a monitor, and two clients, of which one takes too much."""

import multiprocessing
import threading
import time

import parl
from parl.remote.client import disconnect
from parl.remote.exceptions import RemoteError
from parl.remote.master import Master
from parl.remote.monitor import ClusterMonitor
from parl.remote.worker import Worker
from parl.utils import get_free_tcp_port


@parl.remote_class(max_memory=350)
class Actor:
    def __init__(self):
        self.held = []

    def take(self, mib):
        self.held.append(b"x" * (mib << 20))
        time.sleep(20 if mib > 350 else 0)
        return len(self.held)


def counts():
    data = monitor.get_data()
    return [client["actor_num"] for client in data["clients"]], data["total_vacant_cpus"]


def second_client():
    parl.connect(address)
    actor = Actor()
    print(counts())
    try:
        actor.take(500)
    except RemoteError as error:
        print("max_memory of 350 MiB" in str(error), counts(), flush=True)


port = get_free_tcp_port()
address = f"localhost:{port}"
master = Master(port=port)
threading.Thread(target=master.run).start()
worker = Worker(address, 1)
threading.Thread(target=worker.run).start()
monitor = ClusterMonitor(address)
print(len(monitor.data["workers"]), monitor.data["total_cpus"])

parl.connect(address)
actor = Actor()
print(actor.take(100), counts())
del actor
print(counts(), flush=True)

child = multiprocessing.get_context("fork").Process(target=second_client)
child.start()
child.join()
print(child.exitcode, Actor().take(1))
disconnect()
worker.exit()
master.exit()
