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

LEFT_OUT = {
    "Ray's cluster launcher": """
        create_or_update_cluster teardown_cluster run_on_cluster rsync get_head_node_ip
        get_worker_node_ips configure_logging bootstrap_config fillout_defaults
        register_callback_handler get_docker_host_mount_location
    """,
    "Java and C++": "jvm_options code_search_path java_jars",
    "Ray Client, which is refused": "env namespace connect",
    "libraries on top of Ray Core": "workflow widgets iter collective",
    "a debugger that listens on a network port": "ray_debugpy",
    "the layout of Ray's ids, which hold their job's and owner's": """
        of job_id actor_id owner_address for_fake_task for_driver_task for_actor_creation_task
        for_actor_task for_normal_task
    """,
    "kinds of environment that only Ray sets up, and its cache of them": """
        conda_uri conda_env_name conda_config virtualenv_name py_container_image nsight rocprof_sys
        py_container_worker_path py_container_run_options preload_modules plugins plugin_uris
        extensions_fields get_extension pip_uri uv_uri
    """,
    "Ray's messages, agents and other insides": """
        internal to_bytes from_bytes from_ray_exception REASON_MESSAGES from_proto
        build_proto_runtime_env_config StandaloneSerializationContext StateApiClient
        list_runtime_envs submission_id attempt_number parse_and_validate_runtime_env_config
    """,
}
"""Why a name or parameter is missing. Any other is listed as still to do."""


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
        if owner in gone or path == "ray:data":  # To touch a library would load the real Ray.
            continue
        try:
            value = importlib.import_module(module)
            for part in inner.split("."):
                value = (getattr if hasattr(value, part) else inspect.getattr_static)(value, part)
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
    tidegate.compat._finder._LOADERS.clear()  # Only our own names count, and not those from Ray.
    missing, rows = list(lacking(wanted)), {why: {} for why in [*LEFT_OUT, "not done"]}
    for owner, name in missing:
        word = name.removesuffix("=)").rpartition("(")[2]
        why = next((why for why, words in LEFT_OUT.items() if word in words.split()), "not done")
        rows[why].setdefault(owner, []).append(f"`{name}`")
    absent = sum("=" not in name for _, name in missing)
    print(f"Of {len(wanted)} public names and members, {absent} are missing.\n")
    print("| why | in | missing |\n|---|---|---|")
    for why, by_owner in rows.items():
        for index, (owner, names) in enumerate(by_owner.items()):
            print(f"| {'' if index else why} | `{owner}` | {', '.join(names)} |")
