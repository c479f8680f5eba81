"""Files as people save them give the clean file's rows, or an error that names the cause."""

import bz2
import datetime
import gzip
import io
import lzma
import re
import tarfile
import warnings
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from tests.support import command
from tests.train import direct
from tests.train.helpers import coded
from tidegate import train
from tidegate.exceptions import TidegateWarning
from tidegate.train._data.inputs import Batch, Part

pytestmark = pytest.mark.usefixtures("shared")

CLEAN = "size,town,y\n1.5,Köln,0\n,Graz,1\n1200.25,Köln,1\n"
BODY = CLEAN.partition("\n")[2]
EXPECTED = (
    {"size": "[1.5, nan, 1200.25]", "town": "[1.0, 0.0, 1.0]", "y": "[0.0, 1.0, 1.0]"},
    [["Graz", "Köln"]],
)


def zipped(**members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return packed.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("./rows.csv")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


SAVED = {
    "as it is": CLEAN,
    "semicolons and decimal commas": "size;town;y\n1,5;Köln;0\n;Graz;1\n1.200,25;Köln;1\n",
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    **{name: CLEAN.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32")},
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1),
    "title and blank rows": f"Towns,,\nAs of May\n\n{CLEAN},,\n\n",
    "a title that is the label's name": f"y,,\n{CLEAN}",
    "order and case": ' Y ,TOWN,Size\n0, Köln ,1.5\n1,Graz,N/A\n1,Köln,"1,200.25"\n',
    "a comment as wide as the table": f"# exported, by hand, in May\n{CLEAN}",
    "row names of R": 'size,town,y\n"1",1.5,"Köln",0\n"2",NA,"Graz",1\n"3",1200.25,"Köln",1\n',
    "a long index": ",,,size,town,y\na,1,1,1.5,Köln,0\na,1,2,,Graz,1\nb,1,1,1200.25,Köln,1\n",
    "a delimiter at the end of each row": "size,town,y\n" + BODY.replace("\n", ",\n"),
    "a delimiter at the end of the header": f"size,town,y,\n{BODY}",
    "spaces before quotes": 'size, "town", y\n1.5, "Köln", 0\n, "Graz", 1\n"1,200.25", "Köln", 1\n',
    "aligned with spaces": "   size town y\n    1.5 Köln 0\n     NA Graz 1 \n1200.25 Köln 1\n",
    **{
        f"missing as {word}": CLEAN.replace("\n,", f"\n{word},")
        for word in (r"\N", ".", "NULL", "?")
    },
    "utf-32-be with a mark": f"\ufeff{CLEAN}".encode("utf-32-be"),
    "many comments": "# note\n" * 300 + CLEAN,
    "files joined end to end": CLEAN.replace("\n,", "\n\ufeffsize,town,y\n,"),
    "gzip under any name": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("zstd", "lz4")},
    "zip from a Mac": zipped(**{"rows.csv": CLEAN, "__MACOSX/._rows.csv": "", "README": "Rows."}),
    "tar": tarred(CLEAN.encode()),
}


@pytest.mark.filterwarnings("error::tidegate.exceptions.TidegateWarning")
def test_files_as_people_save_them_read_like_clean_ones(saved):
    assert [name for name, content in SAVED.items() if coded(saved(content)) != EXPECTED] == []
    names = ["size", "town", "y"]
    for content in (BODY, f"# no header\n{BODY}", CLEAN, f"a,b,c\n{BODY}"):
        assert coded(saved(content), names=names) == EXPECTED
    assert (
        coded(saved("# a b y\n1 2 0\n3 4 1\n".replace(" ", ",").replace("#,", "# ")), "y")[0]["b"]
        == "[2.0, 4.0]"
    )
    note = 'note,y\n"one, and\ntwo, three",0\nfour,1\n'
    assert coded(saved(note))[1] == [["four", "one, and\ntwo, three"]]
    long = 'note,y\n"say, ""when""",0\n' + "z" * 200_000 + ",1\n"
    assert coded(saved(long))[1] == [['say, "when"', "z" * 200_000]]


