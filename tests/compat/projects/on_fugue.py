"""Fugue: a transform of each group, on Ray Data."""

import pandas
import ray
from fugue import transform


def summed(group: pandas.DataFrame) -> pandas.DataFrame:
    return group.groupby("key", as_index=False).sum()


ray.init(num_cpus=2)
table = pandas.DataFrame({"key": [n % 3 for n in range(30)], "value": range(30)})
sums = transform(table, summed, schema="*", partition={"by": "key"}, engine="ray")
print("=>", sorted(sums.to_pandas().values.tolist()))
