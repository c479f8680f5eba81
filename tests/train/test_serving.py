"""A saved model's own `predict`, in a process without tidegate, equals `train.predict`."""

import pickle
import subprocess
import sys
import warnings

import lightgbm
import numpy as np
import pandas as pd
import polars
import pytest
import scipy.sparse
import xgboost

from tests.train import direct
from tidegate import train
from tidegate.exceptions import TidegateWarning

pytestmark = pytest.mark.usefixtures("shared")
both = pytest.mark.parametrize("library", ["xgboost", "lightgbm"])

SERVER = """
import pickle, sys
sys.modules["tidegate"] = sys.modules["sklearn"] = None
import numpy as np
library = __import__(sys.argv[1])
for path, frame, expected in pickle.load(open("requests", "rb")):
    model = library.Booster(model_file=path)
    if sys.argv[1] == "lightgbm":
        found = [model.predict(frame)]
    else:
        # With a DMatrix, a frame may have its only categories as plain numbers; in place not.
        is_bare = path.endswith("2.json") and "category" not in str(frame.dtypes)
        found = [] if is_bare else [model.inplace_predict(frame)]
        if "[" not in "".join(getattr(frame, "columns", "")):  # DMatrix refuses those.
            found.append(model.predict(library.DMatrix(frame, enable_categorical=True)))
    for each in found:
        np.testing.assert_array_equal(each, expected, path)
print("served")
"""


def customers():
    rng = np.random.default_rng(0)
    plan, zone, store = (rng.integers(0, 3, 900) for _ in range(3))
    frame = pd.DataFrame(
        {
            "monthly fee": rng.random(900).round(3),
            "serial": 2**30 + rng.integers(0, 40, 900),
            "plan": pd.Categorical.from_codes(plan, ["pro", "free", "basic", "never sold"]),
            "zone": pd.Categorical.from_codes(zone, np.int32([30, -10, 20])),
            "store": np.array([5, 70, 12])[store],
        }
    )
    effects = np.array([0, 9, 3])
    y = (
        effects[plan]
        + 2 * effects[zone]
        - effects[store]
        + frame["serial"] % 4
        + frame["monthly fee"]
    )
    return frame, y.to_numpy()


