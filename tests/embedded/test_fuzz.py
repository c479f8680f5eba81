"""Whatever we parse gives a value or a ValueError, and nothing else, for any input."""

import collections
import contextlib
import enum
import gc
import os
import random
import shutil
import warnings
import weakref
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.simulation.invariants import validate
from tests.simulation.world import JOB, World
from tests.support import eventually
from tidegate._sizes import parse_size
from tidegate.api import cluster_config
from tidegate.embedded import wire
from tidegate.embedded.ledger.core import ProtocolError
from tidegate.embedded.ledger.model import TaskDefinition, Worker
from tidegate.embedded.transport import folder, sockets
from tidegate.embedded.transport.link import Link
from tidegate.train._checkpoints.log import Checkpoint

TESTS = Path(__file__).parents[1]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))


def mutated(rng, data, pieces=(b"",)):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, span = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 4, 40])
        elsewhere = rng.randrange(len(data) + 1)
        choices = [rng.randbytes(span), data[elsewhere : elsewhere + span * 2], rng.choice(pieces)]
        data[at : at + span] = rng.choice(choices)
    return bytes(data)


@settings(max_examples=ROUNDS)
@given(
    st.text()
    | st.from_regex(r"[\d.e+ -]{0,70}[kmgtiKMGTB]{0,3}", fullmatch=True)
    | st.floats()
    | st.integers()
)
def test_sizes(value):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_size(value, "size") < 1 << 60


@settings(max_examples=ROUNDS)
@given(st.text() | st.from_regex(r"(localhost|\[::1\]|.{0,4}):[\d_+ -]{0,8}", fullmatch=True))
def test_addresses_and_ids(text):
    with contextlib.suppress(ValueError, ConnectionError):
        assert 0 < folder.port_of(text) < 65_536
    assert wire.from_hex("00", text) == 0
    assert wire.from_hex("00", "00" + text[:15].rjust(16, "0")) >= 0


def test_cluster_files(tmp_path):
    rng, sample = random.Random(0), (TESTS / "cli/formats/cluster-v1.yaml").read_bytes()
    pieces = b"[ { &a *a !!binary !!set !!int .nan .inf -1 1e999 ~ <<: 0x ? 2020-13-45 true".split()
    outcomes = set()
    for text in [*(mutated(rng, sample, pieces) for _ in range(ROUNDS)), b"[" * 100_000]:
        (tmp_path / "cluster.yaml").write_bytes(text)
        with warnings.catch_warnings(action="ignore"):
            try:
                outcomes.add(type(cluster_config.read_file(tmp_path / "cluster.yaml")))
            except ValueError as error:
                outcomes.add(str(tmp_path) in str(error))
    assert outcomes == {tuple, True}


def test_checkpoints_give_their_first_rounds_unchanged_or_are_refused(tmp_path):
    rng, path = random.Random(0), tmp_path / "rounds.log"
    rounds = [{"round": number, "trees": "x" * 50} for number in range(5)]
    with contextlib.closing(Checkpoint(tmp_path)) as checkpoint:
        checkpoint.claim({"parameters": 1})
        for record in rounds:
            checkpoint.append(record)
    sample, lengths = Path(shutil.copy(path, tmp_path / "sample")).read_bytes(), set()
    for _ in range(ROUNDS):
        path.write_bytes(damaged := mutated(rng, sample))
        try:
            with contextlib.closing(Checkpoint(tmp_path)) as checkpoint:
                checkpoint.claim({"parameters": 1})
        except ValueError:
            assert path.read_bytes() == damaged
            continue
        found = checkpoint.rounds
        assert found == rounds[: len(found)]
        lengths.add(len(found))
    assert len(lengths) > 1


def arbitrary(rng, kind):
    """Return a value of a type of `msgspec.inspect`, with numbers that may or may not exist."""
    types = msgspec.inspect
    if isinstance(kind, types.StructType):
        with contextlib.suppress(ValueError):  # A few kinds check themselves.
            return kind.cls(*(arbitrary(rng, field.type) for field in kind.fields))
        return arbitrary(rng, kind)
    if isinstance(kind, types.UnionType):
        return arbitrary(rng, rng.choice(kind.types))
    if isinstance(kind, types.TupleType):
        return tuple(arbitrary(rng, item) for item in kind.item_types)
    if isinstance(kind, types.CollectionType):
        return tuple(arbitrary(rng, kind.item_type) for _ in range(rng.randrange(3)))
    if isinstance(kind, types.DictType):
        return {arbitrary(rng, kind.key_type): arbitrary(rng, kind.value_type)}
    choices = {
        types.IntType: [0, 1, 2, 77, -1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1],
        types.FloatType: [0.0, -1.0, float("nan"), float("inf")],
        types.StrType: ["", "CPU", "GPU", "x"],
        types.BytesType: [b"", b"junk"],
        types.BoolType: [True, False],
        types.NoneType: [None],
    }
    return rng.choice(kind.values if isinstance(kind, types.LiteralType) else choices[type(kind)])


