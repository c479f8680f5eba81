from pathlib import Path

from tests.released.surface import surface


def test_all_that_was_released_is_still_there():
    released = Path(__file__).with_name("surface.txt").read_text().splitlines()
    now = surface()
    now |= {line.replace("=)", ")") for line in now}  # An argument may gain a default.
    assert len(released) > 500
    assert [line for line in released if line not in now] == []
