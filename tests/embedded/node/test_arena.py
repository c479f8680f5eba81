from hypothesis import given
from hypothesis import strategies as st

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
