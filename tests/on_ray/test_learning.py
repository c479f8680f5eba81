"""A map declares the memory that its calls have needed."""

import pytest

import tidegate as tg
from tests.support import MIB

pytestmark = pytest.mark.usefixtures("ray")

RAY_OPTIONS = {"_memory": 200 * MIB}


def declared_after_holding(mib):
    held = b"x" * (mib * MIB)
    del held
    return tg.get_runtime_context().get_assigned_resources().get("memory", 0)


def test_later_calls_declare_the_peak_but_no_more_than_a_node_has():
    declared = list(tg.imap(declared_after_holding, [250] * 8))
    assert (declared[0], declared[-1]) == (0, 200 * MIB)


def test_declaration_is_left_alone():
    assert set(tg.imap(declared_after_holding, [250] * 6, memory=MIB)) == {MIB}
