import ctypes
import functools
import importlib.util
import multiprocessing
import os
import pathlib
import random
import sqlite3
import sys
import time
import typing
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np

import tidegate as tg
from tidegate.util.multiprocessing import Pool

tg.init()
whole = tg.remote(num_cpus=tg.cluster_resources()["CPU"])  # So that one worker has every call.


def fails(text, call):
    try:
        call()
    except Exception as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"nothing was said of {text}")


def module(name, text):
    """It is loaded from a path, and so is on nobody's `sys.path`."""
    (path := pathlib.Path(f"file_of_{name}.py").absolute()).write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


# What a worker has loaded by itself stays, while other globals change.
model, rate = None, 1


@whole
def predict():
    global model
    model = model or random.random()
    return model, rate


first = tg.get(predict.remote())[0]
for rate in (2, 3):
    assert tg.get(predict.remote()) == (first, rate)

# What cannot be sent is the worker's own, if its import makes one.
db = module(
    "db",
    "import sqlite3, threading\n"
    "state = {'connection': sqlite3.connect(':memory:'), 'lock': threading.Lock(), 'limit': 1}\n"
    "connection, later = sqlite3.connect(':memory:'), None\n"
    "def ask():\n"
    "    with state['lock']:\n"
    "        return state['connection'].execute('select ?', [state['limit']]).fetchone()[0]\n"
    "def maybe(uses): return later.execute('select 1').fetchone() if uses else 'unused'\n",
)
db.state["limit"], db.later, connection = 5, sqlite3.connect(":memory:"), db.connection
assert tg.get(whole(db.ask).remote()) == 5
assert tg.get(whole(lambda: connection.execute("select 6").fetchone()).remote()) == (6,)
assert tg.get(whole(db.maybe).remote(False)) == "unused"
fails("db.later holds a sqlite3.Connection", lambda: tg.get(whole(db.maybe).remote(True)))

# What is made on first use is made again in a worker, though the caller has made its own.
lazy = module(
    "lazy",
    """
import functools, sqlite3
connection, by_name = None, {}
def new(name):
    made = sqlite3.connect(":memory:")
    made.execute("create table t as select ?", [name])
    return made
def of_global():
    global connection
    connection = connection or new("global")
    return connection
is_ready, flagged = False, None
def of_flag():
    global is_ready, flagged
    if not is_ready:
        flagged, is_ready = new("flag"), True
    return flagged
def of_name(name):
    if name not in by_name:
        by_name[name] = new(name)
    return by_name[name]
class Client:
    single = None
    def __init__(self): self.limit, self.own = 1, None
    @classmethod
    def get(cls):
        if cls.single is None:
            cls.single = cls()
            cls.single.own = new("single")
        return cls.single
    def connected(self):
        if self.own is None:
            self.own = new("attribute")
        return self.own
    @functools.cached_property
    def kept(self): return new("property")
client = Client()
def ask(name):
    made = of_global(), of_name(name), Client.get().own, client.connected(), client.kept, of_flag()
    return client.limit, [each.execute("select * from t").fetchone() for each in made]
""",
)
ask = whole(lazy.ask)
assert tg.get(ask.remote("b"))[1][1] == ("b",)
for lazy.client.limit, name in enumerate("aba"):
    assert lazy.ask(name) == tg.get(ask.remote(name)) == next(tg.imap(lazy.ask, [name]))
    assert lazy.ask(name) == tg.get(tg.remote(max_calls=1)(lazy.ask).remote(name))

# Nothing of ours keeps a global alive.
weights = np.ones(10**6)
weigh = tg.remote(lambda: weights[0])  # noqa: F821
assert tg.get(weigh.remote()) == 1
weakly = weakref.ref(weights)
del weights
assert weakly() is None


def connect():
    global connection
    connection = sqlite3.connect(":memory:")
    os.environ["SET_BY"] = "initializer"


def select(number):
    return connection.execute("select ?", [number]).fetchone()[0], os.environ["SET_BY"]


connect()
os.environ["SET_BY"] = "caller"
with Pool(1, connect) as pool:
    os.environ["SET_BY"] = "caller, again"
    assert pool.map(select, [7]) == [(7, "initializer")]
