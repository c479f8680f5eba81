import numpy as np
import polars
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xgboost
from sklearn import datasets, metrics

import tidegate as tg
from tests.support import command
from tests.train import direct
from tests.train.helpers import BINARY, coded, kinds, make_table, write_files
from tidegate import train
from tidegate.train._data.discovery import discover

pytestmark = pytest.mark.usefixtures("shared")


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    table = make_table(1000)
    glob = write_files(tmp_path / "data", table, 12)
    pq.write_table(table, tmp_path / "groups.parquet", row_group_size=70)
    table.to_pandas().to_csv(tmp_path / "one.csv.gz")
    frame = table.to_pandas().astype({"colour": "category"})
    refs = [tg.put(table[:300]), tg.remote(lambda: frame[300:]).remote()]
    files = [
        tmp_path / "data",
        f"file://{glob}",
        tmp_path / "groups.parquet",
        tmp_path / "one.csv.gz",
    ]
    polar = polars.from_arrow(table).cast({"colour": polars.Categorical})
    expected = coded(table)
    for source in (glob, *files, frame, refs, polar, polar.lazy()):
        assert coded(source) == expected
    inside = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    assert coded("data", filesystem=inside) == expected


def test_folders_named_key_and_value_are_columns(tmp_path):
    frame = make_table(600).to_pandas()
    frame["colour"] = frame["colour"].replace({"red": "dark red/brown", "blue": None})
    frame["year"] = np.where(frame["x0"] > 0, 2009, 2010)
    folder = tmp_path / "owner=me" / "sales"
    frame.to_parquet(folder, partition_cols=["year", "colour", "y"])

    def rows(source):
        columns, categories = coded(source)
        return sorted(
            zip(*(columns[name][1:-1].split(", ") for name in sorted(columns)), strict=True)
        ), categories

    assert rows(folder) == rows(f"{folder}/*/*/*/*.parquet") == rows(frame)
    model = direct.fit({}, train.Dataset(folder, "y"), 5).model
    found = train.predict(model, folder / "year=2010")
    assert sorted(found) == sorted(train.predict(model, frame.query("year == 2010")))


def test_model_of_other_data_is_continued_as_xgboost_does():
    x = np.random.default_rng(0).normal(size=(2000, 3))
    y, params = x[:, 0] * 9 + x[:, 1], {"max_bin": 8, "nthread": 1}
    first = xgboost.train({"nthread": 1}, xgboost.DMatrix(x[:500], y[:500]), 5)
    plain = xgboost.train(params, xgboost.DMatrix(x, y), 3, xgb_model=first)
    data = train.Dataset(x, y)
    result = direct.fit(params, data, 3, workers=2, start_from=first, evals={"own": data})
    np.testing.assert_allclose(result.model.inplace_predict(x), plain.inplace_predict(x), atol=1e-4)
    true = metrics.root_mean_squared_error(y, plain.inplace_predict(x))
    assert result.history[-1].metrics["own-rmse"] == pytest.approx(true, rel=1e-5)


def test_shard_without_a_class_a_category_or_a_column_changes_nothing(tmp_path):
    frame = make_table(3000).to_pandas()
    frame["y"] += frame["x3"] > 1
    frame = frame.sort_values(["y", "colour"], ignore_index=True)
    frame.loc[:1200, "x2"] = np.nan
    frame["w"] = np.linspace(0.5, 2, 3000)
    table, params = pa.Table.from_pandas(frame), {"objective": "multi:softprob", "num_class": 3}
    write_files(tmp_path, table, 2)
    pq.write_table(table[:0], tmp_path / "empty.parquet")
    (tmp_path / "empty.csv").touch()
    split = train.fit(params, train.Dataset(tmp_path, "y", weight="w"), 10, workers=3).model
    joined = direct.fit(params, train.Dataset(frame, "y", weight="w"), 10).model
    in_order = train.predict(split, tmp_path, workers=3)
    assert np.array_equal(in_order, train.predict(joined, frame[frame.columns[::-1]]))
    plain = frame.drop(columns=["y", "w"]).astype({"colour": "category"})
    assert np.array_equal(in_order, split.predict(xgboost.DMatrix(plain, enable_categorical=True)))


