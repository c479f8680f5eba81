"""Generated programs, each against a plain loop. `make test-programs` runs 10,000."""

import pytest

from tests.usercode import programs


@pytest.mark.parametrize("way", programs.WAYS)
def test_every_interface_sees_what_its_caller_saw(way):
    first = 40 * programs.WAYS.index(way)
    assert programs.run(range(first, first + 40), way) == ["40 agree"]
