"""Ray Data: files in and out, functions and an actor pool, and each kind of exchange."""

import os
import tempfile

import ray
import ray.data


class Scale:
    def __init__(self, factor, mark):
        self.factor, self.mark = factor, mark

    def __call__(self, batch):
        if not os.path.exists(self.mark):
            os.mkdir(self.mark)
            os._exit(1)
        return batch | {"value": batch["id"] * self.factor}


ray.init(num_cpus=4, include_dashboard=False)
context = ray.data.DataContext.get_current()
context.enable_progress_bars = False
context.default_hash_shuffle_parallelism = 2
with tempfile.TemporaryDirectory() as folder:
    rows = ray.data.range(1000, override_num_blocks=4).map(lambda row: row | {"key": row["id"] % 3})
    rows.write_parquet(f"{folder}/rows")
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = ray.data.read_parquet(f"{folder}/rows").filter(lambda row: row["id"] % 2)
    rows = rows.map_batches(Scale, fn_constructor_args=(10, f"{folder}/died"), compute=pool)
    rows = rows.materialize()
    print("=>", rows.count(), rows.sum("value"))

    rows.groupby("key").sum("value").write_csv(f"{folder}/sums")
    sums = ray.data.read_csv(f"{folder}/sums")
    print("=>", [tuple(row.values()) for row in sums.sort("key").take_all()])
    print("=>", sorted(row["id"] for row in rows.random_shuffle(seed=0).iter_rows())[-3:])
    joined = rows.join(sums, "inner", num_partitions=2, on=("key",))
    print("=>", sorted(sorted(row.items()) for row in joined.take_all())[0])
    try:
        rows.map(lambda row: 1 / 0).take(1)
    except Exception as error:
        print("=>", "ZeroDivisionError" in str(error))
