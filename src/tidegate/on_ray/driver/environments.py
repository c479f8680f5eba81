"""Runtime environments as Ray takes them."""

from __future__ import annotations

import inspect
import tempfile
from typing import Any

from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray.experimental.internal_kv import _pin_runtime_env_uri

from tidegate.engine.specs import RuntimeEnv

_KEEP_UPLOADS_S = 7 * 24 * 3600


def work_environment(env: RuntimeEnv) -> dict[str, Any]:
    """Return a task's or actor's environment. Ray uploads local folders only for a whole job."""
    given = env.as_dict()
    if not (env.working_dir or env.py_modules):
        return given
    with tempfile.TemporaryDirectory() as scratch:
        for upload in (upload_working_dir_if_needed, upload_py_modules_if_needed):
            newer = "include_gitignore" in inspect.signature(upload).parameters
            extra = {"include_gitignore": True} if newer else {}
            given = upload(given, scratch_dir=scratch, **extra)
    given.pop("excludes", None)
    for uri in [given.get("working_dir", ""), *given.get("py_modules", ())]:
        if uri.startswith("gcs://"):  # Or else Ray would drop it after ten minutes.
            _pin_runtime_env_uri(uri, expiration_s=_KEEP_UPLOADS_S)
    return given
