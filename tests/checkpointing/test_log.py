"""The stored format."""

import contextlib
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.damage import ROUNDS, damaged
from tidegate.checkpointing import history, log
from tidegate.checkpointing.log import Log, Owner

OWNER = Owner(b"code", b"arguments", "run", b"actor")


def opened(folder):
    return contextlib.closing(Log(str(folder), 0))


def write(folder, count, size=10):
    with opened(folder) as writer:
        writer.read()
        writer.start_file(OWNER)
        for number in range(count):
            writer.begin((1, number))
            writer.save([((1, number), b"reply %d" % number)], [b"%d;" % number, bytes(size)])


def test_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    with opened(tmp_path) as reader:
        assert reader.read() == b"2;" + bytes(10)
        assert reader.owner == OWNER and reader.history.replies[1, 2] == b"reply 2"


def test_a_later_version_and_other_files_are_refused(tmp_path):
    for text, why in (b"tidegate actor 2\n", "later tidegate"), (b"notes " * 99, "No save"):
        (tmp_path / "0.log").write_bytes(text)
        with opened(tmp_path) as reader, pytest.raises(ValueError, match=why):
            reader.read()


def test_the_files_stay_short_and_each_save_has_one_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_ROOM_BYTES", 0)
    for count in range(2, 12):
        (folder := tmp_path / str(count)).mkdir()
        write(folder, count, size=10_000)
        assert sum(path.stat().st_size for path in folder.iterdir()) < 70_000
        for path in folder.glob("*.log"):
            path.write_bytes(path.read_bytes().replace(b"%d;\0" % (count - 1), b"X" * 3))
        with opened(folder) as reader:
            assert reader.read() == b"%d;" % (count - 2) + bytes(10_000)
            assert reader.has_passed_over and not reader.history.counts((1, count - 1))


def test_damage_gives_a_state_that_was_saved_or_an_error(tmp_path):
    write(tmp_path, 20)
    whole, found = (tmp_path / "0.log").read_bytes(), set()
    for seed in range(ROUNDS):
        (tmp_path / "0.log").write_bytes(damaged(whole, seed))
        with opened(tmp_path) as reader, contextlib.suppress(ValueError):
            found.add(reader.read())
    saved = {b"%d;" % number + bytes(10) for number in range(20)}
    assert len(found) > 10 and found <= {None, *saved}


@given(st.lists(st.integers(0, 12)))
def test_the_history_counts_just_the_saved_calls(numbers):
    kept = history.History()
    for number in numbers:
        kept.save([((1, number), b"")])
    again = history.History(kept.flat())
    assert {number for number in range(14) if again.counts((1, number))} == set(numbers)


def test_replies_have_a_bound_past_which_a_call_still_counts():
    kept = history.History()
    for number in range(50):
        kept.save([((1, number), bytes(history.MAX_REPLIES_BYTES // 10))])
    assert list(kept.replies) == [(1, number) for number in range(41, 50)] and kept.counts((1, 0))


def test_a_damaged_save_is_told_of_though_later_calls_changed_nothing(tmp_path):
    with opened(tmp_path) as writer:
        writer.read()
        writer.start_file(OWNER)
        for number, state in enumerate([b"first", b"second", b"second"]):
            writer.save([((1, number), b"")], [state])
    path = tmp_path / "0.log"
    path.write_bytes(path.read_bytes().replace(b"second", b"XXXXXX"))
    with opened(tmp_path) as reader:
        assert reader.read() == b"first" and reader.has_passed_over
