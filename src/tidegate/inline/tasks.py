"""A task: it waits for its arguments, then for resources, and then runs on a thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tidegate import _backoff
from tidegate.engine.specs import Placement
from tidegate.exceptions import WorkerCrashedError
from tidegate.inline.calls import Call
from tidegate.inline.resources import Node
from tidegate.inline.session import LastStep
from tidegate.usercode import settings


def submit(node: Node, call: Call, function: Callable[..., Any]) -> None:
    needs, session, given = call.needs, node.session, settings.of_this_thread()

    def start() -> None:
        node.assign_gpus(lease)
        session.spawn(functools.partial(_run, call, function), given, is_task=True)

    def enqueue() -> None:
        if not call.has_ended:
            node.enqueue(lease, start)

    with session.lock:
        who = f"Task {call.spec.name}"
        lease = call.lease = node.request(who, needs.demand, needs.placement or Placement())
        lease.priority = needs.priority or 0
        call.on_end.append(lease.release)
        call.when_inputs_come(enqueue)


def _run(call: Call, function: Callable[..., Any]) -> LastStep | None:
    while not call.has_ended:
        least_pause_s = 0.0
        try:
            call.begin()
            with call.interruptible():
                args, kwargs = call.arguments()
                outcomes = call.outcomes_of(function(*args, **kwargs))
            return functools.partial(call.end, *outcomes)
        except SystemExit:
            if not call.take_retry():
                text = f"Task {call.spec.name} called sys.exit(), which would end its worker."
                call.end(functools.partial(WorkerCrashedError, text))
        except BaseException as error:
            if not call.has_ended and (failure := call.failure_for(error)) is not None:
                call.end(failure)
            least_pause_s = _backoff.retry_after_s(error)
        first_s = getattr(call.spec, "retry_backoff_s", None)
        if first_s is not None and not call.has_ended:  # The wait lends out its CPU.
            pause_s = _backoff.pause_s(first_s, call.attempts, call.id, least_pause_s)
            call.session.wait(lambda: call.has_ended or call.is_cancelled, pause_s)
            if call.is_cancelled:
                with call.session.lock:
                    call.cancel(force=True, recursive=False)
    return None
