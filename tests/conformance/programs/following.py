# ruff: noqa: E402, F811
import contextlib
import gc
import importlib
import pathlib
import sys
import threading

import cloudpickle

import tidegate as tg

sys.dont_write_bytecode = True
tg.init()
whole = {"num_cpus": tg.cluster_resources()["CPU"]}  # So that one worker sees every change.
apply = tg.remote(**whole)(lambda function, *args: function(*args))


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind}")


def helper(number):
    return number + 1


@tg.remote(**whole)
def task(number):
    return helper(number) * SCALE


@tg.remote(**whole)
def parent():
    return tg.get(task.options(num_cpus=0).remote(1))


class Price:
    def total(self):
        return helper(0)


@tg.remote
class Actor:
    def total(self):
        return helper(0)

    def apply(self, function):
        return function()


total = tg.remote(**whole)(lambda: Price().total())
variant = task.options(max_retries=0)

# A name that is defined only after the first call, as after a NameError in a notebook.
try:
    tg.get(task.remote(1))
except NameError:
    SCALE = 1
assert tg.get([task.remote(1), variant.remote(1), total.remote()]) == [2, 2, 1]
old_actor, old_price = Actor.remote(), tg.put(Price())


def helper(number):
    return number + 100


assert tg.get([task.remote(1), variant.remote(1), parent.remote()]) == [101] * 3
assert tg.get([old_actor.total.remote(), Actor.remote().total.remote()]) == [1, 100]
SCALE = 2
assert tg.get([task.remote(1), parent.remote(), total.remote()]) == [202, 202, 100]

# An old object does not take its class back, in the worker or here.
tg.get([apply.remote(id, old_price), old_price])
assert tg.get(total.remote()) == Price().total() == 100
Price.total = lambda self: "patched"
assert tg.get(total.remote()) == "patched"

# What cannot reach a worker is an error, and never an older value.
del SCALE
with raises(NameError, "SCALE"):
    tg.get(task.remote(1))
helper, SCALE = abs, threading.Lock()
for _ in range(2):
    with raises(TypeError, "task -> SCALE is a _thread.lock"):
        task.remote(1)
SCALE = 3
assert tg.get(task.remote(-1)) == 3

# A global that the task assigns is the worker's own, until the caller's changes.
calls = 0


@tg.remote(**whole)
def count():
    global calls
    calls += 1
    return calls


assert [tg.get(count.remote()) for _ in range(2)] == [1, 2]
calls = 1000
assert [tg.get(count.remote()) for _ in range(2)] == [1001, 1002]

# An equal value is no change, and so leaves what the task keeps.
seen = []
remember = tg.remote(**whole)(lambda: seen.append(rate) or seen)
for text, kept in [("0.0", ["0.0"]), ("0.0", ["0.0"] * 2), ("-0.0", ["0.0", "0.0", "-0.0"])]:
    rate = (float(text), "per cent")
    assert [repr(each[0]) for each in tg.get(remember.remote())] == kept

# Nor is it a change to load a class from its pickle again, as Tune does for each trial.
pickled = cloudpickle.dumps(type("Trial", (), {"run": lambda self: 1}))
gc.collect()
Trial, seen = cloudpickle.loads(pickled), [0]
remember = tg.remote(**whole)(lambda: seen.append(Trial().run()) or seen)
assert tg.get(remember.remote()) == [0, 1]
assert cloudpickle.loads(pickled) is Trial
assert tg.get(remember.remote()) == [0, 1, 1]

# A folder that is added, and a module that is reloaded.
folder = pathlib.Path("extras")
folder.mkdir()
(folder / "inner.py").write_text("def answer(): return 1")
(folder / "outer.py").write_text("import inner\ndef answer(): return inner.answer()")
(folder / "late.py").write_text("answer = 'late'")


@tg.remote(**whole)
def import_late():
    import late

    return late.answer


try:
    tg.get(import_late.remote())
except ModuleNotFoundError:
    sys.path.append("extras")
assert tg.get(import_late.remote()) == "late"

import inner
import outer

through_global = tg.remote(**whole)(lambda: outer.answer())
directly = tg.remote(**whole)(outer.answer)


def answers(executor):
    refs = [through_global.remote(), directly.remote(), apply.remote(inner.answer)]
    refs.append(old_actor.apply.remote(inner.answer))
    return {*tg.get(refs), executor.submit(outer.answer).result()}


with tg.util.Executor() as executor:
    assert answers(executor) == {1}
    (folder / "inner.py").write_text("def answer(): return 22")
    importlib.reload(inner)
    assert answers(executor) == {22}
    (folder / "inner.py").write_text("def answer(): return 333")
    del sys.modules["inner"]
    import inner

    importlib.reload(outer)
    assert answers(executor) == {333}
print("done")
