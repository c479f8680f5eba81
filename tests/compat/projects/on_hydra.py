"""Hydra: a sweep through its Ray launcher."""

import sys
import tempfile
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def job(config):
    Path(config.folder, f"{config.n}.out").write_text(str(config.n**2))


with tempfile.TemporaryDirectory() as folder:
    sys.argv[1:] = ["-m", "hydra/launcher=ray", "+n=1,2,3", f"+folder={folder}"]
    sys.argv.append(f"hydra.sweep.dir={folder}")
    job()
    print("=>", sorted(path.read_text() for path in Path(folder).glob("*.out")))
