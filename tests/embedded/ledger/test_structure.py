"""The ledger's records are changed only by the parts that `model.py` names as their owners."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tidegate.embedded.ledger import model

LEDGER = Path(model.__file__).parent
MUTATORS = {"append", "clear", "move_to_end", "pop", "popitem", "remove", "setdefault", "update"}
NO_RECORDS = {"self", "down", "probe", "run", "survey"}
RECORD_OF = {
    "actor": "Actor",
    "group": "Group",
    "lease": "Lease",
    "node": "Node",
    "obj": "Obj",
    "sched_class": "SchedulingClass",
    "task": "Task",
    "worker": "Worker",
}
"""What a variable of this name always is. Any other may be any record with the field."""


def declared_owners():
    """Return, by field and then by record, the owner. A field that never changes has None."""
    owners, record, owner = defaultdict(dict), None, None
    for line in Path(model.__file__).read_text().splitlines():
        if found := re.match(r"class (\w+)", line):
            record, owner = found[1], None
        elif found := re.match(r"    # Owner: (\S+)$", line):
            owner = found[1]
            assert (LEDGER / owner).exists()
        elif found := re.match(r"    (\w+): ", line):
            owners[found[1]][record] = owner
    return owners


def changed_attributes(source):
    for node in ast.walk(ast.parse(source)):
        target = None
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
            target = node.func.value
        if isinstance(target, ast.Attribute):
            yield target


def trespasses(name, source):
    owners = declared_owners()
    for target in changed_attributes(source):
        holder = getattr(target.value, "id", None) or getattr(target.value, "attr", None)
        if holder in NO_RECORDS or target.attr not in owners:
            continue
        by_record = owners[target.attr]
        record = RECORD_OF.get(holder)
        allowed = [by_record[record]] if record in by_record else by_record.values()
        if not any(owner and name.startswith(owner) for owner in allowed):
            yield f"{name}:{target.lineno} changes {ast.unparse(target)}"


def test_each_field_is_changed_by_its_owner_alone():
    files = {str(path.relative_to(LEDGER)): path.read_text() for path in LEDGER.rglob("*.py")}
    assert [found for name, source in files.items() for found in trespasses(name, source)] == []


@pytest.mark.parametrize(
    "line", ["actor.state = 1", "del node.spares[1]", "lease.pool.owed.pop()", "task.order += 1"]
)
def test_planted_trespass_is_found(line):
    assert len(list(trespasses("work/tasks.py", line))) == 1
