import contextlib
import sys

from tidegate.embedded.worker.recursion import is_plain_wait


def test_only_a_with_or_try_of_the_users_guards_a_wait():
    def waits():
        return is_plain_wait(sys._getframe(1), outermost)

    outermost = sys._getframe(1).f_code
    assert [waits(), *[waits() for _ in "a"], *(waits() for _ in "a")] == [True] * 3
    with contextlib.nullcontext():
        assert [waits(), *[waits() for _ in "a"], *(waits() for _ in "a")] == [False] * 3
