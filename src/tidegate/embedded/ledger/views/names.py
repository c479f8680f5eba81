"""How sentences refer to work and to what it asks for."""

from __future__ import annotations

from tidegate.debugging.wording import group_title
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.model import Group, SchedulingClass, Task, Work
from tidegate.embedded.ledger.resources import describe


def function_of(work: Work) -> str:
    return work.definition.spec.name if isinstance(work, Task) else work.spec.class_name


def name_of(ids: Ids, work: Work) -> str:
    kind = "task" if isinstance(work, Task) else "actor"
    return f"{kind} {function_of(work)} ({ids.hex(work.id)})"


def group_name(ids: Ids, group: Group) -> str:
    return group_title(ids.hex(group.id), group.spec.name)


def needs_of(work: Work, sched_class: SchedulingClass) -> str:
    needs = "a node with CPUs" if sched_class.wants_cpu_node else describe(work.demand)
    labels = sched_class.placement.labels
    return f"{needs} and labels {dict(labels)}" if labels else needs
