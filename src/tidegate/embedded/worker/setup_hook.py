"""Runs a `runtime_env`'s `worker_process_setup_hook`, once, before a worker's first user code."""

from __future__ import annotations

import functools
import pickle

from tidegate.exceptions import RuntimeEnvSetupError
from tidegate.usercode import applying


def ensure_run(pickled_hook: bytes) -> None:
    """If the hook has failed, so does all that this worker is given."""
    if pickled_hook and (failure := _run(pickled_hook)):
        raise RuntimeEnvSetupError(
            f"The runtime_env's worker_process_setup_hook failed.\n{failure}"
        )


@functools.cache
def _run(pickled_hook: bytes) -> str | None:
    import pkgutil
    import traceback

    try:
        hook = pickle.loads(pickled_hook)
        hook = pkgutil.resolve_name(hook) if isinstance(hook, str) else hook
        with applying.keeping_changes(hook):
            hook()
    except Exception:
        return traceback.format_exc()
    return None
