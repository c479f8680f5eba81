"""Arguments count by their content, and alike in every process."""

import collections
import datetime
import decimal
import fractions
import os
import pathlib
import pickle
import subprocess
import sys
import types
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from tidegate.cache.keys import Keyer
from tidegate.engine.specs import RuntimeEnv

KEYER = Keyer(abs, "abs", RuntimeEnv(), {})
WORDS = [f"word {number}" for number in range(30)]


def key(value):
    digest = KEYER.of_item(value).digest
    assert digest == KEYER.of_call((value,), {}, may_wait=False).digest
    return digest.hex()


class Tags(set):
    pass


def circle(length):
    nodes = [[] for _ in range(length)]
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        node.append(following)
    return nodes[0]


def table(**changes):
    columns = {
        "n": [1, 2],
        "x": [0.5, np.nan],
        "s": ["a", None],
        "o": [{"b", "c", "d"}, (1,)],
        "c": pd.Categorical(["u", "v"]),
        "m": pd.array([1, None], "Int64"),
        "t": pd.date_range("2020-01-01", periods=2, tz="UTC"),
    }
    return pd.DataFrame(columns | changes)


def different_values():
    grid = np.arange(6).reshape(2, 3)
    return [
        *(None, True, 1, 1.0, 1 + 0j, "1", b"1", bytearray(b"1"), 0.0, -0.0, 2**80, "\ud800"),
        *([], (), {}, set(), frozenset(), [[]], [()], [1], (1,), {1}, [1, 2], [[1], 2], [1, [2]]),
        *(["ab", "c"], ["a", "bc"], "a" * 100, "a" * 101, {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        *({"a": [1]}, {"a": [2]}, set(WORDS), Tags(WORDS), {frozenset(WORDS): 1}),
        *(collections.OrderedDict(a=1), collections.Counter(a=1), {"a": 1}, collections.deque([1])),
        *(collections.defaultdict(list), collections.defaultdict(int), range(3), range(4)),
        *(decimal.Decimal("1.0"), decimal.Decimal("1.00"), fractions.Fraction(1), uuid.UUID(int=1)),
        *(datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)),
        *(pathlib.Path("1"), types.SimpleNamespace(a=1), types.SimpleNamespace(a=2), int, float),
        *(circle(1), circle(2), len, np.sin, np.cos, "a".upper, "b".upper, "a".lower),
        *(grid, grid.T, grid.ravel(), grid.astype(float), grid.view(float), grid.astype(">i8")),
        *(np.int64(1), np.array(1), np.array([1]), np.zeros((0, 2)), np.zeros((2, 0))),
        *(np.array(["a"]), np.array(["a"], object)),
        *(np.array([text], "T") for text in ("a", "b" * 99) if hasattr(np, "strings")),  # NumPy 2.
        *(
            np.array([1], "M8[s]"),
            np.array([1], "M8[ms]"),
            np.zeros(1, "i1,i8"),
            np.ones(1, "i1,i8"),
        ),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(
            np.random.default_rng(0),
            np.random.default_rng(1),
            scipy.sparse.csr_array(grid),
        ),
        *(table(), table()[::-1], table().iloc[:, ::-1], table().set_index(["n", "s"])),
        *(table(n=[1, 3]), table(n=[1.0, 2.0]), table(s=["a", ""]), table(m=pd.array([1, 0]))),
        table(c=pd.Categorical(["u", "v"], ordered=True)),
        table(c=pd.Categorical(["u", "v"], ["u", "v", "w"])),
        table(t=pd.date_range("2020-01-01", periods=2, tz="UTC").tz_convert("Asia/Tokyo")),
        *(table().rename_axis("row"), table()["n"], table()["n"].rename("k"), pd.Index([1, 2])),
        *(pa.array([1, 2]), pa.array([1, None]), pa.array([1, 0]), pa.array([1, 2], "int8")),
        *(pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode()),
        *(pa.table({"a": [1]}), pa.table({"b": [1]}), pa.table({"a": [1]}, metadata={"k": "v"})),
    ]


def test_different_values_have_different_keys():
    by_key = collections.defaultdict(list)
    for value in different_values():
        by_key[key(value)].append(value)
    assert [same for same in by_key.values() if len(same) > 1] == []


def test_keys_are_the_same_in_other_processes_and_after_pickling():
    ours = list(map(key, different_values()))
    program = f"from {__name__} import *; print(*map(key, different_values()))"
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    copies = [key(pickle.loads(pickle.dumps(value, 5))) for value in different_values()]
    trios = zip(different_values(), ours, theirs.split(), copies, strict=True)
    assert [value for value, *keys in trios if len(set(keys)) > 1] == []


def test_identity_and_layout_in_memory_do_not_count():
    shared, grid = ["x" * 5], np.arange(600_000).reshape(600, 1000)
    padded = np.dtype("i1,i8", align=True)
    dirty = np.full(16, 255, "u1").view(padded)
    dirty[0] = 0, 0
    pieced, used = table()[["n"]], table()
    for name in list(used)[1:]:
        pieced[name] = used[name]
    used["c"].cat.codes, used["t"].dt.year, used.index.is_unique, repr(used)
    hidden = pd.arrays.IntegerArray(np.array([1, 99]), np.array([False, True]))
    for one, other in [
        ([shared, shared], [["xxxxx"], ["".join("xxxxx")]]),
        (set(WORDS), set(WORDS[::-1] + list(range(99))) - set(range(99))),
        (grid, np.asfortranarray(grid)),
        (grid[::2, 1::3], grid[::2, 1::3].copy()),
        (dirty, np.zeros(1, padded)),
        (table(), pieced),
        (table(), used),
        (table(), table(m=hidden)),
        (pa.array([None, "a", "b", "c"])[1:3], pa.array(["a", "b"])),
        (pa.chunked_array([[1], [2, 3]]), pa.chunked_array([[1, 2, 3]])),
    ]:
        assert key(one) == key(other), one


def test_tensors_count_by_their_values():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    layer = torch.nn.Linear(2, 2)
    values = [grid, grid.T, grid + 1, grid.bfloat16(), grid.to_sparse(), grid[0, 1], grid[:0]]
    values += [grid.clone().requires_grad_(), layer, torch.nn.Linear(2, 2)]
    assert len(set(map(key, values))) == len(values)
    assert [key(pickle.loads(pickle.dumps(value))) for value in values] == list(map(key, values))
    assert key(grid[:, 1]) == key(torch.tensor([1.0, 4.0]))


ATOMS = st.none() | st.booleans() | st.integers(-2, 2) | st.text("ab", max_size=2)
TREES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(ATOMS, inner, max_size=3)
    ),
)


@given(st.lists(TREES, min_size=2, max_size=12))
def test_keys_are_equal_just_if_the_values_print_alike(trees):
    assert len(set(map(key, trees))) == len(set(map(repr, trees)))


def test_value_that_is_nested_too_deeply_is_refused():
    with pytest.raises(TypeError, match="item is a list, which is nested too deeply"):
        key(circle(5000))
