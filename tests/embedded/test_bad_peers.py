import os
import random

import msgspec
import pytest

import tidegate as tg
from tidegate.embedded import wire
from tidegate.embedded.transport import folder, sockets
from tidegate.embedded.transport.link import Link


@pytest.mark.parametrize("target", ["head", "1"], ids=["head", "node"])
def test_bad_frames_cost_only_their_sender(embedded, target):
    kept, rng = tg.put(bytes(10**6)), random.Random(0)
    frames = [b"\xff\xff\xff\xff", *(b"\x08\0\0\0" + rng.randbytes(8) for _ in range(50))]
    for frame in frames:
        link = Link(sockets.connect(folder.find("auto"), target))
        link.socket.send(frame)
        assert link.next_message(30) is None
        assert link.ended
    assert tg.get(tg.remote(len).remote(kept)) == 10**6


@pytest.mark.parametrize("message", [wire.Heartbeat(), wire.Submit(1, 2, b"", [], [], 0)])
def test_message_that_makes_no_sense_costs_only_its_sender(embedded, message):
    link = Link(sockets.connect(folder.find("auto"), "head"))
    link.send([wire.Join(tg.__version__, os.getpid(), None)])
    assert link.next_message(30).error is None
    link.send([message])
    assert link.next_message(30) is None
    assert link.ended
    assert tg.get(tg.remote(abs).remote(-1)) == 1


def test_other_version_is_told_so(embedded):
    link = Link(sockets.connect(folder.find("auto"), "head"))
    greeting = msgspec.msgpack.encode([[3, "0.0.0", os.getpid(), None]])  # As all versions say it.
    link.socket.send(len(greeting).to_bytes(4, "little") + greeting)
    reply = link.next_message(30)
    assert "same version" in reply.error.text
    expected = [9, 0, b"", [2, "ConnectionError", reply.error.text, None]]
    assert msgspec.msgpack.decode(wire.encode(reply)) == expected
