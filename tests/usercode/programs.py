"""Seeded programs that keep state in every kind of place, and change it at random moments.

Each is judged by a plain loop: just before a call is sent, the caller makes it too.

    python -m tests.usercode.programs FIRST COUNT [WAY]   # WAY: copy, template, fresh, joined or ray
    python -m tests.usercode.programs SEED 0              # prints that program
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

WAYS = ("copy", "template", "fresh", "joined")
_PER_PROCESS = 50


class Kind(NamedTuple):
    """`@` is a name of its own, `$.` the way to its module, and `#` a number."""

    make: str
    read: str
    changes: tuple[str, ...]


def kind(make, read, *changes):
    return Kind(textwrap.dedent(make).strip(), read, changes)


IN_MODULES = [
    kind("@ = 1", "$.@", "$.@ = #", "$.@ = str(#)", "$.@ = None"),
    kind("@ = {'a': 1}", "sorted($.@.items())", "$.@['a'] = #", "$.@['k#'] = 0", "$.@ = {'b': #}"),
    kind("@ = [[0], {1}]", "repr($.@)", "$.@[0].append(#)", "$.@[1] = {#}", "$.@.append(1.0)"),
    kind(
        """
        @Rate = 1
        class @Fixed(type):
            def __setattr__(cls, name, value): raise AttributeError(name)
        class @(metaclass=@Fixed):
            table = {}
            def rate(): return @Rate
        """,
        "(dict($.@.table), $.@.rate())",
        *("$.@.table['a'] = #", "$.@Rate = #"),
    ),
    kind("@ = list(range(500))", "sum($.@)", "$.@[7] = #", "$.@.append(#)"),
    kind(
        "@ = [{'n': [n]} for n in range(50)]; @Picked = @[3]['n']",
        "(repr($.@), [row['n'] is $.@Picked for row in $.@[:9]])",
        *("$.@Picked.append(#)", "$.@[40]['n'][0] = #", "$.@Picked = $.@[# % 9]['n']"),
    ),
    kind(
        """
        class @Node:
            __slots__ = 'rows', 'tag', 'weights', '__dict__'
            def __init__(self, n): self.rows, self.tag, self.weights = @, -n, np.zeros(1)
            def shown(self): return self.tag, self.weights[0], vars(self).copy(), self.rows is @
        @ = []
        @ += map(@Node, range(40))
        @Last = @[-1]
        """,
        "([each.shown() for each in $.@], $.@Last is $.@[-1])",
        *("$.@[5].tag = #", "$.@Last.more = [#]", "$.@[9].weights[0] = #", "$.@Last = $.@[0]"),
    ),
    kind("@ = np.zeros(4)", "$.@.tolist()", "$.@[1] = #", "$.@ += 1", "$.@ = np.ones(2) * #"),
    kind("@ = argparse.Namespace(lr=0)", "vars($.@).copy()", "$.@.lr = #", "$.@.more = [#]"),
    kind("", "getattr($.@Holder, 'late', 0)", "$.@Holder.late = #", "drop($.@Holder, 'late')"),
    kind(
        """
        class @:
            rate = 1
            table = {}
            def __init__(self): self.rate = type(self).rate
            def twice(self): return 2 * self.rate
        """,
        "($.@().twice(), dict($.@.table))",
        *("$.@.rate = #", "$.@.table['a'] = #", "$.@.twice = lambda self: -self.rate * #"),
    ),
    kind(
        """
        @@dataclasses.dataclass
        class @Options:
            depth: int = 3
            tags: list = dataclasses.field(default_factory=list)
        @ = @Options()
        """,
        "(dataclasses.astuple($.@), type($.@) is $.@Options)",
        *("$.@.depth = #", "$.@.tags.append(#)", "$.@ = $.@Options(#)"),
    ),
    kind(
        """
        def @Make():
            count = 0
            def get(): return count
            def put(value):
                nonlocal count
                count = value
            return get, put
        @, @Put = @Make()
        """,
        "$.@()",
        *("$.@Put(#)", "$.@, $.@Put = $.@Make()"),
    ),
    kind(
        """
        @Model = None
        def @Load(size):
            global @Model
            @Model = {'size': size}
        def @(): return @Model
        """,
        "repr($.@())",
        "$.@Load(#)",
    ),
    kind(
        """
        def @(factor=2, *, extra=[]): return factor, list(extra), vars(@).get('note')
        """,
        "$.@()",
        *("$.@.__defaults__ = (#,)", "$.@.__kwdefaults__['extra'].append(#)", "$.@.note = #"),
    ),
    kind(
        """
        @ = {}
        def @Register(function):
            @[len(@)] = function
        """,
        "[each(1) for each in $.@.values()]",
        *("$.@Register(lambda x: x + #)", "$.@Register(functools.partial(max, #))", "$.@.clear()"),
    ),
    kind(
        """
        class @:
            known = []
            def __init_subclass__(cls, *, size): @.known.append((cls, size))
        """,
        "([c.__name__ for c in $.@.__subclasses__()], [(c.n, s) for c, s in $.@.known])",
        "types.new_class('Sub#', ($.@,), {'size': #}, lambda ns: ns.update(n=#))",
    ),
    kind(
        """
        @Missing = object()
        @ = {'a': @Missing, 'b': 1}
        """,
        "[value is $.@Missing for value in $.@.values()]",
        *("$.@['b'] = $.@Missing", "$.@['a'] = #", "$.@['k#'] = $.@Missing"),
    ),
    kind(
        """
        @Rate = 1
        @@functools.lru_cache
        def @(x): return x * @Rate
        """,
        "$.@(3)",
        "$.@Rate = #; $.@.cache_clear()",
    ),
    kind(
        """
        @@functools.singledispatch
        def @(x): return 'any'
        """,
        "($.@(1), $.@('a'))",
        *("$.@.register(int, lambda x: #)", "$.@.register(str, lambda x: -#)"),
    ),
    kind(
        """
        class @Colour(enum.Enum):
            RED = 1
            BLUE = 2
        @ = @Colour.RED
        """,
        "($.@.name, $.@ is $.@Colour.BLUE)",
        *("$.@ = $.@Colour.BLUE", "$.@ = $.@Colour.RED"),
    ),
    kind(
        """
        @Rate = 1
        @@contextlib.contextmanager
        def @Opened(): yield @Rate
        def @():
            with @Opened() as rate: return rate
        """,
        "$.@()",
        *("$.@Rate = #", "$.@ = lambda: -#"),
    ),
    kind(
        "@ = np.memmap(scratch('@'), 'i8', 'w+', shape=4)[::-2] if __name__ == '__main__' else [0]",
        "len($.@)",
        "$.@ = np.memmap(scratch('@#'), 'i8', 'w+', shape=1 + # % 5)",
    ),
]
OF_THE_PROCESS = [
    kind("", "os.getenv('@')", "os.environ['@'] = str(#)", "os.environ.pop('@', None)"),
    kind("", "os.getcwd()", "os.chdir(folder(#))"),
    kind("", "sys.argv[1:]", "sys.argv[1:] = ['--n=#']"),
    kind("", "str(decimal.Decimal(1) / 7)", "decimal.getcontext().prec = 1 + # % 30"),
    kind("", "sys.getrecursionlimit()", "sys.setrecursionlimit(1000 + #)"),
    kind("", "csv.field_size_limit()", "csv.field_size_limit(#)"),
    kind("", "repr(np.ones(1) / 3)", "np.set_printoptions(precision=1 + # % 7)"),
    kind(
        "",
        "is_an_error()",
        *(f"warnings.simplefilter('{a}', BytesWarning)" for a in ("error", "ignore")),
        "warnings.simplefilter('error', (BytesWarning, EncodingWarning))",
    ),
]
HEADER = """
import argparse, contextlib, csv, dataclasses, decimal, enum, functools, os, sys, types, warnings
import numpy as np
from support import drop, folder, is_an_error, scratch
"""
SUPPORT = """
import os, warnings
HERE = os.path.dirname(__file__)
def scratch(name): return os.path.join(HERE, name)
def folder(number):
    os.makedirs(path := scratch(f"folder{number % 3}"), exist_ok=True)
    return path
