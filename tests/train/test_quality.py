"""A slice of `make bench ARGS=quality`, at a small size: the plain library is the judge."""

import numpy as np
import pytest

from benchmarks import quality
from tests.train import direct
from tidegate import train
from tidegate.train._xgboost import preparation

pytestmark = pytest.mark.usefixtures("shared")

SLICE = [
    "90% zeros",
    "99.7% zeros",
    "80% at the highest value",
    "a long tail",
    "95% missing",
    "whole numbers beyond float32",
    "1,000 skewed categories",
    "sparse",
    "a few heavy rows",
    "breast cancer",
]


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(quality, "ROUNDS", 12)


def table_of(name, rows):
    return quality.TABLES[name][0](np.random.default_rng(0), rows)


@pytest.mark.parametrize("library", quality.LIBRARIES)
def test_model_is_the_plain_librarys_own(library):
    differing = [
        n for n in SLICE if not quality.compare(table_of(n, 8000), library, direct.fit).is_identical
    ]
    assert differing == []


def test_rare_values_count_in_a_table_that_is_far_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr(preparation, "MIN_SAMPLE_ROWS", 100)
    monkeypatch.setattr(preparation, "MAX_WHOLE_VALUES", 2000)
    rare = quality.rare_values(2)(np.random.default_rng(0), 100_000)
    for table in (rare, *(table_of(name, 40_000) for name in ("99.7% zeros", "sparse"))):
        assert quality.compare(table, "xgboost", direct.fit).is_as_good
    table = table_of("a few heavy rows", 20_000)
    data = train.Dataset(table.x, table.y, weight=table.weight)
    one, three = (direct.fit({}, data, 3, workers=count).model.get_dump() for count in (1, 3))
    assert one == three


@pytest.mark.parametrize("name", ["sorted: gamma", "sorted: quantile"])
def test_lightgbm_is_as_good_on_shards_of_sorted_rows(name):
    table = table_of(name, 30_000)
    assert quality.compare(table, "lightgbm", direct.fit, tree_learner="data").is_as_good
