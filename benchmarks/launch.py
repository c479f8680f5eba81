"""Three Slurm nodes in namespaces: how soon work starts, and how a map of short items is shared."""

import json
import os
import statistics

from benchmarks import measure

ROUNDS = int(os.environ.get("ROUNDS", "3"))
ITEMS = 50_000

FIRST = """
import json, socket, sys, time
import {api} as api

api.init()
where = api.remote(lambda pause_s: (time.sleep(pause_s), socket.gethostname())[1])
seen = {{api.get(where.remote(0))}}
first_s = time.time() - float(sys.argv[1])
while len(seen) < 3:
    seen |= set(api.get([where.remote(0.05) for _ in range(12)]))
print(json.dumps([first_s, time.time() - float(sys.argv[1])]))
"""
BY_HAND = """#!/bin/sh
began=$(date +%s.%N)
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(mcookie)
role="--head --include-dashboard=false"
for node in $(scontrol show hostnames); do
    srun -N1 -n1 -w $node ray start --block --num-cpus=2 --object-store-memory=600000000 \\
        --node-ip-address=$(getent hosts $node | cut -d' ' -f1) $role >$node.log 2>&1 &
    until grep -qs "Ray runtime started" $node.log; do kill -0 $! || exit; sleep 0.05; done
    role=--address=n1:6379 steps="$steps $!"
done
RAY_ADDRESS=n1:6379 python first_ray.py $began
rm n?.log
kill $steps
wait
"""
OURS = "#!/bin/sh\ntidegate run --slurm first_tidegate.py $(date +%s.%N)\n"
MAP = f"""
import collections, json, os, time
import ray, tidegate

def work(number):
    return sum(range(number % 7, 3000)), os.uname().nodename

def timed(action):
    began = time.perf_counter()
    results = action()
    took_s = time.perf_counter() - began
    assert [value for value, _ in results] == expected
    return took_s, max(collections.Counter(host for _, host in results).values()) / len(items)

def in_chunks(size):
    refs = [chunk.remote(items[at : at + size]) for at in range(0, len(items), size)]
    return [result for part in ray.get(refs) for result in part]

tidegate.init()
items, chunk = range({ITEMS}), ray.remote(lambda part: list(map(work, part)))
expected = [work(number)[0] for number in items]
where = tidegate.remote(lambda: (time.sleep(0.1), os.uname().nodename, os.getpid())[1:])
while len(set(tidegate.get([where.remote() for _ in range(12)]))) < 6:
    pass
ways = {{"loop": lambda: list(map(work, items)), "imap": lambda: list(tidegate.imap(work, items))}}
ways |= {{str(size): lambda size=size: in_chunks(size) for size in (250, 1000, 4000)}}
rounds = [{{name: timed(way) for name, way in ways.items()}} for _ in range(1 + {ROUNDS})]
print(json.dumps(rounds))
"""


def in_a_batch(site, script):
    (site.home / "batch.sh").write_text(script)
    site.await_idle_nodes()
    job_id = site.run("sbatch --parsable -t 3 -N3 -c2 -o out batch.sh").strip()
    while site.run(f"squeue --noheader --jobs={job_id}; sleep 0.5"):
        pass
    output = (site.home / "out").read_text()
    found = [line for line in output.splitlines() if line.startswith("[") and line[-1] == "]"]
    assert found, output
    return json.loads(found[-1])


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def starting(site):
    for api in ("ray", "tidegate"):
        (site.home / f"first_{api}.py").write_text(FIRST.format(api=api))
    pairs = [(in_a_batch(site, OURS), in_a_batch(site, BY_HAND)) for _ in range(ROUNDS)]
    (first_s, all_s), (their_first_s, their_all_s) = map(medians, zip(*pairs, strict=True))
    ratio = first_s / their_first_s
    first = f"{first_s:.1f} s, by hand {their_first_s:.1f} s: {ratio:.2f}"
    every = f"{all_s:.1f} s, by hand {their_all_s:.1f} s"
    return [
        ("first result", first, "half, or better a quarter", ratio <= 0.5),
        ("results from all three nodes", every, "sooner", all_s < their_all_s),
    ]


def mapping(site):
    (site.home / "map.py").write_text(MAP)
    first, *rounds = in_a_batch(site, "#!/bin/sh\ntidegate run --slurm map.py\n")
    found = {name: medians([each[name] for each in rounds]) for name in rounds[0]}
    (loop_s, _), (ours_s, share) = found.pop("loop"), found.pop("imap")
    size, (best_s, _) = min(found.items(), key=lambda pair: pair[1])
    times = f"{ours_s:.2f} s; bare Ray in chunks of {size} {best_s:.2f} s; a loop {loop_s:.2f} s"
    first_s, first_share = first["imap"]
    cold = f"{first_s:.2f} s, with {first_share:.0%} on the busiest node"
    return [
        ("the program's first map", cold, "45% at most", first_share <= 0.45),
        (f"a map of {ITEMS:,} short items", times, "faster than bare Ray", ours_s < best_s),
        ("the busiest node's share of it", f"{share:.0%}", "45% at most", share <= 0.45),
    ]


def run():
    from tests.launch import sites

    if reason := sites.why_not() if measure.offline() else "it is not under scripts/offline":
        measure.console.print(f"Several hosts are left out: {reason}.")
        return
    site = sites.Site()
    try:
        (site.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        measure.show_targets("Three Slurm nodes", starting(site))
        measure.show_targets("A map on them", mapping(site))
    finally:
        site.close()
