"""Lists the private names that the installed Ray's libraries use and tidegate does not provide.

Run it after installing a newer Ray. It reads source and starts nothing. It sees a name only where
the code spells out what holds it, so it misses private methods of references, generators and
handles; `make test-ray-libraries` finds those.
"""

import importlib.util
import re
from pathlib import Path

from tidegate.api.context import RuntimeContext
from tidegate.compat._ray.libraries import cluster, names, process, serialization

LIBRARIES = ("air", "data", "rllib", "train", "tune")
NEED_NO_CLUSTER = {"_global_node", "_mode", "_post_init_hooks", "worker"}
HOLDERS = {
    "global_worker": dir(process.global_worker),
    "core_worker": dir(process.global_worker.core_worker),
    "global_node": [*dir(process._Node), "cluster_id", "session_name"],
    "state.state": dir(cluster.state),
    "ray_state": dir(cluster.state),
    "get_runtime_context()": dir(RuntimeContext),
    "get_serialization_context()": dir(serialization.SerializationContext),
    **{module: table for module, table in names.PRIVATE.items() if "._private." in module},
}


def used_by(source):
    source = re.sub(r'(?s)""".*?"""|#[^\n]*', "", source)
    for holder in HOLDERS:
        pattern = rf"{re.escape(holder)}(?:\s*\.(\w+)| import (\([^)]*\)|.*))"
        for attribute, imported in re.findall(pattern, source):
            for name in re.findall(r"\w+", attribute or re.sub(r" as \w+", "", imported)):
                yield holder, name


def main():
    root, lacking = Path(importlib.util.find_spec("ray").origin).parent, {}
    for path in (path for library in LIBRARIES for path in sorted((root / library).rglob("*.py"))):
        if {"examples", "tests"}.isdisjoint(path.relative_to(root).parts):
            for holder, name in used_by(path.read_text()):
                if name not in {*HOLDERS[holder], *NEED_NO_CLUSTER} and not name.isupper():
                    lacking.setdefault(f"{holder}.{name}", path.relative_to(root))
    for name, path in sorted(lacking.items()):
        print(f"{name}, first in {path}")
    return bool(lacking)


if __name__ == "__main__":
    raise SystemExit(main())
