"""The engine's pure parts."""

import itertools
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import run_script
from tidegate._os import cgroups
from tidegate._sizes import parse_size
from tidegate.embedded import wire
from tidegate.embedded.ledger.resources import Resources, add_up
from tidegate.embedded.ledger.scheduling.packing import pack
from tidegate.embedded.link import Link
from tidegate.embedded.node.arena import Arena
from tidegate.engine.specs import to_demand

amounts = st.fixed_dictionaries({"CPU": st.integers(1, 5), "x": st.integers(0, 2)}).map(to_demand)


def is_valid(choice, bundles, bins, strategy):
    loads = [add_up(b for b, c in zip(bundles, choice, strict=True) if c == i) for i in set(choice)]
    spans = {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy, len(loads))
    fitting = all(bins[i].fits(load) for i, load in zip(set(choice), loads, strict=True))
    return fitting and len(loads) == spans


@given(
    st.lists(amounts, min_size=1, max_size=5),
    st.lists(st.lists(amounts, min_size=1, max_size=3).map(add_up), min_size=1, max_size=4),
    st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
)
def test_packing_finds_a_placement_exactly_when_there_is_one(bundles, totals, strategy):
    bins = [Resources(total) for total in totals]
    found = pack(bundles, strategy, bins, [0] * len(bins))
    every = itertools.product(range(len(bins)), repeat=len(bundles))
    assert (found is not None) == any(is_valid(c, bundles, bins, strategy) for c in every)
    assert found is None or is_valid(found, bundles, bins, strategy)
    assert all(room.free == room.total for room in bins)


def test_packing_goes_back_on_a_greedy_choice():
    bundles = [to_demand({"CPU": size}) for size in (3, 3, 2, 2, 2, 2)]
    bins = [Resources(to_demand({"CPU": 7})) for _ in range(2)]
    assert is_valid(pack(bundles, "PACK", bins, [0, 0]), bundles, bins, "PACK")


@given(st.lists(st.integers(-20, 40_000), max_size=60))
def test_arena_never_overlaps_and_joins_what_is_freed(steps):
    arena, taken = Arena(200_000), {}
    for step in steps:
        if step <= 0 and taken:
            arena.free(offset := list(taken)[-step % len(taken)])
            del taken[offset]
        elif step > 0 and (offset := arena.allocate(step)) is not None:
            assert all(offset + step <= o or o + size <= offset for o, size in taken.items())
            taken[offset] = step
    for offset in taken:
        arena.free(offset)
    assert arena.allocate(200_000) == 0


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


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("350MB", 350_000_000),
        ("1.5GiB", 3 << 29),
        (" 2 gb ", 2 * 10**9),
        ("512Mi", 1 << 29),
        (7, 7),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text, "size") == size


@pytest.mark.parametrize("text", ["", "MB", "1,5GB", "-1MB", "3 parsecs", True, float("nan"), 1e30])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text, "size")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "150000 100000",
                "pod/app/cpu.max": "max 100000",
                "pod/memory.max": "max",
                "pod/app/memory.max": "536870912",
                "pod/app/memory.current": "1000",
                "pod/app/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            },
        ),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "150000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "536870912",
                "memory/memory.usage_in_bytes": "1000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_defaults_follow_a_containers_limits(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    limits = cgroups.Cgroups(str(tmp_path), str(tmp_path / "membership"))
    assert (cgroups.cpu_count(limits), cgroups.memory_bytes(limits)) == (1, 1 << 29)
    assert limits.memory_in_use(limits.memory_limit()[1]) == 700


def test_interrupt_never_leaves_a_lock_held(tmp_path):
    program = """
        import signal
        from tidegate._locks import RLock

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        left_held = 0
        for _ in range(1000):
            lock = RLock()
            try:
                signal.setitimer(signal.ITIMER_REAL, 5e-5)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                left_held += lock._is_owned()
        print(left_held)
    """
    assert run_script(tmp_path, program).stdout == "0\n"