def state_of(parts):
    """Return what each container in the ledger refers to, which any change must alter."""
    found, frontier = {}, [parts]
    left_out = int, str, bytes, enum.Enum, weakref.WeakKeyDictionary, weakref.WeakValueDictionary
    for each in frontier:  # The list grows as we walk it.
        if id(each) not in found and not callable(each):
            inside = gc.get_referents(each)
            found[id(each)] = [*each, *inside] if isinstance(each, dict) else inside
            frontier += [x for x in inside if not isinstance(x, left_out)]
    return found


def test_ledger_handles_or_refuses_whatever_a_client_says():
    building = wire.Share, wire.Define, wire.Submit, wire.CreateActor, wire.CreateGroup, wire.Done
    # Only the head's loop can say these two.
    kinds = World(1).ledger._message_routes[Worker].keys() - {wire.Closed, wire.TookBack}
    kinds = sorted(kinds, key=str)
    kinds = list(map(msgspec.inspect.type_info, [*kinds, *building * 3, wire.Run]))
    outcomes = collections.Counter()
    for seed in range(ROUNDS // 10):
        rng, world = random.Random(seed), World(seed)
        world.play([world.join(JOB), world.join(JOB)], actions=12)
        ledger, parts, now = world.ledger, world.parts, world.now
        for _ in range(100):
            now += rng.choice([0, 0.001, 0.3])
            if rng.random() < 0.05:
                ledger.join(wire.Join("", 1, rng.choice([JOB, None])), now)
            client = rng.choice([c for c in parts.clients.connected.values() if c.pid] or [None])
            message = plausible(rng, parts, client, arbitrary(rng, rng.choice(kinds)))
            try:
                messages = wire.decode_frame(wire.encode([message]))
            except (msgspec.ValidationError, OverflowError):
                continue
            # Before it is handled, since a count that is too large would eat the machine.
            assert getattr(getattr(messages[0], "spec", None), "num_returns", 0) < 100
            ledger.settle(now)
            before = state_of(parts)
            try:
                ledger.handle(client.number if client else -1, messages, now)
                outcomes["handled"] += 1
            except ProtocolError:
                outcomes["refused"] += 1
                assert state_of(parts) == before, f"seed {seed}: {message} had an effect"
                if rng.random() < 0.1:
                    ledger.handle(client.number, [wire.Closed()], now)
            commands = ledger.settle(now)
            wire.encode(list(commands.values()))
            orders = wire.TakeBack, wire.LaunchNode, wire.Kill, wire.StopCluster
            assert all(isinstance(order, orders) for order in commands.get(wire.HEAD, ()))
            validate(ledger)
        world.look_in()
        for number in list(parts.clients.connected):
            ledger.handle(number, [wire.Closed()], now)
        ledger.settle(now)
        validate(ledger)
    assert outcomes["handled"] > outcomes["refused"] > ROUNDS // 10


def plausible(rng, parts, sender, message):
    """Put ids that exist, or come close, in place of most of a message's numbers."""
    objects = list(parts.objects.all.values())
    tables = parts.objects.all, parts.tasks.unfinished, parts.groups.live, parts.nodes.all
    by_field = {
        "code": [obj.id for obj in objects if obj.is_code],
        "template": [obj.id for obj in objects if isinstance(obj.role, TaskDefinition)],
        "ticket": list(getattr(sender, "tasks", ())),
        "stream": [task.id for task in getattr(sender, "tasks", {}).values()],
        "index": [0, 1],
    }

    def vary(name, value):
        if isinstance(value, list | tuple):
            return [vary(name, each) for each in value]
        if isinstance(value, wire.Stored):
            return wire.Stored(value.blob, value.size_bytes, rng.choice(list(parts.nodes.all)))
        if type(value) is not int or rng.random() < 0.2:
            return value
        if by_field.get(name):
            return rng.choice(by_field[name])
        return rng.choice([0, *rng.choice(tables)]) + rng.choice([0, 0, 0, 1, 1000])

    return type(message)(*map(vary, message.__struct_fields__, msgspec.structs.astuple(message)))


@pytest.mark.parametrize("target", ["head", "1"], ids=["head", "node"])
def test_messages_of_any_kind_cost_only_their_sender(embedded, target):
    # The first four are orders that any client may give, and that do what they say.
    allowed = wire.StopCluster, wire.AddNode, wire.KillActor, wire.Free
    kinds = [
        msgspec.inspect.type_info(k) for k in wire._descendants(wire.Message) if k not in allowed
    ]
    rng, kept, same = random.Random(0), tg.put(bytes(10**6)), tg.remote(lambda value: len(value))
    job = wire.JobConfig("fuzz", "fuzz", [], b"/", dict(os.environb), wire.RuntimeEnv(), False)
    for number in range(ROUNDS):
        link = Link(sockets.connect(folder.find("auto"), target))
        greeting = wire.Join(tg.__version__, os.getpid(), job if number % 20 == 0 else None)
        link.send([greeting if target == "head" else wire.Greet(1 << 20, "fuzz")])
        if target == "head":
            link.next_message(30)
        for _ in range(rng.choice([1, 3])):
            link.send([arbitrary(rng, rng.choice(kinds))])
        link.close()
        if number % 50 == 0:
            assert tg.get(same.remote(kept), timeout=30) == 10**6
    assert tg.get(same.remote(kept), timeout=30) == 10**6
    eventually(all_is_given_back)
