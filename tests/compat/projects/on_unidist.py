"""unidist: its tasks and actors, on the Ray back end."""

import unidist
from unidist.config import Backend, CpuCount

Backend.put("ray")
CpuCount.put(2)
unidist.init()


@unidist.remote
class Sum:
    total = 0

    def add(self, value):
        self.total += value
        return self.total


square, running = unidist.remote(lambda x: x * x), Sum.remote()
print("=>", unidist.get([running.add.remote(square.remote(x)) for x in range(5)]))
