"""Elastic training: the cost of a death, of having no death, and of more rows."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

import tidegate as tg
from benchmarks import measure
from benchmarks.measure import MIB
from tidegate import train

PARAMS = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1}
ROWS, COLUMNS, ROUNDS, WORKERS = 240_000, 28, 60, 2


def write_data(folder, rows):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(rows // 10_000):
        x = rng.normal(size=(COLUMNS, 10_000)).astype(np.float32)
        y = x[0] * x[1] + np.sin(3 * x[2:9]).sum(0) + rng.normal(size=10_000) > 0
        table = pa.table({**{f"x{i}": column for i, column in enumerate(x)}, "y": y.astype(int)})
        pq.write_table(table, folder / f"part-{number:03}.parquet")
    return folder


def saboteur(notes):
    """Kills rank 1 before round 20. Notes when, and when a later round next finishes."""

    class Saboteur(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            rounds = model.num_boosted_rounds()
            if rounds == 20 and xgboost.collective.get_rank() == 1 and not os.path.exists(notes):
                Path(notes).write_text(f"{time.time()}\n")
                os.kill(os.getpid(), signal.SIGKILL)
            if rounds == 21:
                with open(notes, "a") as file:
                    file.write(f"{time.time()}\n")
            return False

    return Saboteur()


def plain(folder, rounds, _):
    table = pq.read_table(folder)
    return xgboost.train(PARAMS, xgboost.QuantileDMatrix(table.drop("y"), table["y"]), rounds)


def ours(folder, rounds, callbacks, workers=WORKERS):
    with tg.init(num_cpus=2):
        data = train.Dataset(folder, "y")
        return train.fit(PARAMS, data, rounds, workers=workers, callbacks=callbacks).model


def ray_train(folder, rounds, callbacks):
    import ray
    from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    class Saver(xgboost.callback.TrainingCallback):
        """A report holds training up, so: one at the end, and with a death one each five rounds."""

        def after_iteration(self, model, epoch, evals_log):
            done = model.num_boosted_rounds()
            if done == rounds or (callbacks and done % 5 == 0):
                with tempfile.TemporaryDirectory() as saved:
                    model.save_model(f"{saved}/{RayTrainReportCallback.CHECKPOINT_NAME}")
                    ray.train.report({}, ray.train.Checkpoint.from_directory(saved))
            return False

    def loop():
        context, saved = ray.train.get_context(), ray.train.get_checkpoint()
        files = sorted(Path(folder).iterdir())[context.get_world_rank() :: WORKERS]
        table, model = pq.read_table(files), saved and RayTrainReportCallback.get_model(saved)
        matrix = xgboost.QuantileDMatrix(table.drop("y"), table["y"])
        left = rounds - (model.num_boosted_rounds() if model else 0)
        xgboost.train(PARAMS, matrix, left, xgb_model=model, callbacks=[Saver(), *callbacks])

    ray.init(num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        run = ray.train.RunConfig(storage_path=storage, failure_config=ray.train.FailureConfig(2))
        scaling = ray.train.ScalingConfig(num_workers=WORKERS)
        result = XGBoostTrainer(loop, scaling_config=scaling, run_config=run).fit()
        return RayTrainReportCallback.get_model(result.checkpoint)


def dask(folder, rounds, _):
    import dask.dataframe
    import distributed
    from xgboost import dask as on_dask

    with distributed.Client(n_workers=WORKERS, threads_per_worker=1, dashboard_address=None) as c:
        frame = dask.dataframe.read_parquet(folder).persist()
        matrix = on_dask.DaskQuantileDMatrix(c, frame.drop(columns="y"), frame["y"])
        return on_dask.train(c, PARAMS, matrix, rounds)["booster"]


RUNNERS = {
    "plain": plain,
    "tidegate": ours,
    "one": lambda *job: ours(*job, workers=1),
    "four": lambda *job: ours(*job, workers=4),
    "ray": ray_train,
    "dask": dask,
}


def job(runner, folder, rounds, notes=""):
    """Return the seconds of a whole program, from its start to its model."""
    command = [sys.executable, "-m", __name__, runner, folder, str(rounds), notes]
    start = time.time()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (line,) = [line for line in done.stdout.splitlines() if line.startswith('{"at"')]
    return json.loads(line)["at"] - start


def recovery_s(runner, folder):
    with tempfile.TemporaryDirectory() as scratch:
        job(runner, folder, 25, f"{scratch}/notes")
        killed_at, next_round_at, *_ = map(float, Path(scratch, "notes").read_text().split())
    return next_round_at - killed_at


def worker_bytes(folder):
    """Return the peak PSS of one worker's processes, sampled at each round."""
    peaks = []

    def sample(_):
        holder = next(p for p in measure.family() if p.name() == "tidegate-shards")
        peaks.append(measure.pss_bytes([holder.parent(), holder, *holder.children()]))

    with tg.init(num_cpus=2):
        train.fit(PARAMS, train.Dataset(folder, "y"), 8, workers=WORKERS, on_progress=sample)
    return max(peaks)


def rows(scratch):
    tiny, small, large = (write_data(scratch / str(n), n) for n in (10_000, ROWS, 10 * ROWS))
    for runner, count in (("four", 4), ("tidegate", WORKERS)):
        deaths = [recovery_s(runner, small) for _ in range(5)]
        median = statistics.median(deaths)
        found = f"{median:.2f} s, worst of 5 {max(deaths):.2f} s"
        yield f"death to next round, {count} workers", found, "0.5 s", median <= 0.5
    theirs = recovery_s("ray", small)
    yield "the same in Ray Train, 2 workers", f"{theirs:.1f} s", "slower", median < theirs

    seconds = {name: job(name, small, ROUNDS) for name in ("tidegate", "ray", "dask")}
    found = "; ".join(f"{name} {each:.1f} s" for name, each in seconds.items())
    yield "no deaths, 2 workers", found, "no slower", min(seconds, key=seconds.get) == "tidegate"
    alone, library = job("one", large, 300), job("plain", large, 300)
    found = f"{alone:.1f} s; plain {library:.1f} s"
    yield "1 worker, 10x rows, 300 rounds", found, "within 15%", alone < 1.15 * library
    growth = job("tidegate", large, ROUNDS) / seconds["tidegate"]
    yield "time at 10x rows", f"{growth:.1f}x", "10x", growth <= 10

    imports = worker_bytes(tiny)
    for folder, count in ((small, ROWS), (large, 10 * ROWS)):
        shards, used = count * COLUMNS * 4 / WORKERS, worker_bytes(folder) - imports
        found = f"{used / MIB:.0f} MiB, {used / shards:.1f}x its shards"
        yield f"a worker's memory at {count:,} rows", found, "2x", used < 2 * shards


def run():
    if not measure.offline():
        measure.console.print("Training is left out: it needs scripts/offline.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        measure.show_targets("Training", [*rows(Path(scratch))])


if __name__ == "__main__":
    name, data_folder, round_count, notes_path = sys.argv[1:]
    if not measure.offline():
        sys.exit("Run this under scripts/offline.")
    booster = RUNNERS[name](
        data_folder, int(round_count), [saboteur(notes_path)] * bool(notes_path)
    )
    assert booster.num_boosted_rounds() == int(round_count)
    print(json.dumps({"at": time.time()}), flush=True)
