"""ray.util.collective: a broadcast and a sum among three actors, through Gloo."""

import ray
import torch
from ray.util import collective


@ray.remote
class Rank:
    def run(self, rank):
        collective.init_collective_group(3, rank, backend="gloo")
        first, total = torch.tensor([10.0 + rank]), torch.tensor([float(rank)])
        collective.broadcast(first, 0)
        collective.allreduce(total)
        return first.item(), total.item()


ray.init(num_cpus=2)
ranks = [Rank.remote() for _ in range(3)]
print("=>", ray.get([each.run.remote(rank) for rank, each in enumerate(ranks)]))
