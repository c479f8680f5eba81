"""A checkpoint resumes its own job and no other. What each release stored still works."""

import errno
import functools
import os
import pickle
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import tidegate
from tests.train import direct
from tests.train.formats import jobs, jobs_v2
from tests.train.helpers import kinds
from tidegate import train
from tidegate.exceptions import TidegateWarning
from tidegate.train._checkpoints.log import Checkpoint
from tidegate.train._prepare import _digest as digest

pytestmark = pytest.mark.usefixtures("shared")

X = np.random.default_rng(0).normal(size=(300, 3))
Y = X[:, 0] + X[:, 1]
SCALE = 1
PATTERN = re.compile("a")


def scaled(factor):
    return lambda scores, rows: (factor * (scores - rows.get_label()), np.ones(len(scores)))


def by_global(scores, rows):
    return scaled(SCALE)(scores, rows)


class Logs(xgboost.callback.TrainingCallback):
    def __init__(self, folder):
        self.folder = folder


class Slows(Logs):
    def before_iteration(self, model, epoch, evals_log):
        model.set_param("eta", 0.1)


def test_checkpoint_of_another_job_is_refused(tmp_path):
    def evals(label, **others):
        return {"evals": {"v": train.Dataset(X[:50], label[:50]), **others}}

    def metric(power):
        return evals(Y) | {"metric": lambda p, rows: ("m", float(np.mean(p**power)))}

    def data(x=X, **roles):
        return {"data": train.Dataset(x, **{"label": Y} | roles)}

    swapped = X.copy()
    swapped[[3, 4], 1] = X[[4, 3], 1]
    schedule = xgboost.callback.LearningRateScheduler
    pairs = [
        ("objective", {"objective": scaled(1)}, {"objective": scaled(2)}),
        (
            "parameters",
            {"params": {"objective": scaled(1), "eta": 0.3}},
            {"params": {"objective": scaled(1)}},
        ),
        ("objective", {"params": {"objective": scaled(1)}}, {"params": {"objective": scaled(2)}}),
        ("evals", evals(Y), evals(-Y)),
        ("metric", metric(1), metric(2)),
        ("data", {}, data(swapped)),
        ("data", {}, data(-X)),
        ("data", data(weight=np.ones(300)), data(margin=np.ones(300))),
        ("data", data(feature_weights=[1, 1, 2]), data(feature_weights=[1, 2, 1])),
        ("callbacks", {}, {"callbacks": [schedule([0.1] * 9)]}),
        ("callbacks", {"callbacks": [Slows("a")]}, {}),
    ]
    for number, (what, first, second) in enumerate(pairs):
        usual = {"params": {}, **data(), "checkpoint_dir": tmp_path / str(number)}
        direct.fit(rounds=1, **usual | first)
        with pytest.raises(ValueError, match=f"is of a run with other {what}"):
            direct.fit(rounds=2, **usual | second)
        assert kinds(direct.fit(rounds=2, **usual | first)) == ["resume"]


def test_other_callbacks_that_only_look_resume_with_a_warning(tmp_path):
    fit = functools.partial(direct.fit, {}, train.Dataset(X, Y), checkpoint_dir=tmp_path)
    fit(2, callbacks=[Logs("monday")])
    with pytest.warns(TidegateWarning, match="other callbacks"):
        assert fit(3, callbacks=[Logs("tuesday")]).events[0].round == 2


def by_pattern(scores, rows):
    return scaled(2 if PATTERN.match("a") else 1)(scores, rows)


def test_checkpoint_is_refused_once_a_pattern_that_the_objective_reads_is_another(
    tmp_path, monkeypatch
):
    def fit(folder, rounds):
        options = {"objective": by_pattern, "checkpoint_dir": tmp_path / folder}
        return direct.fit({}, train.Dataset(X, Y), rounds, **options)

    fit("present", 1)
    with monkeypatch.context() as patch:
        patch.setattr("tidegate.train._checkpoints.log.VERSION", 2)
        with pytest.warns(TidegateWarning, match="format 2"):
            fit("older", 1)
    monkeypatch.setitem(globals(), "PATTERN", re.compile("b"))
    with pytest.raises(ValueError, match="other objective"):
        fit("present", 2)
    with pytest.warns(TidegateWarning, match="format 2, .* compiled pattern"):
        fit("older", 2)


