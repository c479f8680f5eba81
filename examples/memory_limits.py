"""A runaway actor is stopped at its limit, and ten times the store's size passes through it."""

import time

import tidegate


@tidegate.remote(max_memory="350MB", max_restarts=1)
class Simulation:
    def run(self, megabytes):
        state = b"x" * (megabytes * 1_000_000)
        time.sleep(1)
        return f"ran with {len(state) // 1_000_000} MB"


tidegate.init(object_store_memory="50MB")
simulation = Simulation.remote()
try:
    tidegate.get(simulation.run.remote(500))
except tidegate.exceptions.OutOfMemoryError as error:
    print(error)
print("After its restart, it", tidegate.get(simulation.run.remote(100)))

frames = [tidegate.put(bytes([number]) * 20_000_000) for number in range(25)]
print(str(tidegate.memory_summary()).splitlines()[-1])
print("Read back:", [tidegate.get(frame)[0] for frame in frames])