def drop(owner, name):
    if name in vars(owner): delattr(owner, name)
def is_an_error():
    try:
        warnings.warn("", BytesWarning)
    except BytesWarning:
        return True
"""
INTERFACES = {
    "remote": "[task.remote(0)]",
    "options": "[task.options(max_retries=0).remote(0)]",
    "cached task": "[task.options(cache=KEPT).remote(0)]",
    "as an argument": "[apply.remote(probe)]",
    "in an object": "[apply.remote(Probe())]",
    "in a stored object": "[apply.remote(stored)]",
    "nested": "[outer.remote()]",
    "actor": "[tg.remote(Probe).remote().look.remote()]",
    "imap": "list(tg.imap(probe, [0, 1]))",
    "imap of a class": "list(tg.imap(Probe, [0, 1]))",
    "imap of a closure": "list(tg.imap(functools.partial(lambda f, n: f(n), probe), [0, 1]))",
    "cached imap": "list(tg.imap(probe, [0, 1], cache=KEPT))",
    "Pool.map": "pool.map(probe, [0, 1])",
    "Pool.apply_async": "[pool.apply_async(Probe().look)]",
    "submit": "[executor.submit(probe, 0)]",
    "Executor.map": "list(executor.map(lambda n: probe(n), [0, 1]))",
    "joblib": "parallel(joblib.delayed(probe)(n) for n in (0, 1))",
}
CALLS = """
class Probe:
    def __call__(self, number): return probe(number)
    def look(self): return probe(0)
task = tg.remote(probe)
outer = tg.remote(lambda: tg.get(task.remote(0)))
apply = tg.remote(lambda function: function(0))
stored = tg.put(Probe())
"""
DRIVER = """
import os, sys, types
import joblib, numpy, tidegate as tg
from tidegate.util.joblib import register_ray
from tidegate.util.multiprocessing import Pool
way, *seeds = sys.argv[1:]
if way == "template":
    import socket
    hazard = socket.socketpair()
