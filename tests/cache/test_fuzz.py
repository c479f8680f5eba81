"""A damaged cache gives the right value or none, takes new values, and can be cleared."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.damage import ROUNDS, damaged
from tidegate.cache import index, upkeep
from tidegate.cache.store import Store

VALUES = {bytes([n]) * 16: bytes([n]) * (5000 if n == 7 else n) for n in range(1, 12)}


def fill(store):
    store.put("work", [(key, [value]) for key, value in VALUES.items()])


def read(store):
    found = {key: value for key in VALUES if (value := store.get(key)) is not None}
    assert found.items() <= VALUES.items()
    return found


@pytest.mark.filterwarnings("ignore::tidegate.exceptions.TidegateWarning")
@pytest.mark.parametrize("use", [read, upkeep.shares, upkeep.trim, upkeep.clear])
def test_damaged_index_gives_no_wrong_value_and_stops_no_work(tmp_path, use):
    folder, path = tmp_path / "cache", tmp_path / "cache" / index.INDEX
    with contextlib.closing(Store(str(folder))) as store:
        fill(store)
    whole, first = path.read_bytes(), ROUNDS * len(use.__name__)
    for seed in range(first, first + ROUNDS // 4):
        shutil.rmtree(folder)
        folder.mkdir(0o700)
        path.touch(0o600)
        path.write_bytes(damaged(whole, seed))
        print("seed", seed)
        try:
            store = Store(str(folder))
        except ValueError as error:
            assert "Upgrade tidegate" in str(error)  # The damage hit the format's number.
            continue
        with contextlib.closing(store):
            try:
                use(store)
            except sqlite3.OperationalError:  # The command then says to clear the cache.
                assert use is upkeep.trim
            fill(store)
            assert read(store) == VALUES or use is not upkeep.clear
