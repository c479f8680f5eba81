"""The client's rules on locks and interrupts, and the one hook that they need.

**Locks.** One re-entrant lock, `Reactor.lock`, guards all of the client's state. Handlers run with
it. No thread keeps it while it waits, or pickles or loads a user's value. A finalizer takes no
lock: it adds an id to a list, and rings the reactor.

**Interrupts.** Ctrl-C, a cancel, or any signal handler may raise in the main thread. CPython lets
that happen only as a function starts, as a call of C code returns, and at the end of a loop's
round. So a run of statements with no call in it is one step, which happens whole or not at all.

1. An operation first prepares, in ways that are harmless to abandon. It then commits in one step,
   which changes the tables and adds its frames to the link's `out`. Then it flushes. If that is
   cut short, `Reactor.recover` has the next reader flush.
2. What must be given back belongs to an object, from the step in which it is granted: a hold and
   a written blob to a `Ref`, and a pin to a `Pin`. No `finally` gives anything back.
3. A message leaves the inbox only after its handler has returned, so a handler that was cut short
   runs again. Handlers, callbacks and finalizers are written to be safe to repeat.

No signal handler is installed, since IPython, asyncio and users' programs each set their own.

What does not work: a second interrupt within microseconds of the first can put off the recovery
until the next call. An interrupted `.remote()` may or may not have started its call. An interrupted
`next` of a generator may have taken its item, as with any iterator.
"""

from __future__ import annotations

import sys
from typing import Any

from tidegate._interrupts import send_again_after
from tidegate.engine import current

_OURS = f"{__package__}.", "tidegate._os.mappings", "_weakrefset", "weakref"
"""With the weak containers, whose callbacks run when a thread or future of ours is dropped."""
_next_hook: Any = None


def protect_finalizers() -> None:
    """Python drops what is raised in a finalizer. Finish ours, and send the interrupt again.

    A `try` in each finalizer would not do: the interrupt can come before its first statement.
    """
    global _next_hook
    if _next_hook is None:
        _next_hook, sys.unraisablehook = sys.unraisablehook, _on_unraisable


def _on_unraisable(event: Any) -> None:
    frame = event.exc_traceback and event.exc_traceback.tb_frame
    if frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        if frame.f_code.co_name == "__del__":
            frame.f_locals["self"].__del__()
        recover = getattr(current.engine, "recover_from_lost_interrupt", None)
        if event.exc_type is KeyboardInterrupt and recover and recover():
            send_again_after(sys._getframe())  # This hook would drop it too.
            return
    _next_hook(event)
