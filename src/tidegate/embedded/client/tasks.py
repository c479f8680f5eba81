"""Submitting tasks."""

from __future__ import annotations

from operator import setitem
from sys import _getframe
from typing import Any

import cloudpickle
import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.encoding import Packer
from tidegate.embedded.client.refs import HELD, Ref, References
from tidegate.embedded.client.sites import Sites
from tidegate.embedded.client.streams import Streams
from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, RetryOn, TaskSpec


def pack_retry(retry_on: RetryOn) -> bytes:
    return cloudpickle.dumps(retry_on) if retry_on else b""


class Tasks:
    def __init__(self, refs: References, packer: Packer, streams: Streams, sites: Sites) -> None:
        self._refs, self._packer, self._streams, self._sites = refs, packer, streams, sites

    def bind(self, code: Ref, spec: TaskSpec, retry_on: RetryOn) -> Submit:
        """Return the function that starts one call. All that the calls share is sent just once."""
        table, head, count = self._refs, self._refs.head, spec.num_returns
        context, ids, awaited = head.context, head.ids, table.awaited
        pack, send = self._packer.pack_arguments, head.send
        last_site: tuple[object, int, int] = None, 0, 0
        defined: tuple[Ref, object] | None = None

        def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal defined, last_site
            parent, definition = context.running_id(), defined
            if definition is None or (parent and context.inheritance() != definition[1]):
                definition = defined = self._define(code, spec, retry_on), context.inheritance()
            data, deps, nested = pack(args, kwargs)
            for dep in deps:
                table.pass_on(dep)
            try:
                caller = _getframe(2)
            except ValueError:  # Called straight from C, as by `atexit`.
                caller = _getframe(0)
            where, offset, site = last_site
            if offset != caller.f_lasti or where is not caller.f_code:
                site = self._sites.number(caller.f_code, caller.f_lasti)
                last_site = caller.f_code, caller.f_lasti, site
            key = next(ids) if count == 1 else head.new_ids(count)
            message = wire.Submit(key, definition[0].key, data, [], [], parent, site)
            if deps or nested:
                message.deps, message.nested = [r.key for r in deps], [r.key for r in nested]
            if count != 1:
                return self._submit_for_several(message, spec)
            # The head ignores the release of an id that it never heard of.
            ref = Ref(table, key, HELD, None, True)
            send(message, setitem, awaited, key, ref)
            return ref

        if (spec.needs.priority or 0) > 0:
            send = head.send_urgently
        return submit

    def _define(self, code: Ref, spec: TaskSpec, retry_on: RetryOn) -> Ref:
        head = self._refs.head
        ref = Ref(self._refs, next(head.ids), HELD, b"", False)
        inherited = msgspec.structs.replace(spec, needs=head.context.inherit(spec.needs))
        head.send(wire.Define(ref.key, code.key, inherited, pack_retry(retry_on)))
        return ref

    def _submit_for_several(self, message: wire.Submit, spec: TaskSpec) -> Any:
        table, head = self._refs, self._refs.head
        keys = range(message.id, message.id + abs(spec.num_returns))
        refs = {key: Ref(table, key, HELD, None, True) for key in keys}
        for ref in refs.values():
            ref.task_key = message.id
        result: Any = list(refs.values()) or None
        if spec.num_returns == STREAMING:
            result = self._streams.create(result[0], head.post, spec.run_ahead > 0)
        head.send(message, table.awaited.update, refs)
        return result
