"""`make bench`, or `make bench ARGS="core memory"` for some of it. Fails if a target is missed."""

import importlib
import sys

from benchmarks import measure

SUITES = ["core", "memory", "clusters", "training", "on_ray"]

chosen = sys.argv[1:] or SUITES
if unknown := set(chosen) - set(SUITES):
    sys.exit(f"There is no suite {', '.join(unknown)}. Choose from: {', '.join(SUITES)}.")
measure.console.print(measure.machine())
if not measure.offline():
    measure.console.print("Not under scripts/offline, so Ray, Dask and Xoscar are left out.")
for suite in chosen:
    importlib.import_module(f"benchmarks.{suite}").run()
sys.exit(f"Missed: {'; '.join(measure.missed)}" if measure.missed else 0)
