"""A kept result is what the call would give now. The plain call is the judge."""

import contextlib
import decimal
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tidegate as tg
from tests.support import command, run_script, write_script
from tidegate.cache import results

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def mapped(tmp_path, monkeypatch, embedded, flag):
    """Maps with a cache, checks the results against a loop, and returns the items that ran."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    log = flag().path

    def mapped(function, items):
        def noted(item):
            os.write(fd := os.open(log, os.O_WRONLY | os.O_APPEND), f"{item}\n".encode())
            os.close(fd)
            return function(item)

        Path(log).write_text("")
        assert list(tg.imap(noted, items, cache="kept")) == list(map(function, items))
        return sorted(Path(log).read_text().split())

    return mapped


def write(path, number):
    Path(path).parent.mkdir(exist_ok=True)
    if str(path).endswith(".parquet"):
        pq.write_table(pa.table({"n": [number]}), path)
    else:
        Path(path).write_text(f"n\n{number}\n")


def by_pandas(path):
    import pandas

    return int(pandas.read_csv(path)["n"].sum())


def by_arrow(path):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path)["n"].to_pylist()


def by_polars(path):
    import polars

    return polars.read_parquet(path)["n"].to_list()


READERS = {
    "open": ("csv", lambda path: Path(path).read_text()),
    "pandas": ("csv", by_pandas),
    "arrow": ("parquet", by_arrow),
    "polars": ("parquet", by_polars),
    "child": ("csv", lambda path: subprocess.check_output(["cat", path])),
    "shell": ("csv", lambda path: subprocess.check_output(f"cat <{path}", shell=True)),
}


@pytest.mark.parametrize("name", READERS)
def test_only_the_edited_file_is_read_again_and_a_touch_or_copy_loses_nothing(mapped, name):
    suffix, read = READERS[name]
    paths = [f"data/{number}.{suffix}" for number in range(3)]
    for number, path in enumerate(paths):
        write(path, number)
    assert mapped(read, paths) == paths
    write(paths[1], 7)
    assert mapped(read, paths) == [paths[1]]
    os.utime(paths[0], (1, 1))
    os.chdir(shutil.copytree(".", "../copy"))
    assert mapped(read, paths) == []


@pytest.mark.parametrize("name", READERS)
def test_file_whose_name_the_call_has_made_counts(mapped, name):
    suffix, read = READERS[name]

    def load(number):
        return read(f"data/{number}.{suffix}")

    write(f"data/1.{suffix}", 1)
    assert [mapped(load, [1]), mapped(load, [1])] == [["1"], []]
    write(f"data/1.{suffix}", 2)
    assert mapped(load, [1]) == ["1"]


@pytest.mark.parametrize("read", [by_arrow, lambda path: sorted(os.listdir(path))])
def test_folder_that_gains_a_file_counts(mapped, read):
    write("parts/1.parquet", 1)
    assert [mapped(read, ["parts"]), mapped(read, ["parts"])] == [["parts"], []]
    write("parts/2.parquet", 2)
    assert mapped(read, ["parts"]) == ["parts"]


def test_file_that_was_missing_counts(mapped):
    def has(number):
        return os.path.exists(f"{number}.flag")

    assert [mapped(has, [1]), mapped(has, [1])] == [["1"], []]
    Path("1.flag").touch()
    assert mapped(has, [1]) == ["1"]


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("name", ["data.db", "file:data.db?mode=ro"])
def test_database_file_counts_however_it_is_opened(mapped, mode, name):
    def total(_):
        with contextlib.closing(sqlite3.connect(name, uri=True)) as database:
            return int(np.sum(database.execute("SELECT n FROM t").fetchall()))

    with contextlib.closing(sqlite3.connect("data.db", isolation_level=None)) as writer:
        writer.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t AS SELECT 1 AS n")
        assert [mapped(total, [0]), mapped(total, [0])] == [["0"], []]
        writer.execute("INSERT INTO t VALUES (2)")
        assert mapped(total, [0]) == ["0"]


@pytest.mark.parametrize("read", [by_arrow, by_polars])
@pytest.mark.parametrize("where", [lambda: Path("where").read_text(), lambda: os.environ["WHERE"]])
def test_file_whose_name_the_call_has_read_counts(mapped, monkeypatch, read, where):
    def load(_):
        return read(where())

    monkeypatch.setenv("WHERE", path := "../far/1.parquet")
    Path("where").write_text(path)
    write(path, 1)
    assert [mapped(load, [0]), mapped(load, [0])] == [["0"], []]
    write(path, 2)
    assert mapped(load, [0]) == ["0"]


def read_as_if_to_append():
    with open("new", "a+") as file:
        file.seek(0)
        return file.read()


@pytest.mark.parametrize(
    "look",
    [
        lambda: os.access("newer", os.F_OK),
        lambda: os.path.lexists("newer"),
        lambda: [name for name in os.environ if name.startswith("NEW_")],
        read_as_if_to_append,
    ],
)
def test_other_ways_to_look_count(mapped, monkeypatch, look):
    def call(_):
        return look()

    Path("new").touch()
    assert [mapped(call, [0]), mapped(call, [0])] == [["0"], []]
    Path("new").write_text("1"), Path("newer").touch(), monkeypatch.setenv("NEW_ONE", "1")
    assert mapped(call, [0]) == ["0"]


def test_input_that_another_program_edits_during_the_call_is_no_output(mapped):
    def load(path):
        text = Path(path).read_text()
        if text == "1":
            subprocess.run(["sh", "-c", "printf 2 > input"], check=True)
        return int(np.int64(text))

    Path("input").write_text("1")
    assert [next(tg.imap(load, ["input"], cache="kept")) for _ in range(2)] == [1, 2]


def test_settings_of_libraries_count(mapped):
    import pandas
    import sklearn

    def third(number):
        shown = repr(np.ones(1) / 3), pandas.get_option("compute.use_numexpr")
        return decimal.Decimal(number) / 3, shown, sklearn.get_config()["transform_output"]

    assert mapped(third, [1]) == ["1"]
    for changed in (
        lambda: decimal.localcontext(prec=3),
        lambda: np.printoptions(precision=2),
        lambda: pandas.option_context("compute.use_numexpr", False),
        lambda: sklearn.config_context(transform_output="pandas"),
    ):
        with changed():
            assert [mapped(third, [1]), mapped(third, [1])] == [["1"], []]
    with pandas.option_context("display.max_rows", 3):
        assert mapped(third, [1]) == []


def test_repeats_are_bounded_and_never_share_a_number(monkeypatch):
    monkeypatch.setattr(results, "_MAX_COUNTED", 10)
    repeats, keys = results.Repeats(), [b"%d" % (number % 50) for number in range(500)]
    assert len({(key, repeats.next(key)) for key in keys}) == len(keys)
    assert len(repeats._counts) <= 10


def test_result_that_no_longer_holds_is_no_progress(mapped, monkeypatch):
    monkeypatch.setattr(results._progress_marks, "note", (marks := []).append)
    for number in (1, 2):
        write("1.csv", number)
        mapped(READERS["open"][1], ["1.csv"])
    assert "resumed" not in marks
    mapped(READERS["open"][1], ["1.csv"])
    assert "resumed" in marks


def test_what_calls_write_is_no_input(mapped):
    def convert(number):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"n": [number]}), f"out/{number}.parquet")
        Path(f"out/{number}.txt").write_text(str(os.getpid()))
        return len(Path(f"out/{number}.txt").read_text()) > 0

    os.mkdir("out")
    assert len(mapped(convert, range(20))) == 20
    assert mapped(convert, range(20)) == []


def test_variable_and_command_line_count_if_they_are_read(mapped, monkeypatch):
    def parsed(_):
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("--mode")
        return parser.parse_args().mode

    def scaled(_):
        return os.getenv("SCALE")

    monkeypatch.setattr(sys, "argv", ["job.py"])
    assert [mapped(each, [0]) for each in (parsed, scaled)] == [["0"], ["0"]]
    monkeypatch.setenv("SCALE", "2")
    assert [mapped(each, [0]) for each in (parsed, scaled)] == [[], ["0"]]
    monkeypatch.setattr(sys, "argv", ["job.py", "--mode", "fast"])
    assert [mapped(each, [0]) for each in (parsed, scaled)] == [["0"], []]
    assert "the variable SCALE" not in command("cache", "why", "kept")
    assert "1 computed, because the command line has changed" in command("cache", "why", "kept")


@pytest.mark.parametrize("work", ["lazily", "remembered", "Model"])
def test_file_that_an_earlier_call_has_loaded_counts_for_the_later_ones(tmp_path, work):
    source = f"""
        import functools, tidegate
        weight = None
        def load():
            return int(open("weights" + str(1)).read())
        def lazily(number):
            global weight
            weight = weight or load()
            return number * weight
        once = functools.cache(load)
        def remembered(number):
            return number * once()
        class Model:
            def __init__(self): self.weight = load()
            def __call__(self, number): return number * self.weight
        print(sum(tidegate.imap({work}, range(100), cache="kept", progress=True)))
    """
    for weight, reused in ((1, 0), (1, 100), (2, 0)):
        (tmp_path / "weights1").write_text(str(weight))
        done = run_script(tmp_path, source, cwd=tmp_path)
        assert (int(done.stdout), f" {reused} reused" in done.stderr) == (4950 * weight, True)
    assert done.stderr.endswith("computed again because the file weights1 has changed\n")


def test_why_names_the_function_or_global_that_has_changed(tmp_path):
    source = """
        import tidegate
        RATE = 1
        def helper(number): return number + 0
        def work(number): return helper(number) * RATE
        list(tidegate.imap(work, range(3), cache="kept"))
    """
    for old, new, why in (
        ("", "", "there was no result for these arguments"),
        ("RATE = 1", "RATE = 2", "RATE has changed"),
        ("+ 0", "+ 1", "helper has changed"),
    ):
        run_script(tmp_path, source := source.replace(old, new), cwd=tmp_path)
        assert command("cache", "why", tmp_path / "kept").endswith(f"3 computed, because {why}\n")


def test_upgrade_of_a_library_or_of_what_it_needs_counts(tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    source = """
        import tidegate
        def inside(_):
            import front
            return front.answer
        print(*tidegate.imap(inside, [0], cache="kept"))
    """

    def install(module, name, version, text, needs=""):
        for old in site.glob(f"{name}-*"):
            shutil.rmtree(old)
        (info := site / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\n{needs}")
        (info / "RECORD").write_text(f"{module}.py,,\n")
        write_script(site, text, f"{module}.py")

    install("front", "some_front", "1.0", "from back import answer", "Requires-Dist: back>=1\n")
    environ = {**os.environ, "PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    for version in (1, 2):
        install("back", "back", f"{version}.0", f"answer = {version}")
        assert run_script(tmp_path, source, cwd=tmp_path, env=environ).stdout == f"{version}\n"


generator = np.random.default_rng()


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda _: np.random.default_rng().random(),
        lambda _: random.Random().random(),
        lambda _: generator.random(),
    ],
)
def test_repeats_that_draw_differ_and_a_second_run_gives_the_same(embedded, tmp_path, draw):
    first = list(tg.imap(draw, [0] * 300, cache=tmp_path / "kept"))
    generator.random()
    assert (len(set(first)), list(tg.imap(draw, [0] * 300, cache=tmp_path / "kept"))) == (
        300,
        first,
    )
    task = tg.remote(cache=tmp_path / "kept")(draw)
    assert [tg.get(task.remote(0)) for _ in range(5)] == first[:5]


def test_default_that_is_spelled_out_is_the_same_call(embedded, tmp_path, flag):
    ran = flag()

    @tg.remote(cache=tmp_path / "kept")
    def area(width, height=2, *, unit="m"):
        ran.set()
        return width * height

    calls = ((3,), {}), ((3, 2), {}), ((), {"unit": "m", "width": 3}), ((3, 2.0), {})
    assert [tg.get(area.remote(*args, **kwargs)) for args, kwargs in calls] == [6] * 4
    assert len(ran.lines()) == 2


def test_fitted_text_model_and_equal_polars_frames_hit_in_a_second_run(tmp_path):
    source = """
        import sys, polars, tidegate
        from sklearn.feature_extraction.text import TfidfVectorizer
        words = TfidfVectorizer(stop_words="english").fit(["the high tide", "a low tide"])
        frame = polars.DataFrame({"n": [0, 1, 2, 3], "s": ["a" * 20, "b", None, "d" * 20]})
        frame = polars.concat([frame[1:2], frame[2:]]) if input() else polars.DataFrame(frame[1:].to_dicts())
        def size(table):
            return len(table) + len(words.vocabulary_)
        print(*tidegate.imap(size, [frame], cache="kept", progress=True))
    """
    script = write_script(tmp_path, source)
    for answer, reused in (("\n", 0), ("in pieces\n", 1)):
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, input=answer, capture_output=True, text=True
        )
        assert (done.stdout, f" {reused} reused" in done.stderr) == ("6\n", True), done.stderr


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="keys are of one Python's bytecode")
def test_what_release_0_3_0_kept_hits_unless_its_key_was_blind(tmp_path):
    shutil.copytree(FORMATS / "cache-0.3.0", tmp_path / "cache")
    for path in (tmp_path / "cache", *(tmp_path / "cache").iterdir()):
        path.chmod(0o700)
    (tmp_path / "notes.txt").write_text("longer")
    source = (FORMATS / "program.py").read_text()
    *ran, found = run_script(
        tmp_path, source, cwd=tmp_path, env={**os.environ, "SCALE": "10"}
    ).stdout.splitlines()
    assert found == "[Price(cents=6), Price(cents=12), Price(cents=30), 7, 6, 20, 3]"
    assert {line.split("ran ")[1].split()[0] for line in ran} == {"length", "scaled", "draw"}
