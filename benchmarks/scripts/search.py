"""A scikit-learn grid search through joblib."""

import joblib
from on import runtime
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

if __name__ == "__main__":
    x, y = load_digits(return_X_y=True)
    grid = {"C": [0.3, 1, 3, 10], "gamma": [0.0003, 0.001, 0.003]}
    with joblib.parallel_config(runtime.backend()):
        search = GridSearchCV(SVC(), grid, cv=3, n_jobs=2).fit(x, y)
    print(search.best_params_, round(search.best_score_, 6))
