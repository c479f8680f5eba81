"""`tidegate train` and `tidegate predict`."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

import tidegate
from tidegate import train as training
from tidegate.cli.clashes import refuse_clashes
from tidegate.observe.text import plain

_F = TypeVar("_F", bound=Callable[..., Any])

_address = click.option("--address", help="Run on this cluster. [a new one on this machine]")


def _count(name: str, default: int, text: str, least: int = 1) -> Callable[[_F], _F]:
    kind = click.IntRange(least)
    return click.option(name, type=kind, default=default, show_default=True, help=text)


_workers = _count("--workers", 1, "How many processes share the rows.")
_READING = {
    "names": click.option(
        "--names",
        metavar="A,B,...",
        callback=lambda _, __, text: text and [name.strip() for name in text.split(",")],
        help="The columns of a CSV file that has no header.",
    ),
    "encoding": click.option("--encoding", help="Of text that is not UTF-8, such as shift_jis."),
    "decimal": click.option(
        "--decimal", type=click.Choice([".", ","]), help="If a CSV leaves doubt."
    ),
    "dayfirst": click.option(
        "--dayfirst/--monthfirst", default=None, help="If a CSV's dates leave doubt."
    ),
}


def _reading(command: _F) -> _F:
    for option in reversed(_READING.values()):
        command = option(command)
    return command


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: click.echo(
            f"Warning: {plain(str(text))}", err=True
        )
        yield


def _parameters(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        try:
            found[key] = json.loads(text)
        except ValueError:
            found[key] = text
    return found


def _output(_: click.Context, __: click.Parameter, path: str | None) -> Path | None:
    if path is not None and not os.access(Path(path).absolute().parent, os.W_OK):
        raise click.BadParameter(f"the folder of {path} does not exist, or cannot be written to")
    return None if path is None else Path(path)


def _out(name: str, text: str, required: bool = True) -> Callable[[_F], _F]:
    kind = click.Path(dir_okay=False)
    return click.option(name, required=required, type=kind, callback=_output, help=text)


def _local_files(what: str, sources: Iterable[str | None]) -> Iterator[tuple[str, str]]:
    from tidegate.train._data.files import find

    for source in sources:
        if source is not None and ("://" not in source or source.startswith("file://")):
            with contextlib.suppress(FileNotFoundError):  # Reading the data will say so.
                yield from ((what, file.path) for file in find(source, None)[1])


def _save(model: Any, library: str, out: Path) -> None:
    if library == "lightgbm":
        data = model.model_to_string().encode()
    else:
        data = model.save_raw("json" if out.suffix == ".json" else "ubj")
    partial = out.with_name(f".{out.name}.{os.getpid()}")
    partial.write_bytes(data)
    partial.replace(out)


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--label", help="The column to predict. LibSVM files need none.")
@_out("--out", "Where to save the model, in the library's own format.")
@_count("--rounds", 100, "How many rounds of boosting.")
@_workers
@click.option(
    "--library",
    type=click.Choice(["xgboost", "lightgbm"]),
    default="xgboost",
    show_default=True,
    help="Which library grows the trees.",
)
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=_parameters,
    metavar="KEY=VALUE",
    help="A parameter of the library, such as max_depth=4. Repeat it for more.",
)
@click.option("--valid", help="Data to score each round.")
@click.option("--early-stopping-rounds", type=click.IntRange(1), help="Needs --valid.")
@click.option("--weight", help="The column of weights.")
@click.option("--group", help="The column of query ids, for ranking.")
@click.option("--ignore", multiple=True, help="A column not to use.")
@click.option("--categorical", multiple=True, help="A column of numbers that are categories.")
@_reading
@click.option("--checkpoint-dir", help="Record each round here. The same command resumes.")
@click.option("--max-memory", help="Each worker's limit, such as 2GB.")
@_count("--max-restarts", 10, "How many deaths to survive; -1 for any number.", least=-1)
@_out("--report", "Write the outcome, curves and events to this HTML file.", required=False)
@_address
@_plain_warnings()
def train(
    data: tuple[str, ...],
    out: Path,
    report: Path | None,
    address: str | None,
    valid: str | None,
    **options: Any,
) -> None:
    """Train boosted trees on DATA: Parquet, CSV or LibSVM files, folders or globs."""
    from rich import progress
    from rich.console import Console

    from tidegate.train._checkpoints.log import FILE_NAME

    if options["early_stopping_rounds"] and not valid:
        raise click.UsageError("--early-stopping-rounds needs --valid.")
    names = ("label", "weight", "group", "ignore", "categorical", *_READING)
    described = {name: options.pop(name) for name in names}
    evals = {"train": training.Dataset(data, **described)}
    if valid is not None:
        evals["valid"] = training.Dataset(valid, **described)
    kept = [*_local_files("the training data", data), *_local_files("the data of --valid", [valid])]
    if options["checkpoint_dir"] is not None:
        kept.append(("the checkpoint", os.path.join(options["checkpoint_dir"], FILE_NAME)))
    refuse_clashes({"--out": out, "--report": report}, kept)
    status = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), status
    result = training.Result(state="failed")  # All that is known before the first round.

    def show(news: training.Round | training.Event) -> None:
        if isinstance(news, training.Event):
            result.events += [] if result.history else [news]
            bar.console.print(news.message, markup=False, highlight=False)
            return
        scores = "".join(f"{name} {value:.4g}, " for name, value in news.metrics.items())
        text = f"{scores}{news.workers} of {options['workers']} workers"
        bar.update(task, completed=news.round + 1, description=text)

    def follow(so_far: training.Result, _: object) -> None:
        nonlocal result
        result = so_far

    bar = progress.Progress(*columns, console=Console(stderr=True))
    try:
        with tidegate.init(address), bar:
            task = bar.add_task("reading the data", total=options["rounds"])
            result = training.fit(
                data=evals["train"], evals=evals, on_progress=show, _after_round=follow, **options
            )
    except training.TrainingError as error:
        result = error.result
        raise
    except (Exception, KeyboardInterrupt) as error:
        reason = "It was interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
        if result.model is None:  # Or else the training was over.
            result.state, result.reason = "failed", reason or type(error).__name__
        raise
    finally:
        if result.model is not None:
            _save(result.model, options["library"], out)
            click.echo(f"Saved the model to {out}, after {len(result.history)} rounds.")
        if report is not None:
            result.save_report(report, f"Training of {out.name}")


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("data", nargs=-1, required=True)
@_out("--out", "A .csv or .parquet file, with one row for each row of DATA.")
@_workers
@_reading
@_address
@_plain_warnings()
def predict(
    model: Path, data: tuple[str, ...], out: Path, workers: int, address: str | None, **reading: Any
) -> None:
    """Predict with MODEL for DATA: Parquet, CSV or LibSVM files, folders or globs."""
    dataset = training.Dataset(data, **reading)
    import pyarrow.csv
    import pyarrow.parquet

    from tidegate.train._elastic.attempt import library

    refuse_clashes({"--out": out}, [("the model", model), *_local_files("the data", data)])
    saved = model.read_bytes()
    if not saved.startswith((b"{", b"tree")):
        raise ValueError(f"{model} is not a model of XGBoost or LightGBM.")
    backend = library("lightgbm" if saved.startswith(b"tree") else "xgboost")
    booster = backend.load(saved, None)
    with tidegate.init(address):
        scores = training.predict(booster, dataset, workers=workers)
    columns = {"prediction": scores}
    if scores.ndim == 2:
        classes = backend.schema_of(booster).classes or range(scores.shape[1])
        columns = {f"prediction_{name}": scores[:, index] for index, name in enumerate(classes)}
    write = pyarrow.parquet.write_table if out.suffix == ".parquet" else pyarrow.csv.write_csv
    write(pyarrow.table(columns), out)
    click.echo(f"Wrote {len(scores)} predictions to {out}.")