tg.init(**{"fresh": {"preload": False}, "ray": {"engine": "ray"}}.get(way, {}))
assert way != "copy" or "a copy of its driver" in tg.explain("workers"), tg.explain("workers")
register_ray()
here, failures = os.getcwd(), []

def value_of(each):
    if isinstance(each, tg.ObjectRef):
        return tg.get(each)
    return each.result() if hasattr(each, "result") else each.get() if hasattr(each, "get") else each

with Pool(2) as pool, tg.util.Executor(2) as executor:
    for seed in seeds:
        # One session runs many programs, as a notebook does that is never restarted.
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        sent = []
        vars(script).update(
            tg=tg, joblib=joblib, pool=pool, executor=executor, sent=sent, KEPT=f"{here}/kept",
            parallel=joblib.Parallel(2, backend="ray"),
        )
        try:
            with open(path := f"{here}/program{seed}.py") as file:
                exec(compile(file.read(), path, "exec"), vars(script))
            for interface, wanted, results in sent:
                for found in map(value_of, results):
                    assert found == wanted, f"{interface} gave {found}, and the loop {wanted}"
        except Exception as error:
            failures.append(f"seed {seed}: {type(error).__name__}: {error}")
print(*failures, f"{len(seeds) - len(failures)} agree", sep="\\n")
"""


def files_of(seed):
    rng = random.Random(seed)
    modules = {f"lower{seed}": HEADER, f"upper{seed}": HEADER + f"import lower{seed}\n"}
    script = HEADER + f"import lower{seed}, upper{seed}\n"
    reads, changes = [], []

    def filled(text, name, module):
        text = text.replace("@@", "\0").replace("$.", f"{module}." if module else "")
        return text.replace("@", name).replace("\0", "@")

    for number in range(rng.randint(1, 5)):
        name, module = f"v{seed}_{number}", rng.choice(["", "", *modules])
        chosen = rng.choice(IN_MODULES if rng.random() < 0.8 else OF_THE_PROCESS)
        make = filled(chosen.make or "class @Holder: pass", name, "") + "\n"
        read = filled(chosen.read, name, module)
        reader = rng.choice(["directly", "own module", "upper module", "inner import", "method"])
        if module:
            modules[module] += make
        else:
            script += make
        if module and reader == "own module":
            modules[module] += f"def read_{name}(): return {filled(chosen.read, name, '')}\n"
            script += f"from {module} import read_{name}\n"
        elif module.startswith("lower") and reader == "upper module":
            modules[f"upper{seed}"] += f"def read_{name}(): return {read}\n"
            script += f"read_{name} = lambda: upper{seed}.read_{name}()\n"
        elif module and reader == "inner import":
            script += f"def read_{name}():\n    import {module}\n    return {read}\n"
        elif reader == "method":
            script += f"class Reader_{name}:\n    def read(self): return {read}\n"
            script += f"read_{name} = Reader_{name}().read\n"
        else:
            script += f"def read_{name}(): return {read}\n"
        reads.append(f"read_{name}()")
        changes += [filled(change, name, module) for change in chosen.changes]
    script += f"def probe(_): return [{', '.join(reads)}]\n" + CALLS
    for _ in range(rng.randint(4, 12)):
        step = rng.random()
        if step < 0.5:
            script += rng.choice(changes).replace("#", str(rng.randint(2, 99))) + "\n"
        elif step < 0.93:
            interface = rng.choice(list(INTERFACES))
            script += f"sent.append(({interface!r}, probe(0), {INTERFACES[interface]}))\n"
        else:
            script += "tg.wait([task.remote(0)])\n"
    script += "sent.append(('remote', probe(0), [task.remote(0)]))\n"
    return {f"program{seed}": script, **modules}


@contextlib.contextmanager
def _environment(way):
    if way != "joined":
        yield os.environ
        return
    from tidegate.cluster_utils import Cluster

    with Cluster(True, False, {"num_cpus": 2}) as cluster:
        yield {**os.environ, "TIDEGATE_ADDRESS": cluster.address}


def run(seeds, way):
    """Return a line for each program that disagrees with its loop, and one that counts the rest."""
    with tempfile.TemporaryDirectory() as folder, _environment(way) as environ:
        files = {"driver": DRIVER, "support": SUPPORT}
        for seed in seeds:
            files |= files_of(seed)
        for name, text in files.items():
            Path(folder, f"{name}.py").write_text(text)
        command = [sys.executable, "driver.py", way, *map(str, seeds)]
        done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def main(first, count, way=None):
    first, count, has_failed = int(first), int(count), False
    for name, text in files_of(first).items() if not count else ():
        print(f"# {name}.py{text}")
    for turn, start in enumerate(range(first, first + count, _PER_PROCESS)):
        seeds = range(start, min(start + _PER_PROCESS, first + count))
        chosen = way or WAYS[turn % len(WAYS)]
        lines = run(seeds, chosen)
        print(f"{seeds}, {chosen}:", *lines, sep="\n  ", flush=True)
        has_failed |= len(lines) > 1
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
