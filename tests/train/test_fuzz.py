"""A damaged checkpoint gives its first rounds as they were, or an error that says what to do."""

import contextlib

import pytest

from tests.damage import ROUNDS, damaged
from tidegate.train._checkpoints.log import FILE_NAME, Checkpoint

JOB = {"parameters": {"max_depth": 3}}
RECORDS = [{"round": number, "trees": "x" * 20 * number} for number in range(12)]


@pytest.fixture
def nothing_is_left():
    """This starts no cluster, and so needs no network namespace."""


def test_damaged_checkpoint_resumes_from_a_true_round_or_is_refused(tmp_path, monkeypatch):
    def finish():
        with contextlib.closing(Checkpoint(tmp_path)) as checkpoint:
            done = checkpoint.rounds
            assert done == RECORDS[: len(done)]
            checkpoint.claim(JOB)
            for record in RECORDS[len(done) :]:
                checkpoint.append(record)
        return len(done)

    monkeypatch.setattr("os.fsync", lambda _: None)
    finish()
    path, kept = tmp_path / FILE_NAME, set()
    whole = path.read_bytes()
    for seed in range(ROUNDS):
        print("seed", seed)
        path.write_bytes(data := damaged(whole, seed))
        try:
            kept.add(finish())
        except ValueError as error:
            assert "is damaged at byte" in str(error) or "is not a checkpoint" in str(error)
            assert path.read_bytes() == data
        else:
            assert path.read_bytes() == whole
    assert len(kept) > 5
