"""AutoGluon: the folds of a bagged model, fitted side by side."""

import tempfile

import ray
from autogluon.tabular import TabularPredictor
from sklearn.datasets import load_wine

wines = load_wine(as_frame=True).frame
with tempfile.TemporaryDirectory() as folder:
    fitted = TabularPredictor("target", path=folder, verbosity=0).fit(
        wines,
        hyperparameters={"GBM": {"num_boost_round": 20}},
        num_bag_folds=3,
        ag_args_ensemble={"fold_fitting_strategy": "parallel_local"},
    )
    print("=>", ray.is_initialized(), fitted.evaluate(wines)["accuracy"] > 0.9)
