"""Modin on Ray Core: it reads a CSV file in parts, and groups, joins and sorts it."""

import os
import tempfile

import numpy as np
import pandas

os.environ.update(MODIN_ENGINE="ray", MODIN_CPUS="2", MODIN_MEMORY=str(500 << 20))

import modin.pandas as modin


def analyse(library, path):
    frame = library.read_csv(path)
    means = frame.groupby("shop")["price"].mean().rename("usual").reset_index()
    joined = frame.merge(means, on="shop")
    dear = joined[joined["price"] > joined["usual"]].sort_values("price")
    return len(dear), round(dear["price"].apply(np.sqrt).sum(), 3), dear["shop"].head(3).tolist()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        columns = {"shop": rng.integers(0, 50, 300_000), "price": rng.random(300_000)}
        pandas.DataFrame(columns).to_csv(file.name, index=False)
        found = analyse(modin, file.name)
        print("=>", found, found == analyse(pandas, file.name))
