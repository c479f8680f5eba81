"""lightgbm_ray, which stands on the installed xgboost_ray's private names."""

import ray
from lightgbm_ray import RayDMatrix, RayParams, predict, train
from sklearn.datasets import make_classification

ray.init(num_cpus=4)
rows, labels = make_classification(1000, class_sep=2, random_state=0)
actors = RayParams(num_actors=2, cpus_per_actor=2)
matrix = RayDMatrix(rows, labels)
model = train({"objective": "binary"}, matrix, num_boost_round=10, ray_params=actors)
predicted = predict(model, RayDMatrix(rows), ray_params=actors)
print("=>", abs(predicted - model.booster_.predict(rows)).max() < 1e-6)
print("=>", ((predicted > 0.5) == labels).mean() > 0.9)
