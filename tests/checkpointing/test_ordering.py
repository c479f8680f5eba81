from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from tidegate.checkpointing import ordering


def order_of_running(arrivals):
    line, ran, queue = ordering.Line(0), [], deque(arrivals)
    while queue:
        number = queue.popleft()
        try:
            assert line.run(number, lambda number=number: ran.append(number) or number) == number
        except ordering.TooEarly:
            queue.append(number)
    return ran


@given(st.permutations(range(8)))
def test_calls_that_come_in_any_order_run_in_their_own(arrivals):
    assert order_of_running(arrivals) == list(range(8))


def test_calls_that_never_come_hold_the_others_up_only_once(monkeypatch):
    monkeypatch.setattr(ordering, "_PATIENCE_S", 0.01)
    assert order_of_running([7, 0, 4, 2, 5]) == [0, 2, 4, 5, 7]
