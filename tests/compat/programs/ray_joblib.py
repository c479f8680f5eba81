"""A grid search of scikit-learn's through joblib's back end for Ray."""

import os

import joblib
import ray
from ray.util.joblib import register_ray
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

ray.init(num_cpus=2, include_dashboard=False)
register_ray()
with joblib.parallel_backend("ray"):
    search = GridSearchCV(SVC(), {"C": [0.1, 10], "gamma": [1e-4, 1e-3]}, cv=3, n_jobs=-1)
    search.fit(*load_digits(return_X_y=True))
    pids = joblib.Parallel(n_jobs=2)(joblib.delayed(os.getpid)() for _ in range(20))
print("=>", search.best_params_, round(search.best_score_, 4), os.getpid() in pids)
