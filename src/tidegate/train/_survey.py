"""Looks through a dataset before training, in tasks: its size, columns, categories and queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tidegate
from tidegate._names import suggest
from tidegate.exceptions import RayTaskError
from tidegate.train._dataset import Dataset
from tidegate.train._layout import Layout
from tidegate.train._parts import Part, parts_of
from tidegate.train._schema import Schema, key_of

T = TypeVar("T")

_MOST_CATEGORIES = 10_000
_NUMBERS, _CATEGORIES = "numbers", "categories"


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


@dataclass
class _Brief:
    """What to look at. All names are keys."""

    roles: dict[str, list[str]]
    features: list[str] | None
    ignored: set[str]
    categorical: set[str]
    textual: set[str]
    decimal: str | None
    count_categories: bool

    def wants(self, name: str) -> bool:
        key = key_of(name)
        if any(key in keys for keys in self.roles.values()):
            return True
        return key in self.features if self.features is not None else key not in self.ignored


@dataclass
class _Finding:
    part: Part
    rows: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    """By key, for the columns that hold any value."""
    values: dict[str, set[Any]] = field(default_factory=dict)
    queries: list[tuple[Any, Any]] = field(default_factory=list)
    """Runs of equal ids, as their ids and their first rows."""


def _inspect(parts: Sequence[Part], brief: _Brief) -> list[_Finding]:
    findings = [_Finding(part) for part in parts]
    for finding in findings:
        with finding.part.blamed():
            _look_through(finding, brief)
    return findings


def _look_through(finding: _Finding, brief: _Brief) -> None:
    part, group = finding.part, brief.roles.get("group", [""])[0]
    part.open(brief.wants, lambda name: key_of(name) in brief.textual | {group}, brief.decimal)
    keys = [key_of(name) for name in part.columns]
    if len(set(keys)) < len(keys):
        raise ValueError(f"it has two columns named {max(keys, key=keys.count)!r}. Rename one")
    columns = [name for name in part.columns if brief.wants(name)]
    for batch in part.read(columns or part.columns[:1]):
        if part.is_matrix:
            chosen = [i for i, key in enumerate(keys) if key in brief.categorical]
            if chosen and part.is_sparse:
                raise ValueError("a sparse matrix cannot have categorical columns")
            arrays = {keys[i]: pa.array(batch[:, i], from_pandas=True) for i in chosen}
        else:
            arrays = {key_of(name): batch[name] for name in columns}
        for key, array in arrays.items():
            if key == group:
                finding.queries.append(_runs(array.to_numpy(zero_copy_only=False), finding.rows))
            elif array.null_count < len(array):
                _note_column(finding, brief, key, array)
        finding.rows += batch.shape[0]


def _note_column(finding: _Finding, brief: _Brief, key: str, array: Any) -> None:
    kind, types = array.type, pa.types
    numeric = any(is_it(kind) for is_it in (types.is_integer, types.is_floating, types.is_decimal))
    if (numeric or types.is_boolean(kind)) and key not in brief.categorical:
        finding.kinds[key] = _NUMBERS
        return
    textual = types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
    if not (numeric or textual or types.is_dictionary(kind) or types.is_boolean(kind)):
        raise ValueError(
            f"column {key!r} holds {kind}. Turn it into numbers, or list it in ignore="
        )
    finding.kinds[key] = _CATEGORIES
    if brief.count_categories:
        plain = array.cast(kind.value_type) if types.is_dictionary(kind) else array
        values = finding.values.setdefault(key, set())
        found = pc.unique(plain.cast(pa.string()) if textual else plain).drop_null().to_pylist()
        values.update(value for value in found if value == value)
        if len(values) > _MOST_CATEGORIES:
            raise ValueError(
                f"column {key!r} has over {_MOST_CATEGORIES:,} different values, too many for "
                "categories. If it is an id or free text, list it in ignore="
            )


def _runs(ids: Any, first_row: int) -> tuple[Any, Any]:
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
    return ids[starts], starts + first_row


_inspect_remotely = tidegate.remote(num_cpus=0, name="survey")(lambda *args: _inspect(*args))


def survey(dataset: Dataset, tasks: int, schema: Schema | None = None) -> Layout:
    """Return the dataset's layout. With `schema`, it must have that schema's features."""
    named = {role: _names(value) for role, value in dataset._roles.items() if _names(value)}
    features = dataset._features if schema is None else schema.features if schema.named else None
    known = schema.categories if schema else {}
    categorical = {key_of(name) for name in (*dataset._categorical, *known)}
    brief = _Brief(
        roles={role: [key_of(name) for name in names] for role, names in named.items()},
        features=features and [key_of(name) for name in features],
        ignored={key_of(name) for name in dataset._ignore},
        categorical=categorical,
        textual={key_of(name) for name in known} if schema else categorical,
        decimal=dataset._decimal,
        count_categories=schema is None,
    )
    jobs = [_inspect_remotely.remote(run, brief) for run in spread(parts_of(dataset), tasks)]
    everything = [finding for findings in gather(jobs) for finding in findings]
    findings = [finding for finding in everything if finding.rows]
    if not findings:
        raise ValueError(f"There are no rows in {', '.join(f.part.name for f in everything[:3])}.")
    starts = np.cumsum([0, *(finding.rows for finding in findings)])
    _check_named_columns(dataset, findings, named)
    given = {
        role: _stored(role, value, int(starts[-1]))
        for role, value in dataset._roles.items()
        if role not in named
    }
    schema = schema or _schema(dataset, findings, brief, given)
    if dataset._missing is not None:
        schema = replace(schema, missing=dataset._missing)
    layout = Layout(schema, [f.part for f in findings], starts, brief.roles, given)
    for finding in findings:
        layout.columns.append(_columns_in(finding, schema, brief))
    layout.query_starts = _query_starts(findings, starts, given)
    return layout


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    # One text for each row is a label's values, not its name.
    return (
        list(names)
        if all(isinstance(n, str) for n in names) and len(set(names)) == len(names)
        else []
    )


def _check_named_columns(
    dataset: Dataset, findings: list[_Finding], named: dict[str, list[str]]
) -> None:
    for index, part in enumerate(finding.part for finding in findings):
        keys = {key_of(name) for name in part.columns}
        ignored = [] if dataset._may_lack_ignored else dataset._ignore
        options = {"ignore": ignored, "categorical": dataset._categorical}
        for role, names in (named | ({} if index else options)).items():
            for name in names:
                if key_of(name) not in keys or (part.is_matrix and role in named):
                    hint = (
                        "Give its values." if part.is_matrix else suggest(name, part.columns[:50])
                    )
                    raise ValueError(f"{part.name} has no column {name!r}, given as {role}. {hint}")


def _stored(role: str, value: Any, rows: int) -> Any:
    pieces = value if isinstance(value, list | tuple) else [value]
    if pieces and isinstance(pieces[0], tidegate.ObjectRef):
        value = np.concatenate([np.asarray(piece) for piece in tidegate.get(list(pieces))])
    array = np.asarray(value)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim not in (1, 1 + (role == "margin")) or len(array) != rows:
        raise ValueError(f"The {role} has shape {array.shape}, but the data has {rows} rows.")
    return tidegate.put(array)


def _schema(
    dataset: Dataset, findings: list[_Finding], brief: _Brief, given: dict[str, Any]
) -> Schema:
    first = findings[0].part
    roles = {key for keys in brief.roles.values() for key in keys}
    features = dataset._features or [
        name for name in first.columns if brief.wants(name) and key_of(name) not in roles
    ]
    if not features:
        raise ValueError(f"{first.name} has no column to learn from, besides its label.")

    def values(key: str) -> list[Any]:
        found = set().union(*(finding.values.get(key, ()) for finding in findings))
        if len({isinstance(value, str) for value in found}) > 1:
            raise ValueError(f"Column {key!r} holds text in some files and numbers in others.")
        return sorted(found)

    labels = values(brief.roles.get("label", [""])[0])
    if "label" in given and (array := tidegate.get(given["label"])).dtype.kind in "OUS":
        labels = sorted({label for label in array.tolist() if isinstance(label, str)})
    categories = {name: found for name in features if (found := values(key_of(name)))}
    classes = labels if labels and isinstance(labels[0], str) else None
    return Schema(features, not first.is_matrix, categories, classes)


def _columns_in(finding: _Finding, schema: Schema, brief: _Brief) -> list[str]:
    """Return what the part calls each of the schema's features."""
    part = finding.part
    roles = {key for keys in brief.roles.values() for key in keys}
    own = {key_of(n): n for n in part.columns if brief.wants(n) and key_of(n) not in roles}
    wanted = [key_of(name) for name in schema.features]
    if not own.keys() >= set(wanted) and (part.is_matrix or not schema.named):
        by_place = part.columns if part.is_matrix else list(own.values())
        if len(by_place) != len(wanted):
            raise ValueError(f"{part.name} has {len(by_place)} features, not {len(wanted)}.")
        return by_place
    if differing := sorted(own.keys() ^ set(wanted)):
        lacks = differing[0] not in own
        raise ValueError(
            f"{part.name} {'lacks' if lacks else 'has an extra'} column {differing[0]!r}. Every "
            "file needs the same features: choose them with features= or ignore=."
        )
    for name, key in zip(schema.features, wanted, strict=True):
        expected = _CATEGORIES if name in schema.categories else _NUMBERS
        if finding.kinds.get(key, expected) != expected:
            raise ValueError(
                f"Column {name!r} holds {finding.kinds[key]} in {part.name}, but {expected} "
                "elsewhere. Mend the file, or list the column in categorical= or ignore=."
            )
    return [own[key] for key in wanted]


def _query_starts(findings: list[_Finding], starts: Any, given: dict[str, Any]) -> Any:
    runs = [
        (ids, rows + start)
        for finding, start in zip(findings, starts, strict=False)
        for ids, rows in finding.queries
    ]
    if "group" in given:
        runs = [_runs(tidegate.get(given["group"]), 0)]
    if not runs:
        return None
    all_ids, all_rows = (np.concatenate(column) for column in zip(*runs, strict=True))
    ids, firsts = _runs(all_ids, 0)  # A query may go on from one batch or file to the next.
    distinct, counts = np.unique(ids.astype(str), return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"The rows of query {distinct[counts.argmax()]} are not adjacent. Sort by the group."
        )
    return np.r_[all_rows[firsts], starts[-1]]
