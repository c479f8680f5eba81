import dataclasses
import pickle
import subprocess
import threading
import traceback

import pytest

import tidegate as tg
from tests.support import printed
from tidegate.exceptions import RayTaskError

pytestmark = pytest.mark.one_session


class QuotaError(Exception):
    def __init__(self, user, *, limit):
        super().__init__(f"{user} is over {limit}")
        self.user, self.limit = user, limit


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@tg.remote
def throw(make):
    raise make()


@tg.remote
def add(a, b=0):
    return a + b


def test_exception_keeps_its_class_attributes_and_traceback():
    with pytest.raises(QuotaError) as caught:
        tg.get(throw.remote(lambda: QuotaError("ada", limit=3)))
    error = caught.value
    assert isinstance(error, RayTaskError)
    assert (error.user, error.limit, error.args) == ("ada", 3, ("ada is over 3",))
    assert "raise make()" in str(error)
    assert traceback.extract_tb(error.cause.__traceback__)[-1].name == "throw"


@pytest.mark.parametrize(
    ("make", "attribute"),
    [
        (lambda: FileNotFoundError(2, "No such file", "x.csv"), "filename"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "reason"),
        (lambda: subprocess.CalledProcessError(7, "ls"), "returncode"),
        (lambda: ModuleNotFoundError("no", name="spam"), "name"),
        (lambda: FrozenError(5), "code"),
        (lambda: ExceptionGroup("both", [KeyError(1), OSError()]), "message"),
        (lambda: ValueError("a file name that is not UTF-8: \udcff"), "args"),
        (lambda: StopIteration(), "value"),
        (lambda: MemoryError("full"), "args"),
    ],
)
def test_awkward_exceptions_are_caught_by_their_own_class(make, attribute):
    with pytest.raises(type(make())) as caught:
        tg.get(throw.remote(make))
    assert isinstance(caught.value, RayTaskError)
    assert getattr(caught.value, attribute) == getattr(make(), attribute)


def test_exception_that_holds_a_lock_still_arrives():
    def make():
        error = QuotaError("ada", limit=3)
        error.lock = threading.Lock()
        return error

    with pytest.raises(QuotaError, match="ada is over 3"):
        tg.get(throw.remote(make))


def test_caught_error_can_be_pickled():
    with pytest.raises(KeyError) as caught:
        tg.get(throw.remote(lambda: KeyError("k")))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, KeyError)
    assert isinstance(copy, RayTaskError)


def test_error_passes_through_dependents_and_parents():
    failing = throw.remote(lambda: QuotaError("ada", limit=3))
    parent = tg.remote(lambda refs: tg.get(refs[0])).remote([failing])
    for ref in (add.remote(add.remote(failing)), parent):
        with pytest.raises(QuotaError) as caught:
            tg.get(ref)
        assert caught.value.limit == 3


def test_unsendable_argument_is_named_at_the_call():
    with pytest.raises(TypeError, match=r"'b' of add\(\): b\['guard'\]\[0\] is a _thread.lock"):
        add.remote(1, {"fine": 1, "guard": [threading.Lock()]})


def test_unsendable_result_is_named():
    @tg.remote
    def opened():
        return {"log": open("/dev/null", "w")}

    with pytest.raises(TypeError, match=r"result of opened\(\): result\['log'\] is a _io.Text"):
        tg.get(opened.remote())


def test_unsendable_closure_is_named():
    guard = threading.Lock()

    @tg.remote
    def guarded():
        return guard.locked()

    with pytest.raises(TypeError, match=r"guarded -> guard is a _thread\.lock"):
        guarded.remote()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: add.options(num_cpu=1), "Did you mean 'num_cpus'"),
        (lambda: add.options(max_restarts=1), "It is for actors"),
        (lambda: add.options(num_cpus=-1), "num_cpus must be 0, or from"),
        (lambda: add.options(num_gpus=1.5), "whole number"),
        (lambda: add.options(resources={"CPU": 1}), "Use num_cpus="),
        (lambda: add.options(runtime_env={"pipp": ["x"]}), "Did you mean 'pip'"),
        (lambda: add.options(max_memory=350), 'Did you mean "350MB"'),
        (lambda: add.options(max_memory="lots"), "is not a size"),
        (lambda: add.remote(1, c=2), "unexpected keyword argument 'c'"),
        (lambda: add.remote(), "missing a required argument: 'a'"),
        (lambda: add.remote(1, 2, 3), "too many positional"),
        (lambda: add(1), r"add\.remote"),
        (lambda: tg.get(3), "takes an ObjectRef"),
        (lambda: tg.get([3]), "type int"),
        (lambda: tg.put(tg.put(1)), "given an ObjectRef"),
        (lambda: tg.wait([tg.put(1)] * 2), "unique"),
        (lambda: tg.wait([1]), "list of ObjectRefs"),
        (lambda: tg.wait([tg.put(1)], num_returns=2), "num_returns"),
        (lambda: tg.init(num_cpu=1), "Did you mean 'num_cpus'"),
    ],
)
def test_mistake_fails_at_the_call(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_prints_and_logs_reach_the_driver_with_their_source(capfd, monkeypatch):
    @tg.remote
    def chatty():
        import logging
        import os

        print("from print")
        logging.getLogger("mine").warning("from logging")
        os.write(1, b"from C\n")
        return os.getpid()

    with monkeypatch.context() as patch:  # Or pytest's handlers would be given the record.
        patch.setattr("logging.root.handlers", [])
        pid = tg.get(chatty.remote())
    texts = "from print", "from logging", "from C"
    lines = [line for line in printed(capfd, *texts).splitlines() if line.endswith(texts)]
    assert [f"pid={pid})" in line for line in lines] == [True] * 3
    assert any("chatty" in line and "from print" in line for line in lines)


def test_error_that_nobody_fetches_is_reported(capfd):
    throw.remote(lambda: QuotaError("nobody", limit=1))
    assert "QuotaError" in printed(capfd, "nobody is over 1")