def test_encodings_that_could_only_be_guessed_must_be_given(saved):
    late = "town,y\n" + "Graz,0\n" * 30_000 + "Köln,1\n"
    for text, line in ((CLEAN, 2), (late, 30_002)):
        with pytest.raises(ValueError, match=rf"line {line} .* encoding=.*'cp1252'"):
            coded(saved(text.encode("cp1252")))
        assert coded(saved(text.encode("cp1252")), encoding="cp1252")[1] == [["Graz", "Köln"]]
    assert coded(saved(late))[1] == [["Graz", "Köln"]]
    japanese = saved("town,y\n大阪、北区,0\n京都,1\n".encode("shift_jis"))
    with pytest.raises(ValueError, match=r"line 2 .* encoding="):
        coded(japanese)
    assert coded(japanese, encoding="shift_jis")[1] == [["京都", "大阪、北区"]]


def test_bad_data_is_refused_with_its_file_and_cause(saved, tmp_path):
    clean = saved(CLEAN, "a.csv")
    amounts = "".join(f"{number}.5,Graz,1\n" for number in range(3))
    for content, message in [
        (CLEAN.replace(",y", ",why"), "no column 'y', given as label"),
        (CLEAN.replace("size", "width"), "lacks column 'size'"),
        (CLEAN + "big,Graz,1\n", "'size' holds numbers, but also 'big'"),
        (CLEAN + "#DIV/0!,Graz,1\n" * 5, "but also '#DIV/0!'"),
        (CLEAN + amounts + "not measured,Graz,1\n" * 9, "but also 'not measured'"),
        ("size,town,y\nEUR 5,Graz,1\n7 USD,Graz,1\n", "but also 'EUR 5'"),
        ("size,town,y\n" + "".join(f"{n} m²,Graz,1\n" for n in range(9)), "unit, such as '0 m²'"),
        ("size,town,y\n4,5,Graz,1\n7,25,Graz,1\n", "Expected 3 columns, but line 2 has 4"),
        (CLEAN + "2,Graz,\n", "label of data row 4 is missing"),
        (CLEAN + "2,Graz\n", "Expected 3 columns, but line 5 has 2"),
        (CLEAN + "inf,Graz,1\n", "infinite"),
        ('size,town,y\n"1,200",Graz,1\n', "two ways. Give decimal="),
        ("size;town;y\n2,400;Graz;1\n95;Graz;0\n", "two ways. Give decimal="),
        ("size;town;y\n4.100;Graz;1\n95;Graz;0\n", "two ways. Give decimal="),
        (CLEAN + '2,"Graz,1\n3,Linz,0\n4,"Wels,1\n', "a quote in line 5"),
        (CLEAN + '2,"Graz,1\n3,Linz 5",0\n', "a quote in line 5"),
        ('y,size,town\n1,2,"Graz\n0,3,Linz\n', "a quote in line 2"),
        (BODY, "give its columns' names="),
        (CLEAN.encode() + "2,Köln,1\n".encode("cp1252"), "line 5 is not utf-8"),
        ("size,size,town,y\n1,2,Graz,1\n", "two columns named 'size'"),
        ("SIZE,Size,town,y\n1,2,Graz,1\n", "'SIZE' or 'Size'"),
        ("PAR1 and then nothing", "corrupted"),
        (gzip.compress(CLEAN.encode() * 99)[:-20], "Truncated"),
        (zipped(**{"a.csv": CLEAN, "b.csv": CLEAN}), "an archive of 2 files"),
        (zipped(**{"[Content_Types].xml": ""}), "spreadsheet"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1", "neither Parquet nor text"),
        ("1 1:5\n0 2:x\n", "line 2, '0 2:x', is not LibSVM"),
    ]:
        with pytest.raises(ValueError, match=rf"b\.csv cannot be used: .*{re.escape(message)}"):
            coded([clean, saved(content, "b.csv")])
    with pytest.raises(FileNotFoundError, match="No Parquet or CSV"):
        train.fit({}, train.Dataset(tmp_path / "*.nothing", "y"))


def test_categories_that_may_be_meant_to_have_an_order_are_warned_about(saved):
    def is_warned_about(cells):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert coded(saved("k,y\n" + "".join(f"{c},1\n" for c in cells)))[1] == [sorted(cells)]
        return any("'k' is read as categories" in str(each.message) for each in caught)

    doubtful = "36 months/60 months|2020-01/2020-11|Dec-2015/May 2016|06JAN2020/07FEB2020|1.2k/5k"
    doubtful += "|9:30/23:15:10|Mon Jan 6 10:00:00 2020/2020-01-07 10:00:00 EST|1.0D+03/2.5D-01"
    plain = "deck 12/market 13|18-24/25-34|1st/2nd|May/June|A1/B2"
    assert [pair for pair in doubtful.split("|") if not is_warned_about(pair.split("/"))] == []
    assert [pair for pair in plain.split("|") if is_warned_about(pair.split("/"))] == []


def test_one_error_has_all_bad_columns(saved):
    text = "a,b,c,d,y\n1,$2,inf,1/2/2020,1\n2,$3,1,3/4/2020,\nx,$4,1,5/6/2020,0\n"
    table = pa.table({"a": [[1]], "b": [b"x"], "c": [np.inf], "d": [{"e": 1}], "y": [None]})
    for source in (saved(text), table):
        with pytest.raises(ValueError, match="5 problems") as caught:
            coded(source)
        assert all(name in str(caught.value) for name in ("'a'", "'b'", "'c'", "'d'", "label"))


def test_names_that_differ_only_in_case_are_two_columns(saved):
    path = saved("t,T,y\n" + "1,5,0\n2,4,9\n1,4,3\n" * 9)
    model = direct.fit({"eta": 1}, train.Dataset(path, "y"), 3).model
    swapped = pd.DataFrame({"T": [5, 4], "t": [1, 2]})
    np.testing.assert_allclose(train.predict(model, swapped), [0, 9], atol=0.1)
    with pytest.raises(ValueError, match="one column for 'T' and 't'"):
        train.predict(model, swapped[["T"]])


def test_dates_are_days_however_they_are_written(saved):
    times = [datetime.datetime(2021, 3, 4), datetime.datetime(1999, 12, 25, 18), None]
    expected = ({"day": "[18690.0, 10950.75, nan]", "y": "[0.0, 1.0, 1.0]"}, [])
    for unit in ("s", "ns"):
        table = pa.table({"day": pa.array(times, pa.timestamp(unit)), "y": [0, 1, 1]})
        pq.write_table(table, path := saved("", "rows.parquet"))
        assert coded(path) == expected
    for first, second in [
        ("2021-03-04", "1999-12-25T18:00:00"),
        ("2021-03-04T00:00:00.000Z", "1999-12-25 20:30+02:30"),
        ("04/03/2021", "25/12/1999 18:00"),
        ("3/4/21 12:00 AM", "12/25/99 6:00 PM"),
        ("04.03.2021", "25.12.1999 18:00:00"),
        ("4-Mar-21", '"December 25, 1999 18:00"'),
    ]:
        assert coded(saved(f"day,y\n{first},0\n{second},1\n,1\n")) == expected, first
    unclear = saved("day,y\n04/03/2021,0\n")
    with pytest.raises(ValueError, match=r"'04/03/2021' in 'day' .* dayfirst="):
        coded(unclear)
    assert coded(unclear, dayfirst=True)[0]["day"] == "[18690.0]"
    with pytest.raises(ValueError, match="holds dates, but also 'soon'"):
        coded(saved("day,y\n2021-03-04,0\n2021-03-05,0\nsoon,1\n"))
    model = direct.fit({}, train.Dataset(table, "y"), 1).model
    with pytest.raises(ValueError, match="'day' holds numbers, but dates elsewhere"):
        train.predict(model, saved("day\n44259\n"))


@pytest.mark.filterwarnings("ignore:The categories of")
def test_categories_that_are_numbers_match_by_their_value(saved):
    for known, asked in [
        (("1.0", "2.0"), ("1", "2")),
        (("9007199254740992", "9007199254740993"), ("9007199254740992.0", "9007199254740993")),
        (("01067", "80331"), ("1067", "80331")),
        (("1.1", "1.10"), ("1.1", "1.10")),
    ]:
        data = train.Dataset(
            saved("k,y\n" + f"{known[0]},0\n{known[1]},9\n,4\n" * 20), "y", categorical=["k"]
        )
        model = direct.fit({"eta": 1}, data, 3).model
        found = train.predict(model, saved(f'k\n{asked[0]}\n""\n{asked[1]}\n'))
        np.testing.assert_allclose(found, [0, 4, 9], atol=0.1)


def test_file_to_predict_for_loses_no_row_in_silence(saved):
    model = direct.fit({}, train.Dataset(np.eye(2), [0, 1]), 1).model
    for content in ("7,0\n1,0\n0,1\n", "0,1\n1,0\n0,1\n", "NA,3\n1,0\n0,1\n"):
        with pytest.raises(ValueError, match="names="):
            train.predict(model, saved(content))
        assert len(train.predict(model, train.Dataset(saved(content), names=["a", "b"]))) == 3
    with pytest.warns(TidegateWarning, match="data row 2 has only empty cells"):
        train.predict(model, saved("a,b\n1,0\n,\n0,1\n"))


def test_row_of_totals_is_left_out_where_it_is_surely_one_and_else_refused(saved):
    rows = "town,area,y\nGraz,10,1\nLinz,25,0\nWels,30,1\n"
    for last in ("Total,,2", "Summe:,65,", "TOTAL,65,2\n,,\n"):
        with pytest.warns(TidegateWarning, match="data row 4 .* is left out"):
            assert coded(saved(rows + last)) == coded(saved(rows))
    for last in ("Total,21.7,0.67", ",65,2"):
        with pytest.raises(ValueError, match=r"data row 4 .* looks like a total"):
            coded(saved(rows + last))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        coded(saved(rows + "Steyr,65,1"))
        assert coded(saved("op,y\nsum,1\nmax,0\nsum,5\n"))[0]["y"] == "[1.0, 0.0, 5.0]"


@pytest.mark.parametrize(
    "layout",
    [
        "Total,165,3 A B C D E",
        "A B Subtotal,35,1 C D E Subtotal,130,2",
        "A B Subtotal,35,1 C D E Subtotal,130,2 Total,165,3",
        "A B North_Total,35, C South_Total,30, D E West_Total,100, Grand_Total,165,",
        "Total_north,35,1 A B Total_south,130,2 C D E",
        "A B C Total,65,2 D E",
    ],
)
def test_subtotals_and_totals_are_left_out_wherever_they_stand(saved, layout):
    rows = {
        "A": "Graz,10,1",
        "B": "Linz,25,0",
        "C": "Wels,30,1",
        "D": "Enns,45,0",
        "E": "Ried,55,1",
    }

    def read(words):
        lines = ["town,area,y", *(rows.get(word, word).replace("_", " ") for word in words)]
        return coded(saved("\n".join(lines)))

    with pytest.warns(TidegateWarning, match="left out"):
        assert read(layout.split()) == read("ABCDE")


def test_total_among_the_rows_is_refused_in_doubt_and_a_mere_name_is_kept(saved):
    rows = "brand,litres,y\nShell,10,1\nEsso,25,0.5\n{}\nAral,30,1\n"
    with pytest.raises(ValueError, match=r"data row 3 .* looks like a total"):
        coded(saved(rows.format("Total,35,0.75")))
    stale = "A,1,1\nB,2,1\nTotal,3,2\nC,4,1\nD,5,1\nTotal,7,3\nE,6,1\nF,7,1\nTotal,13,2\n"
    with pytest.raises(ValueError, match=r"data row 6 .* looks like a total"):
        coded(saved("item,cost,y\n" + stale))
    assert coded(saved(rows.format("Total,12,1")))[0]["y"] == "[1.0, 0.5, 1.0, 1.0]"


def test_total_is_known_by_a_first_column_that_is_not_trained_on(saved):
    rows = "id,cost,y\n1,1,1\n2,2,0\n3,4,1\n{}4,9,1\n"
    clean = coded(saved(rows.format("")), ignore=["id"])
    with pytest.warns(TidegateWarning, match="data row 4 .* is left out"):
        assert coded(saved(rows.format("Total,7,2\n")), ignore=["id"]) == clean


def test_last_row_of_means_is_refused_and_a_rating_is_not(saved):
    rows = "rating,cost,y\nGood,1,1\nPoor,2,0\nGood,3,1\n"
    for last in ("Average,2,0.667", "Total,6,2\nAverage,2,0.7"):
        with pytest.raises(ValueError, match=r"Average.* looks like a total"):
            coded(saved(rows + last))
    assert coded(saved(rows + "Average,2,1"))[0]["y"] == "[1.0, 0.0, 1.0, 1.0]"


@pytest.mark.parametrize("width", [1, 3, 30])
def test_category_with_the_word_total_is_kept_though_small_numbers_add_up_by_chance(saved, width):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 4, (300, width))).add_prefix("n")
    frame = frame.assign(claim=random.choice(["Total loss", "Dent", "Glass"], 300), y=1)
    assert coded(saved(frame.to_csv(index=False)))[0]["y"] == str([1.0] * 300)


