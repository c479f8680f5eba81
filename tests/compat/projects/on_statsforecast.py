"""StatsForecast: a forecast for each series of a Ray dataset."""

import pandas
import ray
import ray.data
from statsforecast import StatsForecast
from statsforecast.models import Naive

ray.init(num_cpus=2)
rows = [(f"s{series}", day, float(series * day)) for series in range(3) for day in range(1, 9)]
history = ray.data.from_pandas(pandas.DataFrame(rows, columns=["unique_id", "ds", "y"]))
forecast = StatsForecast([Naive()], freq=1).forecast(df=history.repartition(2), h=1)
print("=>", sorted(forecast.to_pandas().values.tolist()))
