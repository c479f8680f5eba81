"""Submitting tasks."""

from __future__ import annotations

from sys import _getframe
from typing import Any

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.actors import pack_retry
from tidegate.embedded.client.ref import HELD, Ref
from tidegate.embedded.client.session import Session
from tidegate.embedded.client.stream import Stream
from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, RetryOn, TaskSpec


def bind(session: Session, code: Ref, spec: TaskSpec, retry_on: RetryOn) -> Submit:
    """Return the function that starts one call. All that the calls share is sent just once."""
    role, count, awaited, ids = session.role, spec.num_returns, session.awaited, session.ids
    pack, send = session.values.pack_arguments, session.send
    last_site: tuple[object, int, int] = None, 0, 0
    template: Ref | None = None
    template_group: str | None = None

    def define() -> Ref:
        key = next(ids)
        inherited = msgspec.structs.replace(spec, needs=role.inherit(spec.needs))
        send(wire.Define(key, code.key, inherited, pack_retry(retry_on)))
        return Ref(session, key, HELD, b"", False)

    def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal template, template_group, last_site
        parent = role.running_id()
        if template is None or (parent and role.captured_group() != template_group):
            template, template_group = define(), role.captured_group()
        data, deps, nested = pack(args, kwargs)
        for dep in deps:
            session.pass_on(dep)
        try:
            caller = _getframe(2)
        except ValueError:  # Called straight from C, as by `atexit`.
            caller = _getframe(0)
        where, offset, site = last_site
        if offset != caller.f_lasti or where is not caller.f_code:
            site = session.sites.number(caller.f_code, caller.f_lasti)
            last_site = caller.f_code, caller.f_lasti, site
        result: Any
        if count == 1:
            key = next(ids)
            result = awaited[key] = Ref(session, key, HELD, None, True)
        else:
            key = session.new_ids(count)
            refs = [Ref(session, key + index, HELD, None, True) for index in range(abs(count))]
            awaited.update((ref.key, ref) for ref in refs)
            result = refs or None
            if count == STREAMING:
                acknowledge = session.post if spec.run_ahead > 0 else None
                result = session.streams[key] = Stream(refs[0], acknowledge)
        if deps or nested:
            dep_keys, nested_keys = [ref.key for ref in deps], [ref.key for ref in nested]
            send(wire.Submit(key, template.key, data, dep_keys, nested_keys, parent, site))
        else:
            send(wire.Submit(key, template.key, data, [], [], parent, site))
        return result

    return submit
