"""Daft: a grouped sum over a function of the user's, on its Ray runner."""

import daft

daft.set_runner_ray()


@daft.func
def square(n: int) -> int:
    return n * n


numbers = daft.from_pydict({"n": list(range(3000)), "rest": [n % 3 for n in range(3000)]})
squares = numbers.into_partitions(3).with_column("square", square(daft.col("n")))
print("=>", squares.groupby("rest").agg(daft.col("square").sum()).sort("rest").to_pydict())
