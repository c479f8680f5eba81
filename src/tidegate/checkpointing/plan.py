"""The caller's part: whose state an actor gets, and a number for each call."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from tidegate._bounded import cached
from tidegate.checkpointing.ordering import TooEarly
from tidegate.engine.protocol import ActorClient, Code, Engine, Submit
from tidegate.engine.specs import ActorSpec, MethodSpec, RetryOn
from tidegate.exceptions import RayError
from tidegate.usercode.fingerprint import Fingerprint

UNCOUNTED = "__ray_ready__", "__ray_shutdown__", "__ray_terminate__"
STAMP_KEYWORD = "_tidegate_stamp"
Stamp = tuple[int, int, int, RetryOn]
"""A call's caller and number, how often it may be tried again, and after which exceptions."""

saved_by_time: weakref.WeakKeyDictionary[ActorClient, Engine] = weakref.WeakKeyDictionary()
"""The actors with a `checkpoint_every_s` that this process has started."""

_MAX_ACTORS = 10_000
_LAST_SAVE_S = 2.0
_ANONYMOUS = re.compile(r"[0-9a-f-]{16,}")
"""The namespace that an engine makes up for one run."""
_created: dict[Engine, Counter[str]] = {}
_numbers: dict[tuple[int, str], tuple[int, Iterator[int]]] = {}


class Plan(NamedTuple):
    """It goes to the actor among its constructor's arguments."""

    folder: str
    """The actor's own."""
    every_s: float
    is_named: bool
    is_async: bool
    methods: dict[str, bool]
    code: bytes
    run: str
    actor: bytes
    classes: dict[str, type]
    """Those that the state names, and does not hold."""
    packages: frozenset[str]
    is_in_order: bool
    given_code: bytes
    namespace: str


def make(
    engine: Engine, code: Code, spec: ActorSpec, root: str, every_s: float, args: Any, kwargs: Any
) -> Plan:
    cls, context = code.target, engine.context()
    found = _fingerprint()
    found.encode(cls, code.name)
    digest = found.finish(with_versions=False)
    if (version := getattr(cls, "checkpoint_version", None)) is not None:
        digest = xxh3_64_digest(ascii((cls.__qualname__, version)).encode())
    given = _fingerprint()
    arguments = _digest_of_arguments(given, args, kwargs)
    given_code = given.finish(with_versions=False)
    is_chosen = spec.name and not _ANONYMOUS.fullmatch(context.namespace)
    if spec.name:
        name = _folder_name(spec.name, ascii((spec.name, spec.namespace)).encode())
    else:
        name = _folder_name(code.name, ascii((cls.__qualname__, arguments)).encode())
        # Which worker runs what is chance, so only a driver's count means the same in each run.
        created = cached(_created, engine, Counter, 1) if engine.is_driver else Counter()
        created[path := os.path.join(root, name)] += 1
        name += f"-{created[path]}"
    folder = os.path.join(root, name)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        text = f"The checkpoint_dir of {code.name} cannot be made: {error.strerror}"
        raise OSError(error.errno, text, root) from None
    used = (name for uses in found.uses for name in uses.names)
    return Plan(
        *(folder, every_s, bool(spec.name), spec.is_async, code.methods, digest),
        run=f"{context.session_name}/{context.job_id}",
        actor=os.urandom(16),
        classes=given.lone_classes | found.lone_classes,
        packages=frozenset((*found.packages, *found.library_names, *used)),
        is_in_order=not (spec.out_of_order or spec.concurrency_groups),
        given_code=given_code if version is None else b"",
        namespace=spec.namespace or (context.namespace if is_chosen else ""),
    )


def _fingerprint() -> Fingerprint:
    fingerprint = Fingerprint(digest_of=lambda _: b"")
    fingerprint.is_lenient = True
    return fingerprint


def _digest_of_arguments(fingerprint: Fingerprint, args: Any, kwargs: dict[str, Any]) -> bytes:
    return xxh3_64_digest(fingerprint.encode((tuple(args), sorted(kwargs.items())), "arguments"))


def digest_of_arguments(args: Any, kwargs: dict[str, Any]) -> bytes:
    """In the actor, which has the values of the references that its creator gave."""
    return _digest_of_arguments(_fingerprint(), args, kwargs)


def _folder_name(title: str, identity: bytes) -> str:
    readable = re.sub(r"[^A-Za-z0-9_]+", "_", title)[:60]
    return f"{readable}-{xxh3_64_digest(identity).hex()}"


def bind(client: ActorClient, spec: MethodSpec, retry_on: RetryOn) -> Submit:
    """The engine cannot tell which call a death is due to, so the actor counts the tries."""
    if spec.run_ahead > 0:
        raise ValueError(
            f"{spec.name}() runs to its end before its items are handed out, since its actor has a "
            "checkpoint_dir. Leave out _generator_backpressure_num_objects."
        )
    if spec.method in UNCOUNTED:
        return client.bind(replace(spec, max_retries=spec.max_retries and -1), retry_on)
    submit = client.bind(replace(spec, max_retries=-1), (TooEarly,))
    actor_id, retries = client.actor_id, spec.max_retries

    def stamped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = os.getpid(), actor_id
        caller, numbers = _numbers.get(key) or cached(_numbers, key, _new_caller, _MAX_ACTORS)
        return submit(args, {**kwargs, STAMP_KEYWORD: (caller, next(numbers), retries, retry_on)})

    return stamped


def save_all(_: str | None) -> None:
    """At a session's end. After this wait, the engine treats them as any unfinished calls."""
    spec, asked = MethodSpec("__ray_ready__", "The last save"), []
    while saved_by_time:
        client, engine = saved_by_time.popitem()
        with contextlib.suppress(RayError):
            asked.append((engine, client.bind(spec, False)((), {})))
    for engine, saved in asked:
        with contextlib.suppress(RayError):
            engine.get([saved], _LAST_SAVE_S)


def _new_caller() -> tuple[int, Iterator[int]]:
    return int.from_bytes(os.urandom(8)) >> 1, itertools.count()
