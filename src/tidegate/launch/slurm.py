"""All that we ask of Slurm, through its own commands and variables."""

from __future__ import annotations

import functools
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from tidegate._sizes import MIB
from tidegate.launch.messages import Share

_TIMEOUT_S = 120.0
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
_SHAPES_A_STEP = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|NNODES|DISTRIBUTION|CPU_BIND.*|(CPUS|GPUS|TRES)_PER_TASK)|SRUN_.*"
)


def call(*command: str, text: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=os.fsencode(text), capture_output=True, timeout=_TIMEOUT_S, check=False
        )
    except FileNotFoundError:
        raise OSError(f"There is no {command[0]} here. Run this on a Slurm login node.") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"Slurm has not answered {command[0]} in {_TIMEOUT_S:g} s.") from None
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")


# Inside an allocation


def allocation() -> dict[str, Share]:
    """Return what it has on each node."""
    names, counts = (os.environ.get(f"SLURM_JOB_{n}") for n in ("NODELIST", "CPUS_PER_NODE"))
    if not (names and counts):
        raise ValueError(
            "--slurm needs an allocation, and this is outside one. Run it under salloc or sbatch, "
            'or use `tidegate submit --sbatch "-N2 -t 60"`.'
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        raise ValueError("srun has started several copies of this command. Run it without srun.")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    cpus = [int(count) for count, times in groups for _ in range(int(times or 1))]
    details = call("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
    memory = {
        node: int(mebibytes) * MIB
        for nodes, mebibytes in re.findall(r"(?m)^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+)", details)
        for node in _expand(nodes)
    }
    nodes = zip(_expand(names), cpus, strict=False)
    return {node: Share(count, memory.get(node, 0)) for node, count in nodes}


@functools.cache
def _expand(nodes: str) -> list[str]:
    return (
        call("scontrol", "show", "hostnames", nodes).split() if "[" in nodes else nodes.split(",")
    )


def this_node() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def step_on(node: str, job_id: str) -> list[str]:
    """Return the start of a command that runs there once, with all of the job's resources."""
    unset = [word for name in os.environ if _SHAPES_A_STEP.fullmatch(name) for word in ("-u", name)]
    return [
        *("env", *unset, "srun", f"--jobid={job_id}", f"--nodelist={node}", "--job-name=tidegate"),
        *("--nodes=1", "--ntasks=1", "--overlap", "--whole", "--mpi=none"),
        *("--export=ALL", "--quiet"),
    ]


def hide_others_gpus() -> None:
    """Slurm names a job's GPUs in this variable, but leaves it unset for a job that has none."""
    if not any(os.environ.get(f"SLURM_{n}") for n in ("GPUS_ON_NODE", "JOB_GPUS", "STEP_GPUS")):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


# The queue


def submit(name: str, options: Sequence[str], command: Sequence[str], log: str) -> str:
    """Return the job's id. With --no-kill, the job outlives a node that fails."""
    log = log.replace("%", "%%")
    defaults = [f"--job-name={name}", "--requeue", "--no-kill"]
    fixed = ["--parsable", f"--output={log}", f"--error={log}", "--open-mode=append"]
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    answer = call("sbatch", *defaults, *options, *fixed, text=script)
    if not (found := re.search(r"(?m)^(\d+)(;.*)?$", answer)):
        raise ValueError(f"sbatch has queued no job. It said: {answer.strip()}")
    return found[1]


class Queued(NamedTuple):
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def queue() -> dict[str, Queued]:
    """Return this user's jobs by id. Slurm forgets one some minutes after its end."""
    listed = call("squeue", "--noheader", "--all", "--me", "--states=all", "--format=%i|%T|%r")
    rows = (line.split("|", 2) for line in listed.splitlines() if line.count("|") >= 2)
    return {job_id: Queued(state, reason) for job_id, state, reason in rows}


class Facts(NamedTuple):
    limit_s: float
    left_s: float
    restarts: int
    is_preempted: bool
    state: str


def facts(job_id: str) -> Facts:
    shown = call("scontrol", "--oneliner", "show", "job", job_id)
    fields = dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", shown)))
    limit_s, state = _seconds(fields["TimeLimit"]), fields["JobState"]
    return Facts(
        limit_s,
        limit_s - _seconds(fields["RunTime"]) if limit_s < float("inf") else limit_s,
        int(fields["Restarts"]),
        state == "PREEMPTED" or fields.get("PreemptTime", "None") != "None",
        state,
    )


def _seconds(text: str) -> float:
    """Anything but a duration, such as UNLIMITED, is no limit."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)):
        return float("inf")
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
