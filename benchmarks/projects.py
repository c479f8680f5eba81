"""Other people's projects that use Ray, from start to exit, on the embedded engine and on Ray.

`make bench-projects [ARGS="daft hydra"]` installs each into an environment of its own, and then
runs its program from `tests/compat/projects` on both. They must print the same.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks import measure
from benchmarks.programs import run_command
from tidegate._os.processes import adopt_orphans

ROOT = Path(__file__).parents[1]
ENVIRONMENTS = Path(sys.prefix) / "projects"
RAY = "ray[data,tune]==2.61.0"
REQUIREMENTS = {
    "autogluon": ["autogluon.tabular[lightgbm,ray]==1.6.3"],
    "burr": [RAY, "burr==0.42.0"],
    "collective": [RAY, "torch==2.13.0"],
    "daft": ["daft[ray]==0.7.26"],
    "dask": [RAY, "dask[complete]"],
    "flaml": [RAY, "flaml[automl]==2.8.0", "optuna==5.1.0", "pandas<3"],
    "fugue": [RAY, "fugue[ray]==0.9.9", "pandas<3"],
    "hamilton": [RAY, "sf-hamilton==1.90.0"],
    "hydra": [RAY, "hydra-ray-launcher==1.2.2"],
    "lightgbm_ray": [RAY, "lightgbm_ray==0.1.9", "scikit-learn"],
    "optuna": [RAY, "optuna==5.1.0"],
    "prefect": [RAY, "prefect-ray==0.6.0"],
    "pymoo": [RAY, "pymoo==0.6.2"],
    "statsforecast": [RAY, "statsforecast==2.0.3", "fugue[ray]==0.9.9", "pandas<3"],
    "swifter": [RAY, "swifter==1.4.0", "pandas<3"],
    "unidist": [RAY, "unidist==0.7.2"],
}


def install(name):
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], ENVIRONMENTS / name
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
    (overrides := folder / "overrides.txt").write_text("cloudpickle>=3")  # Hydra's launcher pins 2.
    wanted = [
        "--overrides",
        overrides,
        "--compile-bytecode",
        "--editable",
        ROOT,
        *REQUIREMENTS[name],
    ]
    subprocess.run([*uv, "pip", "install", "-p", folder, *wanted], check=True)


def compare(name):
    python, script = (
        ENVIRONMENTS / name / "bin/python",
        ROOT / f"tests/compat/projects/on_{name}.py",
    )
    ours, rays = (run_command([python, *way, script], 0) for way in (["-m", "tidegate", "run"], []))
    shown = [[line for line in run[0] if line.startswith("=>")] for run in (ours, rays)]
    if not shown[0] or shown[0] != shown[1]:
        raise AssertionError(f"{name} printed {shown[0]}, and on Ray {shown[1]}")
    return [name, f"{ours[1]:.1f} s", f"{rays[1]:.1f} s", f"{ours[1] / rays[1]:.2f}"]


def run(chosen):
    if not measure.offline():
        sys.exit("These start Ray, so run them under scripts/offline.")
    adopt_orphans()
    header = ["project", "tidegate", "Ray", "time over Ray's"]
    measure.show("Other projects", header, [compare(name) for name in chosen])


if __name__ == "__main__":
    step, *names = sys.argv[1:]
    if step == "install":
        for each in names or REQUIREMENTS:
            install(each)
    else:
        run(names or REQUIREMENTS)
