"""`make bench`, or `make bench ARGS="core memory"` for some of it. Fails if a target is missed."""

import importlib
import sys

from benchmarks import measure

SUITES = ["core", "memory", "clusters", "training", "quality", "on_ray", "watching", "programs"]
SUITES += ["steady", "scale", "bounds", "learning", "jobs", "maps", "width", "launch", "libraries"]
ON_REQUEST = ["profile", "soak", "cores"]

chosen = sys.argv[1:] or SUITES
if unknown := set(chosen) - {*SUITES, *ON_REQUEST}:
    sys.exit(
        f"There is no suite {', '.join(unknown)}. Choose from: {', '.join(SUITES + ON_REQUEST)}."
    )
measure.console.print(measure.machine())
if not measure.offline():
    measure.console.print("Not under scripts/offline, so Ray, Dask and Xoscar are left out.")
for suite in chosen:
    importlib.import_module(f"benchmarks.{suite}").run()
sys.exit(f"Missed: {'; '.join(measure.missed)}" if measure.missed else 0)