def test_checkpoint_resumes_after_a_librarys_upgrade(tmp_path, monkeypatch):
    options = {"objective": scaled(1), "callbacks": [Slows("a")], "checkpoint_dir": tmp_path}
    direct.fit({}, train.Dataset(X, Y), 1, **options)
    for library in (np, xgboost):
        monkeypatch.setattr(library, "__version__", f"{library.__version__}.post1")
    assert kinds(direct.fit({}, train.Dataset(X, Y), 2, **options)) == ["resume"]


def test_digest_passes_over_actors_and_connections_but_not_what_lies_beside_them():
    @tidegate.remote(num_cpus=0)
    class Counter:
        pass

    def digest_with(weight):
        with closing(sqlite3.connect(":memory:")) as connection:
            held = [Counter.remote(), connection, tidegate.put(weight)]
            return digest(lambda: held)

    assert digest_with(1) == digest_with(1) != digest_with(2)


def test_digest_follows_the_globals_that_a_function_reads(monkeypatch):
    before = digest(by_global)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert digest(by_global) != before


@pytest.mark.parametrize(
    "program",
    [
        "class W:\n def __init__(self): self.w = WEIGHT\ndef loss(): return W().w",
        "class W:\n def __getitem__(self, _): return WEIGHT\nw = W()\ndef loss(): return w[0]",
        "def loss(): return loss.w\nloss.w = WEIGHT",
        "import types\nw = types.MappingProxyType({0: WEIGHT})\ndef loss(): return w[0]",
        "import own.losses\ndef loss(): return own.losses.weight()",
        "def loss():\n from own.losses import weight\n return weight()",
        "def loss():\n from own import losses\n return losses.weight()",
    ],
)
def test_digest_follows_methods_attributes_and_imports(program, tmp_path, monkeypatch):
    def digest_with(weight, folder):
        (folder / "own").mkdir(parents=True)
        (folder / "own/__init__.py").touch()
        (folder / "own/losses.py").write_text(f"def weight(): return {weight}")
        monkeypatch.syspath_prepend(folder)
        exec(program.replace("WEIGHT", weight), scope := {"__name__": "__main__"})
        try:
            return digest(scope["loss"])
        finally:
            for name in ("own", "own.losses"):
                sys.modules.pop(name, None)

    first, again, other = (digest_with(w, tmp_path / str(n)) for n, w in enumerate("112"))
    assert first == again != other