fails("select -> connection is a sqlite3.Connection", lambda: list(tg.imap(select, [7])))

# A file that is edited, and not reloaded, changes nothing.
tariff = module("tariff", "RATE = 1\ndef price(): return RATE\n")
pathlib.Path(tariff.__file__).write_text("RATE = 100\ndef price(): return -RATE\n")
assert tg.get(whole(tariff.price).remote()) == 1

# A method that was generated for a class, with something in it that no other process can load.
mapped = module(
    "mapped",
    """
import os
def only_in(pid):
    assert pid == os.getpid()
class Symbol:
    def __reduce__(self): return only_in, (os.getpid(),)
class Row: pass
exec("def __init__(self): self.kind = type(symbol).__name__", made := {"symbol": Symbol()})
Row.__init__ = made["__init__"]
""",
)
assert tg.get(whole(lambda: mapped.Row().kind).remote()) == "Symbol"

# A module may find itself by its name.
itself = module("itself", "import sys\nN = 1\ndef get(n): return getattr(sys.modules[__name__], n)")
itself.N = 2
assert tg.get(whole(itself.get).remote("N")) == 2


class Frozen(type):
    def __setattr__(cls, name, value):
        raise AttributeError(name)


class Limits(metaclass=Frozen):
    Count = typing.NewType("Count", int)
    table = {}  # noqa: RUF012


for Limits.table["most"] in (1, 2):
    assert (
        tg.get(whole(lambda: Limits.Count(Limits.table["most"])).remote()) == Limits.table["most"]
    )

# A runtime_env wins.
seen = tg.remote(lambda: os.environ["SET_BY"])
own = seen.options(runtime_env={"env_vars": {"SET_BY": "runtime_env"}})
assert tg.get([seen.remote(), own.remote()]) == ["caller, again", "runtime_env"]

# Memory that is shared on purpose stays so, as a global and as an argument.
segment = SharedMemory(create=True, size=48)
grids = [
    np.memmap("grid", "f8", "w+", shape=(2, 3)),
    np.ndarray((2, 3), "f8", segment.buf),
    np.frombuffer(multiprocessing.RawArray(ctypes.c_double, 6)).reshape(2, 3),
]
for grid in grids:
    view = grid.T[::-1]
    tg.get(whole(lambda: view.__setitem__((0, 0), 1)).remote())  # noqa: B023
    tg.get(whole(lambda given: given.fill(2)).remote(view[2]))
    list(tg.imap(lambda row: row.fill(3), [grid[:, 1]]))
    assert grid.tolist() == [[2, 3, 1], [2, 3, 0]], grid
grids = grid = view = None
segment.close(), segment.unlink()
counter = multiprocessing.RawValue(ctypes.c_int, 0)
tg.get(whole(lambda: setattr(counter, "value", 4)).remote())
assert counter.value == 4

# A generator in a global gives no number twice. One that is an argument keeps its state.
numpys, pythons = np.random.default_rng(0), random.Random(0)


def draw(_):
    time.sleep(0.005)
    return numpys.random(), pythons.random()


drawn = [each for _ in range(3) for each in tg.imap(draw, range(8))]
drawn += tg.get([tg.remote(draw).remote(0) for _ in range(8)])
assert len({number for pair in drawn for number in pair}) == 64
given = whole(lambda generator: generator.random()).remote(np.random.default_rng(0))
assert tg.get(given) == np.random.default_rng(0).random()

# A large value is followed through a sweep. A change that cannot be placed is an error.
table = {number: [number] for number in range(100_000)}
look_up = tg.remote(lambda: table[0][0])
refs = []
for table[0][0] in range(6):
    refs.append(look_up.remote())
assert tg.get(refs) == [0, 1, 2, 3, 4, 5]
refs = [look_up.remote() for _ in range(100)]
table[0][0] = "new"
refs += [look_up.remote() for _ in range(3)]
for _ in range(2):
    fails("table was changed in place", lambda: tg.get(refs))
assert tg.get([refs[0], look_up.remote()]) == [5, "new"]


@functools.singledispatch
def kind_of(_):
    return "other"


kind_of.register(int, lambda _: "int")
assert list(tg.imap(kind_of, [1, "a"])) == ["int", "other"]
print("done")