def test_rows_are_numbered_without_the_totals():
    table = pa.table({"n": range(10)})
    part = Part("table", left_out=[0, 3, 4, 9])
    part._batches = lambda *_: (Batch(table[at : at + 4]) for at in (0, 4, 8))
    kept = [1, 2, 5, 6, 7, 8]
    for start in range(6):
        for stop in range(start, 8):
            read = [
                n for each in part.read(["n"], start, stop) for n in each.table["n"].to_pylist()
            ]
            assert read == kept[start:stop]


def test_order_of_a_date_is_settled_by_the_file_or_the_option_or_asked_for(saved):
    def read(cells, **options):
        return coded(saved("day,y\n" + "".join(f"{c},1\n" for c in cells.split())), **options)

    for cells, dayfirst, meant in [
        ("24-01-15 23-12-30", False, "2024-01-15 2023-12-30"),
        ("24-01-15 23-12-30", True, "2015-01-24 2030-12-23"),
        ("99-01-15 23-12-30", None, "1999-01-15 2023-12-30"),
        ("15/01/24 28/12/23", True, "2024-01-15 2023-12-28"),
        ("15/01/24 28/12/99", None, "2024-01-15 1999-12-28"),
        ("15/01/24 3/2/24", None, "2024-01-15 2024-02-03"),
        ("01/15/24 02/03/24", None, "2024-01-15 2024-02-03"),
        ("19/03/15 24/03/16", False, "2019-03-15 2024-03-16"),
        ("01.02.2024", None, "2024-02-01"),
        ("01.02.2024", False, "2024-01-02"),
        ("12.25.2024 01.02.2024", None, "2024-12-25 2024-01-02"),
        ("1.12.24 11.12.24", None, "2024-12-01 2024-12-11"),
        ("1.12.24 2.12.24", True, "2024-12-01 2024-12-02"),
    ]:
        assert read(cells, dayfirst=dayfirst) == read(meant), cells
    for cells in ("24-01-15 23-12-30", "19/03/15 24/03/16", "15/01/24", "19.01.01 24.12.01"):
        with pytest.raises(ValueError, match=r"or the year first\. Give dayfirst="):
            read(cells)
    with pytest.raises(ValueError, match="do not all have the month first: see '25/01/2024'"):
        read("25/01/2024 03/02/2024", dayfirst=False)
    with pytest.raises(ValueError, match="a date or a version"):
        read("1.2.10 1.3.11")


