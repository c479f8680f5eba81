"""Workers that are copies of the driver have its large globals. Those must act as sent ones."""

import pytest

from tests.support import run_script

PRELUDE = """
        import os, random, tidegate
        from tidegate.util import Executor
        from tidegate.util.multiprocessing import Pool

        table = {number: number % 7 for number in range(100_000)}

        def look_up(key):
            return table[key], id(table)
"""
MAPS = ["tidegate.imap", "Executor().map", "Pool().map"]


def run(tmp_path, source):
    return run_script(tmp_path, PRELUDE + source, cwd=tmp_path).stdout.splitlines()


@pytest.mark.parametrize("mapper", MAPS)
def test_workers_have_the_drivers_own_value_and_see_later_changes(tmp_path, mapper):
    source = f"""
        print(set({mapper}(look_up, [8] * 50)) == {{(1, id(table))}})
        for table[8] in (5, 1):
            print({{value for value, _ in {mapper}(look_up, [8] * 50)}})
    """
    assert run(tmp_path, source) == ["True", "{5}", "{1}"]


def test_change_after_init_or_after_the_map_began_is_treated_as_ever(tmp_path):
    for first_use in ("tidegate.init()", "early = tidegate.imap(look_up, [8])"):
        source = f"""
        early = [(1, 0)]
        {first_use}
        table[8] = 5
        print([value for value, _ in (*tidegate.imap(look_up, [8]), *early)])
        """
        assert run(tmp_path, source) == ["[5, 1]"]


def test_worker_that_replaces_a_dead_one_has_the_value_unchanged(tmp_path):
    source = """
        def spoil_and_die_once(key):
            if not os.path.exists("died"):
                open("died", "w").close()
                table.clear()
                os._exit(1)
            return look_up(key)[0]

        print(list(tidegate.imap(spoil_and_die_once, [8, 9], max_workers=1)))
    """
    assert run(tmp_path, source) == ["[1, 2]"]


def test_value_that_a_hook_of_forks_has_changed_is_not_used(tmp_path):
    source = """
        os.register_at_fork(after_in_child=lambda: table.update({8: "spoilt"}))
        print(next(tidegate.imap(look_up, [8]))[0])
    """
    assert run(tmp_path, source) == ["1"]


def test_value_that_comes_back_is_clean_and_two_that_were_one_are_two(tmp_path):
    source = """
        twin = table

        @tidegate.remote
        def spoil():
            table[8] += 10
            return table[8], twin[8]

        tidegate.init(num_cpus=1)
        twin = dict(table)
        for table[8] in (1, 2, 1):
            print(tidegate.get(spoil.remote()))
    """
    assert run(tmp_path, source) == ["(11, 1)", "(12, 1)", "(11, 1)"]


def test_workers_that_are_new_interpreters_are_sent_the_value(tmp_path):
    fresh = "runtime_env={'env_vars': {'PYTHONHASHSEED': '1'}}"
    for first in ("", "list(tidegate.imap(look_up, [8]))"):
        source = f"""
        {first}
        print(next(tidegate.imap(look_up, [8], {fresh}))[0])
        print(tidegate.get(tidegate.remote({fresh})(look_up).remote(9))[0])
        """
        assert run(tmp_path, source) == ["1", "2"]


def test_value_with_code_or_a_generator_in_it_or_with_two_names_is_still_sent(tmp_path):
    source = """
        class Point:
            pass

        points = [Point() for _ in range(5000)] + list(range(100_000))
        draws = [random.Random(1), *range(200_000)]
        holder = {"table": table}

        def inspect(_):
            is_one = holder["table"] is table
            return type(points[0]) is Point, is_one, draws[0].random() != random.Random(1).random()

        print(next(tidegate.imap(inspect, [0])))
    """
    assert run(tmp_path, source) == ["(True, True, True)"]


@pytest.mark.parametrize(("before", "after"), [("one", "many"), ("many", "one")])
def test_rows_are_one_object_if_they_are_so_in_the_caller(tmp_path, before, after):
    source = f"""
        one, many = lambda: [[0] * 5] * 100_000, lambda: [[0] * 5 for _ in range(100_000)]
        rows = {before}()

        def are_one(_):
            return rows[0] is rows[1]

        tidegate.init()
        rows[:] = {after}()
        print(next(tidegate.imap(are_one, [0])), are_one(0))
    """
    assert run(tmp_path, source) == [f"{after == 'one'} {after == 'one'}"]


def test_what_lies_deep_in_a_large_global_is_treated_as_in_a_small_one(tmp_path):
    source = """
        class Node:
            def __init__(self, depth):
                self.below = [Node(depth - 1) for _ in range(3 * bool(depth))]

        tree, rows = Node(7), [[0] for _ in range(100)]
        leaf, row = tree, rows[50]
        while leaf.below:
            leaf = leaf.below[-1]
        leaf.generator, leaf.mark = random.Random(0), 1

        def last(node):
            return last(node.below[-1]) if node.below else node

        def read(_):
            found = last(tree)
            return found is leaf, row is rows[50], found.mark, found.generator.random()

        def mark_alone(_):
            return last(tree).mark

        *seen, drawn = tidegate.get(tidegate.remote(read).remote(0))
        print(seen, drawn != random.Random(0).random())
        task = tidegate.remote(mark_alone)
        print([tidegate.get(task.remote(0)) for leaf.mark in (1, 2, 3)])
    """
    assert run(tmp_path, source) == ["[True, True, 1] True", "[1, 2, 3]"]
