"""Keeps a Ray that we start from asking anything of other machines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ray._private.node import Node


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Have `ray.init` start no API server, unless the user has turned usage statistics on.

    Without a dashboard, reporting usage is all that this process does. It asks the metadata
    addresses of three clouds where it is before it reads the switch, and no option leaves it out.
    """
    original = Node.start_api_server
    if os.environ["RAY_USAGE_STATS_ENABLED"] != "1":
        Node.start_api_server = lambda node, **_: setattr(node, "_webui_url", "")
    try:
        yield
    finally:
        Node.start_api_server = original
