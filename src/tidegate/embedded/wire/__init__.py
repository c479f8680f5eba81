"""The messages between the embedded engine's processes.

Every driver, worker and node has a number from the head. Objects, tasks, actors, groups and blobs
(values in a store) have ids that their maker forms without asking: its number, then a counter.
"""

# ruff: noqa: F403

from __future__ import annotations

import functools
import operator
from typing import Any

import msgspec

from tidegate.embedded.wire.base import *
from tidegate.embedded.wire.base import Closed as Closed
from tidegate.embedded.wire.base import Message as Message
from tidegate.embedded.wire.config import *
from tidegate.embedded.wire.introspection import *
from tidegate.embedded.wire.nodes import *
from tidegate.embedded.wire.services import *
from tidegate.embedded.wire.work import *
from tidegate.embedded.wire.work import TookBack as TookBack


def _descendants(cls: type[Message]) -> list[type[Message]]:
    return [found for sub in cls.__subclasses__() for found in (sub, *_descendants(sub))]


# Only the head's loop can know these. A peer that could say `Closed` of itself would be heard on
# after the ledger had let it go.
_ON_THE_WIRE = [kind for kind in _descendants(Message) if kind not in (Closed, TookBack)]
_ANY_MESSAGE: Any = functools.reduce(operator.or_, _ON_THE_WIRE)

encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(list[_ANY_MESSAGE]).decode
