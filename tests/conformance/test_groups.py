import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.exceptions import RayActorError, RayError
from tidegate.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

pytestmark = pytest.mark.one_session


@tg.remote
def where():
    return get_current_placement_group()


@tg.remote(num_cpus=1)
class Member:
    def where(self):
        return get_current_placement_group()


def test_group_reserves_its_bundles_until_removed():
    group = placement_group([{"CPU": 1}, {"CPU": 0.5, "GPU": 1}], name="pair")
    assert tg.get(group.ready()) == group == get_placement_group("pair")
    eventually(lambda: tg.available_resources().get("CPU") == 0.5)
    row = placement_group_table(group)
    assert (row["state"], row["strategy"], row["name"]) == ("CREATED", "PACK", "pair")
    assert row["bundles"] == {0: {"CPU": 1}, 1: {"CPU": 0.5, "GPU": 1}}
    assert set(row["bundles_to_node_id"].values()) == {tg.nodes()[0]["NodeID"]}
    assert group.id.hex() in placement_group_table()
    remove_placement_group(group)
    assert placement_group_table(group)["state"] == "REMOVED"


def test_work_runs_in_its_bundle_and_dies_with_the_group():
    group = placement_group([{"CPU": 1}, {"CPU": 1}])
    member = Member.options(scheduling_strategy=InGroup(group, 0)).remote()
    task = where.options(scheduling_strategy=InGroup(group)).remote()
    assert tg.get([member.where.remote(), task]) == [group, group]
    queued = where.options(scheduling_strategy=InGroup(group, 0)).remote()
    assert tg.wait([queued], timeout=0.2)[0] == []
    remove_placement_group(group)
    with pytest.raises(RayError, match=r"(?i)placement group"):
        tg.get(queued)
    with pytest.raises(RayActorError):
        eventually(lambda: not tg.get(member.where.remote()))


def test_group_that_cannot_fit_reserves_nothing_and_blocks_nobody():
    hopeless = placement_group([{"CPU": 1}, {"CPU": 5}])
    fitting = placement_group([{"CPU": 2}])
    assert fitting.wait(30)
    assert not hopeless.wait(0.1)
    assert placement_group_table(hopeless)["state"] == "PENDING"
    remove_placement_group(hopeless)
    remove_placement_group(fitting)


def test_pending_group_is_placed_when_room_comes():
    first = placement_group([{"CPU": 2}])
    assert first.wait(30)
    second = placement_group([{"CPU": 1}] * 2, "STRICT_PACK")
    assert not second.wait(0.1)
    remove_placement_group(first)
    assert second.wait(30)
    remove_placement_group(second)


def test_group_removed_as_it_is_placed_leaks_nothing():
    for _ in range(60):
        remove_placement_group(placement_group([{"CPU": 0.01}] * 2))
    whole = placement_group([{"CPU": 2}])
    assert whole.wait(30)
    remove_placement_group(whole)


@pytest.mark.parametrize("capture", [True, False])
def test_children_are_captured_on_request(capture):
    group = placement_group([{"CPU": 1}])
    parent = tg.remote(lambda: tg.get(where.remote()))
    found = tg.get(parent.options(scheduling_strategy=InGroup(group, 0, capture)).remote())
    assert found == (group if capture else None)
    remove_placement_group(group)


def test_groups_are_made_passed_and_removed_in_tasks():
    @tg.remote(num_cpus=0)
    def use(group):
        inside = tg.get(where.options(scheduling_strategy=InGroup(group)).remote())
        remove_placement_group(group)
        return inside == group

    assert tg.get(use.remote(tg.remote(lambda: placement_group([{"CPU": 1}])).remote()))


def test_work_that_cannot_fit_its_bundle_is_refused_at_the_call():
    group = placement_group([{"CPU": 1}, {"widget": 1}])
    with pytest.raises(ValueError, match="num_cpus=0"):
        where.options(scheduling_strategy=InGroup(group, 1)).remote()
    with pytest.raises(ValueError, match="no bundle 2"):
        where.options(scheduling_strategy=InGroup(group, 2)).remote()
    remove_placement_group(group)


@pytest.mark.parametrize("arguments", [([],), ([{}],), ([{"CPU": -1}],), ([{"CPU": 1}], "PAK")])
def test_malformed_group_is_refused(arguments):
    with pytest.raises(ValueError, match=r"bundles|Did you mean 'PACK'"):
        placement_group(*arguments)
