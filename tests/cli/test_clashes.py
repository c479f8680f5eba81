"""No command writes over a file that it needs."""

import os

import pytest
from click.testing import CliRunner

import tidegate
from tidegate.cli.main import main

TRAIN = "train data --label y --valid valid.csv --checkpoint-dir run/rounds"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/a.csv", "valid.csv", "model.json", "run/rounds/rounds.log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    os.symlink(".", "here")
    os.symlink("new.json", "dangling")
    os.link("valid.csv", "hard")

    def started(_):
        raise ValueError("The work has started.")

    monkeypatch.setattr(tidegate, "init", started)
    return tmp_path


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        (f"{TRAIN} --out model.json --report model.json", "the file of --out"),
        (f"{TRAIN} --out new.json --report here/data/../new.json", "the file of --out"),
        (f"{TRAIN} --out new.json --report dangling", "the file of --out"),
        (f"{TRAIN} --out {{0}}/data/a.csv", "the training data"),
        (f"{TRAIN} --out new.json --report hard", "the data of --valid"),
        (f"{TRAIN} --out here/run/rounds/rounds.log", "the checkpoint"),
        ("train data --label y --checkpoint-dir new/rounds --out new", "the checkpoint"),
        ("predict model.json data --out ./model.json", "the model"),
        ("predict model.json file://{0}/data/*.csv --out data/a.csv", "the data"),
    ],
)
def test_clash_is_refused_before_the_work_starts(folder, line, victim):
    done = CliRunner().invoke(main, line.format(folder).split())
    assert done.exit_code == 2
    assert f"would replace {victim}," in done.output


def test_outputs_may_lie_beside_the_data_and_the_checkpoint(folder):
    line = f"{TRAIN} --out run/rounds/model.json --report data/report.html"
    assert "The work has started" in CliRunner().invoke(main, line.split()).output
