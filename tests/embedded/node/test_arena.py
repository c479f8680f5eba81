import os

from hypothesis import given
from hypothesis import strategies as st

from tidegate._os import pages
from tidegate.embedded.node.arena import Arena


@given(st.lists(st.integers(-20, 40_000), max_size=60))
def test_arena_never_overlaps_and_joins_what_is_freed(steps):
    arena, taken = Arena(200_000), {}
    for step in steps:
        if step <= 0 and taken:
            arena.free(offset := list(taken)[-step % len(taken)])
            del taken[offset]
        elif step > 0 and (offset := arena.allocate(step)) is not None:
            assert all(offset + step <= o or o + size <= offset for o, size in taken.items())
            taken[offset] = step
    for offset in taken:
        arena.free(offset)
    assert arena.allocate(200_000) == 0


def test_under_strict_overcommit_a_block_has_its_pages_or_is_refused(monkeypatch):
    monkeypatch.setattr(pages, "is_overcommit_strict", lambda: True)
    arena = Arena(1 << 22)
    assert arena.allocate(1 << 20) == 0
    assert os.fstat(arena.fd).st_blocks * 512 >= 1 << 20
    with monkeypatch.context() as patch:
        patch.setattr(pages, "reserve", lambda *_: False)
        assert arena.allocate(1 << 20) is None
    assert arena.allocate(3 << 20) == 1 << 20
