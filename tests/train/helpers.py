import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tidegate import train
from tidegate.train._data.discovery import discover
from tidegate.train._schema import join

BINARY = {"objective": "binary:logistic", "max_depth": 4}


def make_table(rows=4000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6)).astype(np.float32)
    colour = rng.choice(["red", "green", "blue"], rows)
    score = x[:, 0] * x[:, 1] + x[:, 2] + (colour == "red") + rng.normal(0, 0.3, rows)
    x[rng.random(x.shape) < 0.05] = np.nan
    columns = {f"x{i}": x[:, i] for i in range(6)}
    return pa.table({**columns, "colour": colour, "y": (score > 0.5).astype(int)})


def write_files(folder, table, count):
    folder.mkdir(exist_ok=True)
    size = -(-len(table) // count)
    for index in range(count):
        pq.write_table(table[index * size : (index + 1) * size], folder / f"part-{index}.parquet")
    return str(folder / "*.parquet")


def coded(source, label="y", **options):
    """Return the rows as a worker would hold them, by column, and the categories."""
    layout = discover(train.Dataset(source, label, **options), 1)
    block = join([block for _, block in layout.load(layout.shards(5))])
    columns = zip([*layout.schema.features, "y"], [*block.x.T, block.label], strict=True)
    return {n.lower(): str(c.tolist()) for n, c in columns}, list(layout.schema.categories.values())


def kinds(result):
    return [event.kind for event in result.events]


def same_model(first, second):
    return np.array_equal(*(train.predict(r.model, make_table(500, 1)) for r in (first, second)))
