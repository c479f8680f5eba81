"""What running code can learn about itself and the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tidegate.api import checks
from tidegate.api.actors import ActorHandle
from tidegate.api.lifecycle import engine
from tidegate.engine.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
from tidegate.engine.specs import to_demand


class RuntimeContext:
    """Answers for the task or actor call that asks, at the time of asking."""

    def get_job_id(self) -> str:
        """Return this job's id as text."""
        return engine().context().job_id

    def get_node_id(self) -> str:
        """Return this node's id as text."""
        return engine().context().node_id

    def get_worker_id(self) -> str:
        """Return this process's id as text."""
        return engine().context().worker_id

    def get_task_id(self) -> str | None:
        """Return the id of the running task or actor call, or None in a driver."""
        return engine().context().task_id

    def get_task_name(self) -> str | None:
        """Return the name of the running task or actor call, or None in a driver."""
        return engine().context().task_name

    def get_task_function_name(self) -> str | None:
        """Return `module.function` or `module.Class.method`, whatever the call was named."""
        return engine().context().function_name

    def get_session_name(self) -> str:
        """Return the name of this run of the cluster."""
        return engine().context().session_name

    def get_temp_dir(self) -> str:
        """Return the folder that has the sockets and logs of this node's clusters."""
        return engine().context().temp_dir

    def get_actor_id(self) -> str | None:
        """Return this actor's id as text, or None outside an actor."""
        return engine().context().actor_id

    def get_actor_name(self) -> str | None:
        """Return this actor's name, which is empty if it has none, or None outside an actor."""
        context = engine().context()
        return None if context.actor_id is None else context.actor_name or ""

    def get_placement_group_id(self) -> str | None:
        """Return the id of the placement group that this runs in, or None."""
        return engine().context().group_id

    def get_assigned_resources(self) -> dict[str, float]:
        """Return the resources that are reserved for this task or actor."""
        return engine().context().resources

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """Return the GPUs of this task or actor, as `{"GPU": ["0"]}`."""
        return {"GPU": engine().context().gpu_ids}

    def get_node_labels(self) -> dict[str, str]:
        """Return this node's labels."""
        return dict(engine().context().node_labels)

    def get_runtime_env_string(self) -> str:
        """Return `runtime_env` as JSON."""
        import json

        return json.dumps(self.runtime_env, default=str, sort_keys=True)

    def get(self) -> dict[str, Any]:
        """Return the ids that apply here, and the namespace."""
        names = ("job_id", "node_id", "namespace", "task_id", "actor_id")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    get_resource_ids = get_accelerator_ids

    def is_canceled(self) -> bool:
        """Say whether the running call has been asked to stop."""
        return engine().context().cancelled

    @property
    def job_id(self) -> JobID:
        """This job's id."""
        return JobID.from_hex(self.get_job_id())

    @property
    def node_id(self) -> NodeID:
        """This node's id."""
        return NodeID.from_hex(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        """The id of the running task or actor call, or None in a driver."""
        task_id = self.get_task_id()
        return None if task_id is None else TaskID.from_hex(task_id)

    @property
    def actor_id(self) -> ActorID | None:
        """This actor's id, or None outside an actor."""
        actor_id = self.get_actor_id()
        return None if actor_id is None else ActorID.from_hex(actor_id)

    @property
    def current_placement_group_id(self) -> PlacementGroupID:
        """The id of the placement group that this runs in, or the nil id."""
        return PlacementGroupID.from_hex(self.get_placement_group_id() or "")

    @property
    def namespace(self) -> str:
        """Where this job looks up the names of actors and placement groups."""
        return engine().context().namespace

    @property
    def gcs_address(self) -> str:
        """The address at which another driver can join."""
        return engine().context().address

    @property
    def runtime_env(self) -> dict[str, Any]:
        """The `runtime_env` that this process runs in."""
        return engine().context().runtime_env

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether this actor has been restarted."""
        return engine().context().restarted

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        """Whether work that starts from here goes into the same placement group."""
        return engine().context().captures_children

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """A handle to this actor. Outside an actor it raises `RuntimeError`."""
        found = engine().current_actor()
        if found is None:
            raise RuntimeError("current_actor is only there inside an actor.")
        return ActorHandle(*found)


def get_runtime_context() -> RuntimeContext:
    """Return a `RuntimeContext`, which tells the calling code where and as what it runs."""
    return RuntimeContext()


def get_gpu_ids() -> list[int | str]:
    """Return the GPUs given to this task or actor, as `CUDA_VISIBLE_DEVICES` names them."""
    return [int(gpu) if gpu.isdigit() else gpu for gpu in engine().context().gpu_ids]


def nodes() -> list[dict[str, Any]]:
    """Describe each node, those that have died too."""
    return [
        {
            "NodeID": node.node_id,
            "Alive": node.state != "DEAD",
            "alive": node.state != "DEAD",
            "Resources": node.total if node.state != "DEAD" else {},
            "Labels": node.labels,
            "NodeManagerAddress": node.host,
            "NodeName": node.host,
            "NodeManagerHostname": node.host,
            "KeptBecause": node.reason if node.state == "ALIVE" else "",
            "DeathReasonMessage": node.reason if node.state == "DEAD" else "",
        }
        for node in engine().snapshot(["nodes"]).nodes
        if node.state != "STARTING"
    ]


def cluster_resources() -> dict[str, float]:
    """Return the resources of all live nodes together."""
    everything = engine().snapshot(["nodes"]).nodes
    return summed(node.total for node in everything if node.state in ("ALIVE", "DRAINING"))


def available_resources() -> dict[str, float]:
    """Return what no task, actor or placement group holds. What is used up is left out."""
    return summed(node.available for node in engine().snapshot(["nodes"]).nodes)


def summed(each: Iterable[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = Counter()  # type: ignore[assignment]
    for amounts in each:
        total.update(amounts)
    return {name: round(amount, 4) for name, amount in total.items() if amount > 0}


def request_resources(
    num_cpus: int | None = None,
    bundles: list[dict[str, float]] | None = None,
    bundle_label_selectors: list[dict[str, str]] | None = None,
) -> None:
    """Have the autoscaler keep the cluster at least this large, until the next call replaces it."""
    cpus = 0 if num_cpus is None else checks.count(num_cpus, "num_cpus")
    if bundles is not None and not isinstance(bundles, list):
        raise TypeError(f"bundles must be a list of dicts of resources, not {bundles!r}.")
    shapes = [to_demand(checks.bundle(bundle, "a bundle")) for bundle in bundles or []]
    rules = checks.selectors(bundle_label_selectors, "bundle_label_selectors", len(shapes))
    kept = [index for index, shape in enumerate(shapes) if shape]
    engine().request_resources(
        [shapes[index] for index in kept] + [to_demand({"CPU": 1})] * cpus,
        {place: rules[index] for place, index in enumerate(kept) if rules},
    )


def drain_node(node_id: str, deadline_s: float | None = None) -> None:
    """Remove a node without losing anything, and return when it is gone.

    It takes no new work. Once its running work has ended, its objects move to the head's node.
    What still runs after `deadline_s` is stopped: tasks run again elsewhere, and actors restart if
    `max_restarts` allows. With no deadline, an actor keeps the node for as long as it lives.
    """
    deadline_s = None if deadline_s is None else checks.timeout(deadline_s, "deadline_s")
    engine().drain_node(checks.text(node_id, "node_id"), deadline_s)