@both
def test_saved_model_predicts_the_users_frames_by_itself(library, tmp_path):
    frame, y = customers()
    frame.loc[::50, "plan"] = None
    lacking = frame.query("plan != 'pro' and zone != 30").astype({"plan": object})
    lacking = lacking.assign(
        plan=pd.Categorical(lacking["plan"]), zone=lacking["zone"].cat.remove_unused_categories()
    )
    reordered = frame.assign(
        plan=frame["plan"].cat.reorder_categories(["never sold", "basic", "pro", "free"])
    )
    unseen = frame.assign(store=np.arange(900) % 90, plan=frame["plan"].fillna("never sold"))
    brackets = frame.rename(columns={"monthly fee": "fee [EUR] <net>", "serial": "fee _EUR_ _net>"})
    numbers = frame[["monthly fee", "store"]]
    frame.drop(columns="zone").to_csv(tmp_path / "rows.csv", index=False)
    read = pd.read_csv(tmp_path / "rows.csv", dtype={"plan": "category"})
    jobs = [
        (frame, "store", [frame, lacking, reordered, unseen]),
        (brackets, "store", [brackets]),
        (
            numbers,
            "store",
            [numbers, *[numbers[1:3].astype({"store": "category"})] * (library == "xgboost")],
        ),
        (numbers.to_numpy(), "f1", [numbers.to_numpy()]),
        (tmp_path / "rows.csv", "store", [read]),
    ]
    requests = []
    for number, (source, categorical, batches) in enumerate(jobs):
        data = train.Dataset(source, y, categorical=[categorical])
        model = direct.fit({"eta": 0.5}, data, 8, library=library, workers=2).model
        if number == 0:
            model = direct.fit({"eta": 0.5}, data, 4, library=library, start_from=model).model
            assert np.abs(train.predict(model, frame) - y).mean() < 1.5
        model.save_model(path := str(tmp_path / f"{number}.{'ubj' if number % 2 else 'json'}"))
        requests += [(path, batch, train.predict(model, batch)) for batch in batches]
    (tmp_path / "requests").write_bytes(pickle.dumps(requests))
    done = subprocess.run(
        [sys.executable, "-c", SERVER, library], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.endswith("served\n"), done.stderr


@both
def test_large_ids_stay_apart_and_the_user_hears_how_to_serve_them(library):
    frame = pd.DataFrame({"id": 2**60 + np.arange(900) % 3})
    y = 10.0 * (np.arange(900) % 3)
    with pytest.warns(TidegateWarning, match="type 'category'"):
        model = direct.fit(
            {"eta": 0.9}, train.Dataset(frame, y, categorical=["id"]), 5, library=library
        ).model
    np.testing.assert_allclose(train.predict(model, frame), y, atol=0.01)
    own = model.inplace_predict if library == "xgboost" else model.predict
    np.testing.assert_allclose(own(frame[1:3].astype("category")), y[1:3], atol=0.01)


def test_lightgbm_splits_ordered_categories_as_numbers():
    rng = np.random.default_rng(0)
    level = rng.integers(0, 40, 400)
    names = [f"level {number}" for number in range(40)]
    frame = pd.DataFrame({"level": pd.Categorical.from_codes(level, names, ordered=True)})
    y = level + rng.normal(size=400)
    plain = lightgbm.train({"verbosity": -1, "n_jobs": 1}, lightgbm.Dataset(frame, y), 5)
    parts = [frame[:9].apply(lambda column: column.cat.remove_unused_categories()), frame[9:]]
    model = direct.fit({}, train.Dataset(parts, y), 5, library="lightgbm").model
    np.testing.assert_allclose(train.predict(model, frame.astype(str)), plain.predict(frame))
    np.testing.assert_allclose(model.predict(parts[0]), plain.predict(parts[0]))
    unordered = [
        train.Dataset(frame, y, categorical=["level"]),
        train.Dataset(polars.from_pandas(frame).cast(polars.Enum(names)), y),
    ]
    for data in unordered:
        model = direct.fit({"min_data_per_group": 5}, data, 1, library="lightgbm").model
        assert set(model.trees_to_dataframe()["decision_type"].dropna()) == {"=="}


@pytest.mark.filterwarnings("ignore:The categories of")
def test_unsigned_ids_and_sparse_types_give_the_model_of_plain_ones():
    y = 10.0 * (np.arange(90) % 3)
    for source, options in [
        (pd.DataFrame({"id": np.uint64(y) + np.uint64(2**40)}), {"categorical": ["id"]}),
        (pd.DataFrame({"id": np.uint64(y) + np.uint64(2**63)}), {"categorical": ["id"]}),
        (pd.DataFrame({"x": pd.arrays.SparseArray(y, fill_value=0.0)}), {}),
        (scipy.sparse.coo_array(y[:, None]), {}),
    ]:
        model = direct.fit({"eta": 1}, train.Dataset(source, y, **options), 3).model
        np.testing.assert_allclose(train.predict(model, source), y, atol=0.01)


def test_categories_that_are_dates_are_warned_about():
    frame = pd.DataFrame({"day": pd.Categorical(pd.date_range("2020", periods=3).repeat(30))})
    with pytest.warns(TidegateWarning, match="'day' are dates or times"):
        direct.fit({}, train.Dataset(frame, np.arange(90)), 1, library="lightgbm")


def test_categories_that_are_not_ascii_are_served_or_warned_about():
    frame = pd.DataFrame({"town": pd.Categorical(["上海", "北京", "深圳"] * 50)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = direct.fit({"eta": 1}, train.Dataset(frame, np.arange(150) % 3), 3).model
    batch = pd.DataFrame({"town": pd.Categorical(["深圳", "北京"])})
    np.testing.assert_allclose(train.predict(model, batch), [2, 1], atol=0.01)
    try:
        is_right = np.allclose(model.inplace_predict(batch), [2, 1], atol=0.01)
    except ValueError:
        is_right = False
    assert is_right != any("not ASCII" in str(each.message) for each in caught)


@both
def test_contributions_are_the_librarys_own(library):
    frame, y = customers()
    classes = {
        "objective": "multi:softprob" if library == "xgboost" else "multiclass",
        "num_class": 3,
    }
    sparse = scipy.sparse.random(900, 4, 0.5, "csr", random_state=0)
    for x, params, label, shape in (
        (frame, {}, y, (900, 6)),
        (frame, classes, y.astype(int) % 3, (900, 3, 6)),
        (sparse, classes, y.astype(int) % 3, (900, 3, 5)),
    ):
        model = direct.fit(params, train.Dataset(x, label), 3, library=library).model
        shares = train.predict(model, x, contributions=True, workers=2)
        assert shares.shape == shape
        np.testing.assert_allclose(shares.sum(-1), train.predict(model, x, margin=True), atol=1e-4)
        if isinstance(model, lightgbm.Booster):
            own = model.predict(x.toarray() if x is sparse else x, pred_contrib=True)
        else:
            own = model.predict(xgboost.DMatrix(x, enable_categorical=True), pred_contribs=True)
        np.testing.assert_allclose(shares, own.reshape(shape), atol=1e-6)


@both
@pytest.mark.parametrize("how", [{}, {"margin": True}, {"contributions": True}])
def test_few_rows_in_the_caller_give_what_they_give_among_many_in_tasks(library, how):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"plan": rng.choice(["a", "b", "c"], 1500), "age": rng.random(1500)})
    label = (frame["plan"] == "b") + frame["age"]
    model = train.fit({}, train.Dataset(frame, label), 5, library=library).model
    many, few = (train.predict(model, rows, **how) for rows in (frame, frame[:9][["age", "plan"]]))
    np.testing.assert_array_equal(few, many[:9])
    assert few.dtype == many.dtype


@pytest.mark.parametrize("rows", [9, 1500])
def test_linear_model_predicts_as_by_itself(rows):
    x = np.random.default_rng(2).random((rows, 3))
    model = xgboost.train({"booster": "gblinear", "nthread": 1}, xgboost.DMatrix(x, x[:, 0]), 3)
    np.testing.assert_allclose(train.predict(model, x), model.predict(xgboost.DMatrix(x)), 1e-6)
