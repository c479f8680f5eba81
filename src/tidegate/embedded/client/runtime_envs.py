"""Works out what a `runtime_env` means on this engine, in the process that was given it."""

from __future__ import annotations

import functools

from msgspec.structs import replace

from tidegate.engine.specs import RuntimeEnv

_HOOK = "worker_process_setup_hook"
_HONOURED = {"pip", "uv", _HOOK, "config", "excludes"}  # We copy nothing, so we exclude nothing.


def resolve(env: RuntimeEnv) -> RuntimeEnv:
    """Return `env` with its packages installed, and its hook where a worker looks for it."""
    return _resolve(env) if env.pickled_for_ray else env


@functools.lru_cache(64)
def _resolve(env: RuntimeEnv) -> RuntimeEnv:
    entries = env.for_ray()
    if lacking := sorted(entries.keys() - _HONOURED):
        what = [
            f"{key} as a URI" if key in ("working_dir", "py_modules") else key for key in lacking
        ]
        raise ValueError(
            f"The embedded engine has no runtime_env with {', '.join(what)}. Install what is "
            "needed on this machine and leave that out, or use engine='ray'."
        )
    if _HOOK in entries:
        env = replace(env, setup_hook=_pickled_hook(entries[_HOOK]))
    if "pip" in entries or "uv" in entries:
        from tidegate.embedded.client import packages

        env = replace(env, package_folder=packages.provide(env.as_dict()))
    return env


def _pickled_hook(hook: object) -> bytes:
    import cloudpickle

    if not (isinstance(hook, str) or callable(hook)):
        raise TypeError(f"{_HOOK} must be a function or a name like 'module.setup', not {hook!r}.")
    return bytes(cloudpickle.dumps(hook))
