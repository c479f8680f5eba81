"""64 pandas jobs, with pandas imported at the top."""

import numpy as np
import pandas as pd
from on import runtime


def job(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"shop": rng.integers(0, 500, 300_000), "sale": rng.random(300_000)})
    by_shop = frame.sort_values("sale").groupby("shop").sale.agg(["mean", "median"])
    return float(by_shop.sum().sum())


if __name__ == "__main__":
    print(round(sum(runtime.each(job, range(64))), 4))
