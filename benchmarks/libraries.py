"""Programs of Ray's libraries, from start to exit, on the embedded engine and on the real Ray.

`python -m benchmarks.libraries [NAME ...]` runs some of them.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.programs import run_command
from tidegate._os.processes import adopt_orphans

ROOT = Path(__file__).parents[1]
# Script, and the floors for our time and our memory over Ray's.
PROGRAMS = {
    "tune": ("tests/compat/programs/ray_tune.py", 0.5, 0.6),
    "rllib": ("tests/compat/programs/ray_rllib.py", 0.75, 0.75),
    "train": ("tests/compat/programs/ray_train.py", 0.5, 0.6),
    "data": ("tests/compat/programs/ray_data.py", 0.5, 0.6),
    "long": ("benchmarks/scripts/long_search.py", 1.0, 1.0),
}


def compare(name):
    script, time_floor, memory_floor = PROGRAMS[name]
    ours, rays = (
        run_command([sys.executable, *launcher, ROOT / script], sample_every_s=1.0)
        for launcher in (["-m", "tidegate", "run"], [])
    )
    shown = [[line for line in run[0] if line.startswith("=>")] for run in (ours, rays)]
    if not shown[0] or shown[0] != shown[1]:
        raise AssertionError(f"{name} printed {shown[0]}, and on Ray {shown[1]}")
    cells = (
        f"{s:.1f} s; {cpu_s:.0f} s; {peak / MIB:.0f} MiB" for _, s, cpu_s, peak in (ours, rays)
    )
    time_ratio, memory_ratio = ours[1] / rays[1], ours[3] / rays[3]
    verdict = measure.verdict(name, time_ratio <= time_floor and memory_ratio <= memory_floor)
    return [name, *cells, f"{time_ratio:.2f}", f"{memory_ratio:.2f}", verdict]


def run(chosen=()):
    if not measure.offline():
        measure.console.print("Ray's libraries are left out: they need scripts/offline.")
        return
    adopt_orphans()
    # Or whoever runs first would compile the libraries for both. A few files are not Python 3.
    compile_all = [sys.executable, "-m", "compileall", "-j0", sysconfig.get_path("purelib")]
    subprocess.run(compile_all, check=False, capture_output=True)
    header = ["program", "tidegate", "Ray", "time over Ray's", "memory over Ray's", ""]
    rows = [compare(name) for name in chosen or PROGRAMS]
    measure.show("Ray's libraries: time, CPU time and peak memory", header, rows)


if __name__ == "__main__":
    run(sys.argv[1:])