def test_row_that_begins_with_a_hash_is_no_comment(saved):
    rows = "#1022,5,1\nA7,6,0\n#1024,7,0\n"
    for short in ("#1023,6", "#1023"):
        with pytest.raises(ValueError, match=f"line 5 has .: '{short}'"):
            coded(saved(f"order,items,y\n{rows}{short}\n"))
    for content in (rows, f"{rows}# exported in May, by hand\n"):
        found = coded(saved(content), names=["order", "items", "y"], ignore=["order"])
        assert found[0]["items"] == "[5.0, 6.0, 7.0]"
    assert coded(saved(f"{CLEAN}#end\n# 3 rows, 2024\n")) == EXPECTED


def test_index_that_pandas_saved_is_no_feature_unless_it_is_asked_for(tmp_path):
    import polars

    frame = pd.DataFrame({"x": [1.0, 2, 3], "y": [0, 1, 1]}, [7, 3, 5])
    frame.to_parquet(path := tmp_path / "rows.parquet")
    frame.to_csv(text := tmp_path / "rows.csv")
    table, named = pq.read_table(path), pa.Table.from_pandas(frame.rename_axis("id"))
    bare = table.replace_schema_metadata()
    for source in (path, table, bare, named, polars.read_parquet(path), polars.read_csv(text)):
        assert coded(source) == coded(frame)
    assert coded(named, features=["x", "id"])[0]["id"] == "[7.0, 3.0, 5.0]"


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_libsvm_files_give_the_model_of_their_matrix(saved, tmp_path, library):
    x = scipy.sparse.random(600, 9, 0.4, "lil", random_state=0)
    x[:300, 8] = 0
    x, query = (x.tocsr() * 64).ceil(), np.arange(600) // 20
    y = np.digitize(x[:, 8].toarray().ravel() + x[:, 1].toarray().ravel(), [20, 50])
    (tmp_path / "parts").mkdir()
    for name, rows in (("1.svm", slice(300)), ("2.libsvm.gz", slice(300, None))):
        dump_svmlight_file(
            x[rows], y[rows], text := io.BytesIO(), query_id=query[rows], comment="made"
        )
        saved(gzip.compress(text.getvalue()) if "gz" in name else text.getvalue(), f"parts/{name}")
    params = {"objective": "rank:ndcg" if library == "xgboost" else "lambdarank"}
    from_files = direct.fit(
        params, train.Dataset(tmp_path / "parts"), 3, library=library, workers=2
    ).model
    from_matrix = direct.fit(params, train.Dataset(x, y, group=query), 3, library=library).model
    expected = train.predict(from_matrix, x)
    assert np.ptp(expected) > 0
    np.testing.assert_array_equal(train.predict(from_files, tmp_path / "parts"), expected)
    np.testing.assert_array_equal(
        train.predict(from_files, tmp_path / "parts/1.svm"), expected[:300]
    )


def test_commands_take_the_options_for_reading(saved, tmp_path):
    path = saved("01/02/2020;Кострома;1\n03/04/2020;Тверь;0\n".encode("cp1251"))
    options = ["--names", "day,town,y", "--encoding", "cp1251", "--dayfirst"]
    command("train", path, *options, "--label", "y", "--rounds", 1, "--out", tmp_path / "m.json")
    assert "Wrote 2 predictions" in command(
        "predict", tmp_path / "m.json", path, *options, "--out", tmp_path / "p.csv"
    )
