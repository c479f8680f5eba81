"""Which edits of a program change the keys of its calls. This needs no cluster."""

import importlib
import sys
import textwrap
import types

import cloudpickle
import pytest

from tidegate.cache.keys import Keyer
from tidegate.engine.specs import RuntimeEnv

SCRIPT = """
import abc, collections, contextlib, dataclasses, enum, functools, logging, re, threading, typing
from random import randint
import contextvars, struct, msgspec, numpy
import helpers
import package.deep
import tidegate
from helpers import imported

LIMIT = 10
UNUSED = 1
TABLE = {"a": [1, 2], "b": {"x", "y", "z"}}
PATTERN = re.compile("a+")
LOCK, log = threading.Lock(), logging.getLogger("job")
Pair = collections.namedtuple("Pair", "left right")
T = typing.TypeVar("T")

class Colour(enum.Flag):
    RED = 1
    BLUE = 2

@dataclasses.dataclass(frozen=True)
class Settings:
    depth: int = 3
    tags: list[str] = dataclasses.field(default_factory=lambda: ["new"])

class Base(abc.ABC, typing.Generic[T]):
    __slots__ = ("kept",)
    weight = 0.5
    def inherited(self): return 21
    @property
    def size(self): return 22
    @staticmethod
    def static(): return 23
    @classmethod
    def made(cls): return 24

class Model(Base[int]):
    'Be brief.'
    def __call__(self): return super().inherited()
    @functools.cached_property
    def lazy(self): return 25

def traced(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 31
    return wrapper

@traced
def decorated(): return 32

@functools.lru_cache
def remembered(): return 33

@contextlib.contextmanager
def opened(): yield 34

@functools.singledispatch
def dispatched(value): return 35

@dispatched.register
def _(value: int): return 36

@tidegate.remote(num_cpus=1)
def task(): return 37

@tidegate.remote
class Actor:
    def step(self): return 38

def adder(amount):
    return lambda x: x + amount

add = adder(41)
bound = functools.partial(pow, 42)
instance, method = Settings(43), Settings(44).__repr__
STEPS = {"first": lambda: 45}

class Inner(msgspec.Struct, rename="camel"):
    some_count: int = 71
    made: list = msgspec.field(default_factory=lambda: [72])

class Quoted:
    size = 73

class Plugin: pass

class Found(Plugin):
    size = 74

class Outer(typing.TypedDict):
    inner: list[Inner] | None
    quoted: "dict[str, Quoted]"

each = numpy.frompyfunc(lambda x: x + 75, 1, 1)
LAYOUT, MODE = struct.Struct("76s"), contextvars.ContextVar("mode", default=77)

def even(n): return n == 0 or odd(n - 1)
def odd(n): return n != 0 and even(n - 1)
def unused(): return 46

def work(x, scale=51, *, mode="fast"):
    first = x * 2
    second = first + 1
    import lazy
    from lazier import late
    class Local:
        def get(self): return 52
    try:
        pass
    except KeyError:
        return None
    with LOCK:
        log.debug("%s", max(first, second))
    return [
        LIMIT, TABLE, PATTERN, Pair, Colour.RED, Settings(), Model(), decorated, remembered, opened,
        dispatched, task, Actor, add, bound, instance, method, STEPS, even(2), randint, imported(),
        helpers.attribute(), package.deep.VALUE, lazy.value(), late(), [n + 53 for n in x],
        Outer, Plugin.__subclasses__(), each, LAYOUT, MODE,
    ]
"""
FILES = {
    "script.py": SCRIPT,
    "helpers.py": """
        FACTOR = 61
        _model, _memo, calls = None, {}, 0
        def imported(): return FACTOR
        def attribute():
            global _model, calls
            _model, _memo[1], calls = object(), 1, calls + 1
            return globals is None or 62
    """.replace("globals is None or ", "")
    + "    def idle(): return 63\n",
    "package/__init__.py": "",
    "package/deep.py": "from . import deeper\nVALUE = deeper.make\n",
    "package/deeper.py": "def make():\n    from .deepest import NUMBER\n    return 64\n",
    "package/deepest.py": "NUMBER = 65\n",
    "lazy.py": "def value(): return 66\n",
    "lazier.py": "def late(): return 67\ndef other(): return 68\n",
}
NUMBERS = [*range(21, 26), *range(31, 39), *range(41, 46), 51, 52, 53, 61, 62]
NUMBERS += [*range(64, 68), *range(71, 78)]
CHANGES = [
    *((str(number), str(number + 100)) for number in NUMBERS),
    ("LIMIT = 10", "LIMIT = 10.0"),
    ("[1, 2]", "[2, 1]"),
    ("[1, 2]", "(1, 2)"),
    ('"y"', '"w"'),
    ('"a+"', '"a*"'),
    ("left right", "right left"),
    ("RED = 1", "RED = 4"),
    ("int = 3", "int = 4"),
    ('["new"]', '["old"]'),
    ("frozen=True", "frozen=False"),
    ('"camel"', '"kebab"'),
    ("0.5", "0.25"),
    ("Be brief.", "Be thorough."),
    ("n != 0 and", "n != 1 and"),
    ('"fast"', '"exact"'),
    ("x * 2", "x + 2"),
    ("x * 2", "x * 2.0"),
    ("max(first, second)", "min(first, second)"),
    ("max(first, second)", "max(second, first)"),
    ("except KeyError", "except IndexError"),
    ("@traced\n", ""),
    ("UNUSED = 1", "def max(*numbers): return 0"),
    ("import helpers\n", "import lazier as helpers\n"),
    ("from random import randint", "from random import choice as randint"),
    ("(num_cpus=1)", "(num_returns=2)"),
    ("    with LOCK:\n        log", "    with LOCK:\n        pass\n    log"),
]
NO_CHANGES = [
    ("import abc", "# A comment, and lines that move all the rest.\n\n\nimport abc"),
    ("    first = x * 2\n", "    # Twice.\n\n    first = x * 2  # Yes.\n\n"),
    ("max(first, second))", "max(\n first,\n second,\n))"),
    ("x * 2\n    second", "x * 2; second"),
    ('{"x", "y", "z"}', '{"z", "y", "x"}'),
    ("UNUSED = 1", "UNUSED = 2"),
    ("46", "146"),
    ("63", "163"),
    ("68", "168"),
    ("(num_cpus=1)", "(num_cpus=2)"),
    (
        "def even(n): return n == 0 or odd(n - 1)\ndef odd(n): return n != 0 and even(n - 1)",
        "def odd(n): return n != 0 and even(n - 1)\ndef even(n): return n == 0 or odd(n - 1)",
    ),
    (
        "    weight = 0.5\n    def inherited(self): return 21",
        "    def inherited(self):\n        return 21\n    weight = 0.5",
    ),
    ("UNUSED = 1", "import lazy, lazier"),
    ("def unused()", "Colour.RED | Colour.BLUE, remembered(), dispatched(1.5)\ndef unused()"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs the program with an edit, from a folder of its own, and returns its `work`."""
    names = ["script", "helpers", "package", "lazy", "lazier"]

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in names]:
            del sys.modules[name]

    def run(old="", new="", as_module=False):
        forget()
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        texts = {name: textwrap.dedent(text) for name, text in FILES.items()}
        assert not old or sum(text.count(old) for text in texts.values()) == 1
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        if as_module:
            return importlib.import_module("script").work
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        main.__file__, namespace = str(folder / "script.py"), vars(main)
        exec(compile((folder / "script.py").read_text(), "script.py", "exec"), namespace)
        return namespace["work"]

    yield run
    forget()


def keyer_of(work):
    return Keyer(work, "work", RuntimeEnv(), {})


def key_of(work):
    return keyer_of(work).of_item(1).digest


@pytest.mark.parametrize("as_module", [False, True])
def test_edit_changes_the_key_if_and_only_if_it_is_reached(load, as_module):
    first = key_of(load(as_module=as_module))
    missed = [edit for edit in CHANGES if key_of(load(*edit, as_module)) == first]
    needless = [edit for edit in NO_CHANGES if key_of(load(*edit, as_module)) != first]
    assert (missed, needless) == ([], [])


def test_key_is_the_same_for_a_copy_and_after_pickling(load):
    work = load("LOCK, log = threading.Lock(),", "LOCK, log = None,")
    namespace = work.__globals__
    del namespace["dispatched"], namespace["remembered"], namespace["Model"].lazy
    for name in ("Outer", "each", "LAYOUT", "MODE"):  # A script cannot send these.
        del namespace[name]
    del namespace["randint"]  # Its copy has a generator of its own.
    before = key_of(work)
    pickled = cloudpickle.dumps(work)
    assert before == key_of(work) == key_of(cloudpickle.loads(pickled))


def test_module_that_is_used_as_a_whole_counts_as_a_whole(load):
    by_name = "helpers.attribute()", "getattr(helpers, mode)()"
    work = load(*by_name)
    before = key_of(work)
    work.__globals__["helpers"].idle = lambda: 0
    assert key_of(work) != before


def test_command_line_counts_for_code_that_reads_it(monkeypatch):
    def work(x):
        return sys.argv[1]

    before = key_of(work), key_of(abs)
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--fast"])
    assert (key_of(work) == before[0], key_of(abs) == before[1]) == (False, True)


def test_version_of_a_library_counts(monkeypatch):
    import numpy

    def work(x):
        return numpy.sqrt(x)

    before = key_of(work)
    monkeypatch.setattr(numpy, "__version__", "0.1")
    assert key_of(work) != before


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("LIMIT = 10", "LIMIT = [(n for n in 'a')]", r"LIMIT\[0\] is a generator"),
        ("FACTOR = 61", "import select; FACTOR = select.poll()", r"helpers\.FACTOR is a select"),
        ("def value(): return 66", "import no_such_thing", "import lazy.*no_such_thing"),
    ],
)
def test_code_that_cannot_be_keyed_is_refused_by_name(load, old, new, text):
    with pytest.raises(TypeError, match=text):
        key_of(load(old, new))
