"""Lists the public names, methods and parameters of the installed Ray Core that tidegate lacks.

It starts nothing. docs/migration.md has its output, which a test keeps current.
"""

import importlib
import inspect
import json
import subprocess
import sys

MODULES = """
    ray ray.actor ray.autoscaler.sdk ray.cluster_utils ray.exceptions ray.job_config
    ray.remote_function ray.runtime_context ray.runtime_env ray.types ray.util ray.util.actor_pool
    ray.util.multiprocessing ray.util.joblib ray.util.placement_group ray.util.queue
    ray.util.scheduling_strategies ray.util.serialization ray.util.state
""".split()  # noqa: SIM905
MADE_BY_THE_RUNTIME = (
    "ActorClass",
    "ActorHandle",
    "ActorMethod",
    "RemoteFunction",
    "Generator",
    "ID",
)


def parameters(function):
    """Return the public parameters' names, with "**" if it takes any keyword."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ["**"]
    names = (
        "**" if p.kind is p.VAR_KEYWORD else p.name
        for p in listed
        if p.kind is not p.VAR_POSITIONAL
    )
    return [name for name in names if name != "self" and not name.startswith("_")]


def public_names(module):
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if not name.startswith("_")]
    marked = (name for name, value in vars(module).items() if getattr(value, "_annotated", None))
    return [name for name in marked if getattr(module, name).__module__ == module.__name__]


def theirs():
    """Return each public name's parameters by its path."""
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in public_names(module):
            value, path = vars(module).get(name), f"{module.__name__}:{name}"
            plain = inspect.isfunction(value) or (
                inspect.isclass(value)
                and not issubclass(value, BaseException)
                and not name.endswith((*MADE_BY_THE_RUNTIME, "Context", "Ref", "Language"))
            )
            found[path] = parameters(value) if plain else []
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                for member, held in vars(value).items():
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = (
                            parameters(held) if inspect.isfunction(held) else []
                        )
    return found


def lacking(wanted):
    """Yield what tidegate's `ray` lacks of `wanted`, as (owner, name)."""
    gone = set()
    for path, names in wanted.items():
        module, _, inner = path.partition(":")
        owner, _, last = f"{module}.{inner}".rpartition(".")
        if owner in gone:
            continue
        try:
            value = importlib.import_module(module)
            for part in inner.split("."):
                value = getattr(value, part)
        except (AttributeError, ImportError):
            gone.add(f"{owner}.{last}")
            yield owner, last
            continue
        ours = parameters(value)
        if "**" not in ours:
            yield from ((owner, f"{last}({name}=)") for name in names if name not in [*ours, "**"])


if __name__ == "__main__":
    if sys.argv[1:] == ["--theirs"]:
        sys.exit(print(json.dumps(theirs())))
    wanted = json.loads(subprocess.check_output([sys.executable, __file__, "--theirs"]))
    import tidegate.compat

    tidegate.compat.install("embedded")
    by_owner = {}
    for owner, name in lacking(wanted):
        by_owner.setdefault(owner, []).append(name)
    absent = sum("=" not in name for names in by_owner.values() for name in names)
    print(f"Of {len(wanted)} public names and members, {absent} are missing.\n")
    print("| in | missing |\n|---|---|")
    for owner, names in by_owner.items():
        print(f"| `{owner}` | {', '.join(f'`{name}`' for name in names)} |")
