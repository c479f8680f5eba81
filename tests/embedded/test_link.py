import socket

from hypothesis import given
from hypothesis import strategies as st

from tidegate.embedded import wire
from tidegate.embedded.transport.link import Link


@given(st.lists(st.integers(0, 300_000), max_size=8))
def test_link_delivers_frames_of_any_size_in_order(sizes):
    sender, receiver = map(Link, socket.socketpair())
    messages = [wire.Result(index, bytes(size)) for index, size in enumerate(sizes)]
    for message in messages:
        sender.send([message])
    while not sender.flush() | receiver.receive() or len(receiver.inbox) < len(messages):
        assert not receiver.ended
    assert list(receiver.inbox) == messages


@given(st.binary(max_size=40))
def test_link_ends_on_what_is_not_a_frame_and_raises_nothing(body):
    ours, theirs = socket.socketpair()
    ours.send((len(body) + 1).to_bytes(4, "little") + b"\xc1" + body)
    link = Link(theirs)
    link.receive()
    assert link.ended
    assert not link.inbox
