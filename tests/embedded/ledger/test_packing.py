import itertools

from hypothesis import given
from hypothesis import strategies as st

from tidegate.embedded.ledger.resources import Resources, add_up
from tidegate.embedded.ledger.scheduling.bundles import pack
from tidegate.engine.specs import to_demand

amounts = st.fixed_dictionaries({"CPU": st.integers(1, 5), "x": st.integers(0, 2)}).map(to_demand)


def is_valid(choice, bundles, bins, strategy):
    loads = [add_up(b for b, c in zip(bundles, choice, strict=True) if c == i) for i in set(choice)]
    spans = {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy, len(loads))
    fitting = all(bins[i].fits(load) for i, load in zip(set(choice), loads, strict=True))
    return fitting and len(loads) == spans


@given(
    st.lists(amounts, min_size=1, max_size=5),
    st.lists(st.lists(amounts, min_size=1, max_size=3).map(add_up), min_size=1, max_size=4),
    st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
)
def test_packing_finds_a_placement_exactly_when_there_is_one(bundles, totals, strategy):
    bins = [Resources(total) for total in totals]
    found = pack(bundles, strategy, bins, [0] * len(bins))
    every = itertools.product(range(len(bins)), repeat=len(bundles))
    assert (found is not None) == any(is_valid(c, bundles, bins, strategy) for c in every)
    assert found is None or is_valid(found, bundles, bins, strategy)
    assert all(room.free == room.total for room in bins)


def test_packing_goes_back_on_a_greedy_choice():
    bundles = [to_demand({"CPU": size}) for size in (3, 3, 2, 2, 2, 2)]
    bins = [Resources(to_demand({"CPU": 7})) for _ in range(2)]
    assert is_valid(pack(bundles, "PACK", bins, [0, 0]), bundles, bins, "PACK")
