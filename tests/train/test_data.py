import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xgboost
from sklearn import datasets, metrics, model_selection

import tidegate as tg
from tests.support import command
from tests.train.helpers import BINARY, kinds, make_table, write_files
from tidegate import train
from tidegate.train._bins import fix_bins
from tidegate.train._layout import join
from tidegate.train._survey import survey

pytestmark = pytest.mark.usefixtures("local")


def coded(source, **options):
    """Return the rows as a worker would hold them, by column, and the categories."""
    layout = survey(train.Dataset(source, "y", **options), 1)
    block = join([block for _, block in layout.load(layout.shards(5))])
    columns = zip([*layout.schema.features, "y"], [*block.x.T, block.label], strict=True)
    return {n.lower(): str(c.tolist()) for n, c in columns}, list(layout.schema.categories.values())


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
    expected = coded(table)
    for source in (glob, *files, frame, refs):
        assert coded(source) == expected
    inside = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    assert coded("data", filesystem=inside) == expected


CLEAN = "size,town,y\n1.5,Köln,0\n,Graz,1\n1200.25,Köln,1\n"
SAVED = {
    "semicolons and decimal commas": "size;town;y\n1,5;Köln;0\n;Graz;1\n1.200,25;Köln;1\n".encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1).encode(),
    "windows-1252": CLEAN.encode("cp1252"),
    "title and blank rows": f"Towns,,\nAs of May\n\n{CLEAN},,\n\n".encode(),
    "order and case": ' Y ,TOWN,Size\n0, Köln ,1.5\n1,Graz,N/A\n1,Köln,"1,200.25"\n'.encode(),
}


def test_files_as_people_save_them_read_like_clean_ones(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    expected = coded(tmp_path / "clean.csv")
    assert expected == (
        {"size": "[1.5, nan, 1200.25]", "town": "[1.0, 0.0, 1.0]", "y": "[0.0, 1.0, 1.0]"},
        [["Graz", "Köln"]],
    )
    for name, content in SAVED.items():
        (tmp_path / f"{name}.csv").write_bytes(content)
        assert coded(tmp_path / f"{name}.csv") == expected, name


def test_bad_data_is_refused_with_its_file_and_cause(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    for name, content, message in [
        ("b.csv", CLEAN.replace(",y", ",why"), "no column 'y', given as label"),
        ("b.csv", CLEAN.replace("size", "width"), "lacks column 'size'"),
        ("b.csv", CLEAN + "big,Graz,1\n", "'size' holds numbers, but also 'big'"),
        ("b.csv", CLEAN + "2,Graz,\n", "label of data row 4 is missing"),
        ("b.csv", CLEAN + "2,Graz\n", "Expected 3 columns"),
        ("b.csv", CLEAN + "inf,Graz,1\n", "infinite"),
        ("b.csv", 'size,town,y\n"1,200",Graz,1\n', "two ways"),
        ("b.parquet", "PAR1 and then nothing", "corrupted"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(ValueError, match=name) as caught:
            coded([tmp_path / "a.csv", tmp_path / name])
        assert message in str(caught.value)
    with pytest.raises(FileNotFoundError, match="No Parquet or CSV"):
        train.fit({}, train.Dataset(tmp_path / "*.nothing", "y"))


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
    joined = train.fit(params, train.Dataset(frame, "y", weight="w"), 10).model
    in_order = train.predict(split, tmp_path, workers=3)
    assert np.array_equal(in_order, train.predict(joined, frame[frame.columns[::-1]]))
    plain = frame.drop(columns=["y", "w"]).astype({"colour": "category"})
    assert np.array_equal(in_order, split.predict(xgboost.DMatrix(plain, enable_categorical=True)))


def test_model_is_the_plain_librarys_on_the_same_edges():
    frame = make_table(3000).to_pandas().drop(columns="colour")
    data, params = train.Dataset(frame, "y"), {**BINARY, "base_score": 0.4}
    x = frame.drop(columns="y").to_numpy()
    edges = xgboost.QuantileDMatrix(fix_bins(survey(data, 1), 256, 1).edges)
    plain = xgboost.train(params, xgboost.QuantileDMatrix(x, frame["y"], ref=edges), 20)
    ours = train.fit(params, data, 20, workers=2).model
    assert np.array_equal(train.predict(ours, data), plain.inplace_predict(x))


def test_more_workers_than_rows_trains_with_fewer():
    data = train.Dataset(np.eye(2), [0, 1])
    result = train.fit({}, data, 2, workers=3, evals={"one row": train.Dataset(np.eye(2)[:1], [0])})
    assert (kinds(result), result.history[-1].workers) == (["note"], 2)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_quality_on_real_data_matches_the_plain_library(library):
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(x, y, random_state=0)
    ours = train.Classifier(30, library=library, workers=2).fit(x, y)
    plain = xgboost.XGBClassifier if library == "xgboost" else lightgbm.LGBMClassifier
    theirs = plain(n_estimators=30).fit(x, y)
    losses = [metrics.log_loss(y_test, model.predict_proba(x_test)) for model in (ours, theirs)]
    assert losses[0] < losses[1] * 1.1
    assert ours.score(x_test, y_test) > theirs.score(x_test, y_test) - 0.015


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_sparse_rows_margins_and_a_model_to_start_from(library):
    x = scipy.sparse.random(2000, 30, 0.3, "csr", random_state=0)
    margin = np.linspace(-5, 5, 2000)
    data = train.Dataset(x, 4 * x[:, 0].toarray() + margin[:, None], margin=tg.put(margin))
    options = {"library": library, "workers": 2, "evals": {"own": data}}
    first = train.fit({"eta": 0.3}, data, 5, **options)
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
    layout = survey(train.Dataset(write_files(tmp_path, table, 7), "y", group="q"), 1)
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


def test_regressor_works_with_scikit_learns_tools():
    x, y = datasets.load_diabetes(return_X_y=True, as_frame=True)
    scores = model_selection.cross_val_score(train.Regressor(20, max_depth=2), x, y, cv=2)
    assert scores.min() > 0.25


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
    assert "<b>" not in page.read_text()
    failure = command("train", tmp_path / "d.csv", "--label", "z", "--out", model, status=1)
    assert "has no column 'z'" in failure
    assert "Traceback" not in failure
