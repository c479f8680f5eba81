"""swifter: a grouped `apply` of pandas."""

import pandas
import ray
import swifter  # noqa: F401

table = pandas.DataFrame({"key": [n % 4 for n in range(20_000)], "value": range(20_000)})
sums = table.swifter.progress_bar(False).groupby("key").apply(lambda group: group["value"].sum())
print("=>", ray.is_initialized(), sums.sort_index().tolist())