def test_more_workers_than_rows_trains_with_fewer():
    data = train.Dataset(np.eye(2), [0, 1])
    result = train.fit({}, data, 2, workers=3, evals={"one row": train.Dataset(np.eye(2)[:1], [0])})
    assert (kinds(result), result.history[-1].workers) == (["note"], 2)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_sparse_rows_margins_and_a_model_to_start_from(library):
    x = scipy.sparse.random(2000, 30, 0.3, "csr", random_state=0)
    margin = np.linspace(-5, 5, 2000)
    data = train.Dataset(x, 4 * x[:, 0].toarray() + margin[:, None], margin=tg.put(margin))
    options = {"library": library, "workers": 2, "evals": {"own": data}}
    first = direct.fit({"eta": 0.3}, data, 5, **options)
    second = train.fit({"eta": 0.3}, data, 15, start_from=first.model, **options)
    (early,), (late,) = (result.history[-1].metrics.values() for result in (first, second))
    assert late < early / 3
    assert (
        np.abs(train.predict(second.model, data, margin=True) - data._roles["label"][:, 0]).mean()
        < 0.1
    )


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_queries_stay_whole_across_files_and_workers(tmp_path, library):
    rng = np.random.default_rng(0)
    x, query = rng.random((1300, 3)), np.arange(1300) // 13
    table = pa.table({"a": x[:, 0], "b": x[:, 1], "q": query, "y": (x[:, 0] * 4).astype(int)})
    layout = discover(train.Dataset(write_files(tmp_path, table, 7), "y", group="q"), 1)
    assert {size for _, block in layout.load(layout.shards(9)) for size in block.group_sizes} == {
        13
    }
    ranker = train.Ranker(10, library=library, workers=2).fit(x, table["y"], query)
    assert np.corrcoef(ranker.predict(x), x[:, 0])[0, 1] > 0.8
    with pytest.raises(ValueError, match="not adjacent"):
        ranker.fit(x, table["y"], query % 5)


def test_custom_objective_and_metric_drive_early_stopping():
    x, y = datasets.load_diabetes(return_X_y=True)
    valid = train.Dataset(x[300:], y[300:])
    result = train.fit(
        {},
        train.Dataset(x[:300], y[:300]),
        200,
        workers=2,
        evals={"valid": valid},
        early_stopping_rounds=5,
        objective=lambda scores, rows: (scores - rows.get_label(), np.ones(len(scores))),
        metric=lambda scores, rows: ("miss", np.abs(scores - rows.get_label()).mean()),
    )
    misses = [finished.metrics["valid-miss"] for finished in result.history]
    assert len(misses) - 6 == result.best_round == np.argmin(misses)
    assert np.abs(train.predict(result.model, valid) - y[300:]).mean() == pytest.approx(min(misses))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"booster": "dart"}}, "cannot be trained elastically"),
        ({"params": {"n_estimators": 5}, "library": "lightgbm"}, "Use rounds="),
        ({"library": "xgbost"}, "Did you mean 'xgboost'"),
        ({"min_workers": 2}, "above workers"),
        ({"early_stopping_rounds": 3}, "needs evals"),
    ],
)
def test_request_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train.fit(**{"params": BINARY, **options}, data=train.Dataset(np.eye(2), [0, 1]))


@pytest.mark.parametrize(
    "module", ["dask.dataframe.dask_expr._collection", "modin.pandas.dataframe"]
)
def test_frame_of_another_runtime_is_refused_with_a_way_out(module):
    frame = type("DataFrame", (), {"__module__": module, "iloc": None, "columns": ["x", "y"]})()
    with pytest.raises(ValueError, match="Save it with to_parquet"):
        train.fit(BINARY, train.Dataset(frame, "y"))


@pytest.mark.parametrize(
    ("library", "objective"), [("xgboost", "binary:logistic"), ("lightgbm", "binary")]
)
def test_commands_train_report_and_predict(tmp_path, library, objective):
    frame = make_table(1000).to_pandas()
    frame.assign(y=np.where(frame["y"], "yes", "no")).to_csv(
        tmp_path / "d.csv", sep=";", decimal=",", index=False
    )
    model, page, out = tmp_path / "<b>.model", tmp_path / "report.html", tmp_path / "out.parquet"
    options = ["--label", "Y", "--rounds", 20, "--workers", 2, "--library", library]
    command(
        "train",
        tmp_path / "d.csv",
        *options,
        "--param",
        f"objective={objective}",
        "--out",
        model,
        "--report",
        page,
    )
    command("predict", model, tmp_path / "d.csv", "--out", out, "--workers", 2)
    assert metrics.roc_auc_score(frame["y"], pq.read_table(out)["prediction"]) > 0.95
    assert "<polyline" in page.read_text()
    assert "<b>.model" not in page.read_text()
    failure = command(
        "train", tmp_path / "d.csv", "--label", "z", "--out", model, "--report", page, status=1
    )
    assert "<b>Failed</b>" in page.read_text()
    assert "has no column 'z'" in failure
    assert "Traceback" not in failure