def test_digest_follows_code_and_values_but_not_their_place_or_process(tmp_path):
    program = """
        import functools, logging, threading, numpy as np
        from scipy.special import expit
        from tidegate.train._prepare import _digest as digest
        LOCK, LOG, WEIGHTS = threading.Lock(), logging.getLogger("x"), np.arange(5000.0)
        class Loss:
            def __call__(self, scores, rows, floor=0.5):
                with LOCK:
                    LOG.info(rows in {"some", "words", "in", "no", "order"})
                return helper(expit(scores)) * WEIGHTS[floor]
        @functools.cache
        def helper(p):
            return p * 3 if p else helper(1)
        print(digest(functools.partial(Loss(), floor=2)))
    """

    def digest_of(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return subprocess.check_output([sys.executable, tmp_path / name])

    first = digest_of("a.py", program)
    assert digest_of("b.py", "\n\n" + program) == first
    for old, new in (
        ("p * 3", "p * 4"),
        ("floor=2", "floor=3"),
        ("arange(5000.0)", "arange(1, 5001.0)"),
    ):
        assert digest_of("a.py", program.replace(old, new)) != first


def test_file_system_without_locks_works_and_two_runs_do_not_mix(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with closing(Checkpoint(tmp_path)) as first:
        first.claim({})
        first.append({"round": 0})
        with closing(Checkpoint(tmp_path)) as second:
            second.claim({})
            first.append({"round": 1})
            with pytest.raises(ValueError, match="Another run is using"):
                second.append({"round": 1})
        first.append({"round": 2})
    with closing(Checkpoint(tmp_path)) as later:
        assert later.rounds == [{"round": number} for number in range(3)]


def test_full_disk_names_the_folder_and_loses_no_round(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(news):
        if news.round == 2:
            size = os.path.getsize(tmp_path / "rounds.log") + 100
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))

    fit = functools.partial(train.fit, {}, train.Dataset(X, Y), 6, checkpoint_dir=tmp_path)
    try:
        with pytest.raises(OSError, match=f"cannot be written in {tmp_path}") as caught:
            fit(on_progress=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (caught.value.errno, caught.value.model.num_boosted_rounds()) == (errno.EFBIG, 4)
    assert fit().events[0].round == 3


@pytest.mark.filterwarnings("ignore:The checkpoint is of format 1")
def test_checkpoints_and_models_of_the_first_release_give_what_they_gave(tmp_path):
    expected = pd.read_csv(jobs.HERE / "predictions-v1.csv")
    for name in jobs.NAMES:
        (folder := tmp_path / name).mkdir()
        shutil.copy(jobs.HERE / f"{name}-v1.log", folder / "rounds.log")
        options = jobs.job(name, folder)
        library, suffix = (xgboost, "json") if "xgboost" in name else (lightgbm, "txt")
        saved = library.Booster(model_file=str(jobs.HERE / f"{name}-v1.{suffix}"))
        result = direct.fit(rounds=jobs.ROUNDS, checkpoint_dir=folder, **options)
        assert result.events[0].round == jobs.SAVED_ROUNDS
        for model, state in ((saved, "saved"), (result.model, "resumed")):
            found = train.predict(model, options["data"])[:60]
            np.testing.assert_allclose(found, expected[f"{name} {state}"], 1e-6, err_msg=name)
        longer = direct.fit(rounds=1, start_from=saved, **options)
        assert next(iter(longer.history[0].metrics.values())) < next(
            iter(result.history[1].metrics.values())
        )
        with pytest.raises(ValueError, match="other data"):
            other = train.Dataset(jobs.frame()[1:], "y", categorical=["store"])
            direct.fit(rounds=9, checkpoint_dir=folder, **options | {"data": other})
    estimator = pickle.loads((jobs.HERE / "classifier-v1.pickle").read_bytes())
    found = estimator.predict_proba(jobs.frame().drop(columns="y"))[:60, 1]
    np.testing.assert_allclose(found, expected["classifier"], 1e-6)
    assert estimator.get_params()["subsample"] is None


def test_checkpoint_of_an_array_from_the_first_release_resumes(tmp_path):
    shutil.copy(jobs.HERE / "rounds-v1.log", tmp_path / "rounds.log")
    x = np.arange(40.0).reshape(20, 2)
    data, params = train.Dataset(x, x[:, 0] % 3), {"max_depth": 2}
    result = direct.fit(params, data, 4, checkpoint_dir=tmp_path)
    assert result.events[0].round == 2
    assert result.model.get_dump() == direct.fit(params, data, 4).model.get_dump()


@pytest.mark.parametrize("name", jobs_v2.NAMES)
def test_checkpoints_and_models_of_the_second_release_give_what_they_gave(
    name, tmp_path, monkeypatch
):
    expected, options = pd.read_csv(jobs.HERE / "predictions-v2.csv"), jobs_v2.job(name, tmp_path)
    library, suffix = (xgboost, "json") if "xgboost" in name else (lightgbm, "txt")
    saved = library.Booster(model_file=str(jobs.HERE / f"{name}-v2.{suffix}"))
    found = train.predict(saved, options["data"])[:60]
    np.testing.assert_allclose(found, expected[f"{name} saved"], 1e-6)

    shutil.copy(jobs.HERE / f"{name}-v2.log", tmp_path / "rounds.log")
    fit = functools.partial(train.fit, rounds=jobs.ROUNDS, checkpoint_dir=tmp_path, **options)
    if "custom" in name and sys.version_info[:2] != (3, 11):  # It knows functions by bytecode.
        with pytest.raises(ValueError, match="other objective"):
            fit()
        return
    result = fit()
    assert result.events[0].round == jobs.SAVED_ROUNDS
    found = train.predict(result.model, options["data"])[:60]
    np.testing.assert_allclose(found, expected[f"{name} resumed"], 1e-6)
    if "custom" in name:
        monkeypatch.setitem(jobs_v2.WEIGHTS, "under", 3.0)
        with pytest.raises(ValueError, match="other objective"):
            fit()


@pytest.mark.filterwarnings("ignore:.*If you are loading a serialized model")
@pytest.mark.parametrize("library", jobs_v2.LIBRARIES)
def test_estimators_pickled_by_the_second_release_predict_what_they_did(library):
    estimator = pickle.loads((jobs.HERE / f"{library}-classifier-v2.pickle").read_bytes())
    found = estimator.predict_proba(jobs.frame().drop(columns="y"))[:60, 1]
    expected = pd.read_csv(jobs.HERE / "predictions-v2.csv")[f"{library} classifier"]
    np.testing.assert_allclose(found, expected, 1e-6)
