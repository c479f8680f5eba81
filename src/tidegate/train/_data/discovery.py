"""Has tasks inspect a dataset's parts, checks that they agree, and gives the dataset's layout."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

import tidegate
from tidegate._names import suggest
from tidegate.exceptions import RayTaskError, TidegateWarning
from tidegate.train._data import inference, libsvm
from tidegate.train._data.columns import match
from tidegate.train._data.inference import Traits
from tidegate.train._data.inputs import parts_of
from tidegate.train._data.inspection import CATEGORIES, DATES, NUMBERS, Finding, inspect, runs
from tidegate.train._data.layout import Layout, Source
from tidegate.train._data.request import Request, choose
from tidegate.train._dataset import Dataset
from tidegate.train._schema import VERSION, Schema

T = TypeVar("T")

_MAX_PROBLEMS_SHOWN = 40
_MAX_WARNINGS = 5


def spread(items: Sequence[T], count: int) -> Iterator[Sequence[T]]:
    """Split into at most `count` runs of like length."""
    count = min(count, len(items))
    return (items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count))


def gather(refs: Any) -> Any:
    """Like `get`, but what is wrong with the data is raised bare, with no task around it."""
    try:
        return tidegate.get(refs)
    except RayTaskError as error:
        if type(error.cause) is ValueError:
            raise ValueError(*error.cause.args) from None
        raise


_inspect = tidegate.remote(num_cpus=0, name="inspect")(lambda *args: inspect(*args))


def discover(
    dataset: Dataset,
    tasks: int,
    schema: Schema | None = None,
    *,
    traits: Traits = Traits(),  # noqa: B008
    version: int = VERSION,
    to_predict: bool = False,
) -> Layout:
    """Return the dataset's layout. With `schema`, it must have that schema's features.

    With no `tasks`, this process reads it.
    """
    roles = {r: v for r, v in dataset._roles.items() if r == "margin" or not to_predict}
    named = {role: names for role, value in roles.items() if (names := _names(value))}
    unused = [n for role, v in dataset._roles.items() if role not in roles for n in _names(v)]
    request = Request(
        named,
        schema.features if schema is not None and schema.named else dataset._features,
        [*dataset._ignore, *unused],
        dataset._categorical,
        schema,
        version if schema is None else schema.version,
        dataset._names,
        dataset._encoding,
        dataset._decimal,
        dataset._dayfirst,
        to_predict,
    )
    if tasks:
        jobs = [_inspect.remote(run, request) for run in spread(parts_of(dataset), tasks)]
        everything = [finding for findings in gather(jobs) for finding in findings]
    else:
        everything = inspect(parts_of(dataset, is_for_tasks=False), request)
    findings = [finding for finding in everything if finding.rows or finding.problems]
    if not findings:
        raise ValueError(f"There are no rows in {', '.join(f.part.name for f in everything[:3])}.")
    _even_out_libsvm(findings, request, set(roles))
    features = _features(dataset, findings, request)
    readable = [finding for finding in findings if finding.choice.features or not finding.problems]
    columns = [_columns_in(finding, features, request) for finding in readable]
    _check_kinds(readable, columns, features, schema)
    _report(findings)
    starts = np.cumsum([0, *(finding.rows for finding in findings)])
    given = {r: _given(r, v, int(starts[-1])) for r, v in roles.items() if r not in named}
    if schema is None:
        by_feature = zip(features, zip(*columns, strict=True), strict=True)
        found = {name: list(zip(findings, own, strict=True)) for name, own in by_feature}
        is_named = not findings[0].part.is_matrix or dataset._names is not None
        label = [(f, name) for f in findings for name in f.choice.roles.get("label", ())]
        schema = inference.infer(found, is_named, traits, version)
        schema = replace(schema, classes=inference.classes(label, given.get("label")))
    if dataset._missing is not None:
        schema = replace(schema, missing=dataset._missing)
    queries = () if to_predict else _queries(findings, starts, given.pop("group", None))
    sources = [
        Source(f.part, own, {r: names for r, names in f.choice.roles.items() if r != "group"})
        for f, own in zip(findings, columns, strict=True)
    ]
    stored = {role: tidegate.put(array) for role, array in given.items()}
    return Layout(schema, sources, starts, stored, *queries)


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    # One text for each row is a label's values, not its name.
    return (
        list(names)
        if all(isinstance(n, str) for n in names) and len(set(names)) == len(names)
        else []
    )


def _even_out_libsvm(findings: list[Finding], request: Request, roles: set[str]) -> None:
    """Give all such files one width. An index that the model never saw cannot matter to it."""
    files = [f for f in findings if f.part.format == "libsvm" and not f.problems]
    width = max((len(finding.part.columns) for finding in files), default=0)
    if request.known is not None and request.features is None and not request.ignored:
        width = len(request.known.features)
    for finding in files:
        with finding.part.blamed():
            if set(request.role_names) - {libsvm.LABEL, libsvm.QUERY} or request.categorical:
                raise ValueError("a LibSVM file has no named columns, and none with categories")
            finding.part.widen(max(width, len(request.names or ())), request.names)
            finding.choice = choose(replace(request, roles={}), finding.part.columns, [])
        if not request.to_predict and ("label" in request.roles or "label" not in roles):
            finding.choice.roles["label"] = [libsvm.LABEL]


def _features(dataset: Dataset, findings: list[Finding], request: Request) -> list[str]:
    first = next((finding for finding in findings if finding.choice.features), findings[0])
    if request.known is None and not first.choice.features and not first.problems:
        raise ValueError(f"{first.part.name} has no column to learn from, besides its label.")
    columns = [*first.part.columns, *first.part.on_request]
    ignored = [] if dataset._may_lack_ignored else dataset._ignore
    for option, names in {"ignore": ignored, "categorical": dataset._categorical}.items():
        for name in (n for n in names if first.choice.features and not match([n], columns)):
            hint = suggest(name, columns[:50])
            first.problems[name] = f"it has no column {name!r}, given as {option}. {hint}"
    if request.known is not None:
        return request.known.features
    return dataset._features or first.choice.features


def _columns_in(finding: Finding, features: list[str], request: Request) -> list[str]:
    """Return what the part calls each of the features."""
    part, own = finding.part, finding.choice.features
    with part.blamed():
        found = match(features, own)
    is_unnamed = request.known is not None and not request.known.named
    if len(found) < len(features) and (is_unnamed or (part.is_matrix and not request.names)):
        by_place = part.columns if part.is_matrix and not own else own
        if len(by_place) != len(features):
            finding.problems[""] = f"it has {len(by_place)} features, not {len(features)}"
        return by_place
    lacking = [name for name in features if name not in found]
    extra = sorted(set(own) - set(found.values()))
    for verb, names in (("lacks", lacking), ("has an extra", extra)):
        if names:
            finding.problems[verb] = (
                f"it {verb} column {', '.join(map(repr, names[:_MAX_PROBLEMS_SHOWN]))}. Every file "
                "needs the same features: choose them with features= or ignore="
            )
    if len(set(found.values())) < len(found):
        shared = [n for n, column in found.items() if [*found.values()].count(column) > 1]
        finding.problems["shared"] = f"it has one column for {' and '.join(map(repr, shared))}"
    return [found.get(name, "") for name in features]


def _check_kinds(
    findings: list[Finding], columns: list[list[str]], features: list[str], known: Schema | None
) -> None:
    expected: dict[str, str] = {}
    if known is not None:
        expected = dict.fromkeys(features, NUMBERS) | dict.fromkeys(known.dates, DATES)
        expected |= dict.fromkeys(known.categories, CATEGORIES)
    for finding, own in zip(findings, columns, strict=True):
        for name, column in zip(features, own, strict=False):
            kind = finding.kinds.get(column)
            if kind is not None and kind != expected.setdefault(name, kind):
                finding.problems[column] = (
                    f"column {name!r} holds {kind}, but {expected[name]} elsewhere. Mend that, or "
                    "list the column in categorical= or ignore="
                )


def _report(findings: list[Finding]) -> None:
    """Raise one error with all problems. Where many files have the same, one stands for them."""
    files: dict[str, list[str]] = {}
    for finding in findings:
        for problem in dict.fromkeys(finding.problems.values()):
            files.setdefault(problem, []).append(finding.part.name)
    lines = [
        f"{name}{f' (and {len(others)} more)' * bool(others)} cannot be used: "
        f"{problem}{'.' * (not problem.endswith(('.', '?')))}"
        for problem, (name, *others) in files.items()
    ]
    if len(lines) > 1:
        more = [f"And {len(lines) - _MAX_PROBLEMS_SHOWN} more."] * (
            len(lines) > _MAX_PROBLEMS_SHOWN
        )
        lines = [f"The data has {len(lines)} problems.", *lines[:_MAX_PROBLEMS_SHOWN], *more]
    if lines:
        raise ValueError("\n".join(lines))
    texts = [f"{f.part.name}: {text}." for f in findings for text in f.warnings]
    for text in texts[:_MAX_WARNINGS]:
        warnings.warn(text, TidegateWarning, stacklevel=5)


def _given(role: str, value: Any, rows: int) -> Any:
    pieces = value if isinstance(value, list | tuple) else [value]
    if pieces and isinstance(pieces[0], tidegate.ObjectRef):
        value = np.concatenate([np.asarray(piece) for piece in tidegate.get(list(pieces))])
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim not in (1, 1 + (role in ("label", "margin"))) or len(array) != rows:
        raise ValueError(f"The {role} has shape {array.shape}, but the data has {rows} rows.")
    return array


def _queries(findings: list[Finding], starts: Any, given: Any) -> tuple[Any, ...]:
    """Return the queries' first rows and their ids, if there are any."""
    found = [
        (ids, rows + start)
        for finding, start in zip(findings, starts, strict=False)
        for ids, rows in finding.queries
    ]
    if given is not None:
        found = [runs(given, 0)]
    elif found and (without := [f.part.name for f in findings if not f.queries]):
        raise ValueError(f"{without[0]} has no queries, but other files have.")
    if not found:
        return ()
    all_ids, all_rows = (np.concatenate(column) for column in zip(*found, strict=True))
    ids, firsts = runs(all_ids, 0)  # A query may go on from one batch or file to the next.
    distinct, counts = np.unique(ids.astype(str), return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"The rows of query {distinct[counts.argmax()]} are not adjacent. Sort by the group."
        )
    return np.r_[all_rows[firsts], starts[-1]], ids
