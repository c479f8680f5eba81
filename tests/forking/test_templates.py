"""A template imports each library once, and one that is unsafe to fork is left out."""

import os
import sys
import textwrap

import pytest

import tidegate as tg
from tests.support import eventually, marked_processes, only_process, printed


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a library, of enough modules to be worth a template, that notes each import of it."""
    folder = tmp_path / "site-packages"
    monkeypatch.syspath_prepend(str(folder))

    def install(name, source=""):
        (folder / name).mkdir(parents=True)
        for number in range(12):
            (folder / name / f"part{number}.py").touch()
        head = f"""
            import os
            from . import {", ".join(f"part{number}" for number in range(12))}
            with open({str(tmp_path / name)!r}, "a") as file:
                file.write("x")
            importer, colour = os.getpid(), os.environ.get("COLOUR")
            """
        (folder / name / "__init__.py").write_text(textwrap.dedent(head) + textwrap.dedent(source))
        return lambda: len((tmp_path / name).read_text())

    yield install
    for name in [name for name in sys.modules if name.startswith("lib_")]:
        del sys.modules[name]


def in_new_worker(function, **options):
    return tg.get(tg.remote(max_calls=1, **options)(function).remote(), timeout=60)


def is_born_with(name, **options):
    return in_new_worker(lambda: __import__(name).importer != os.getpid(), **options)


def test_library_that_one_worker_imported_is_in_later_ones(install):
    imports = install("lib_a")
    tg.init(num_cpus=1)
    assert [is_born_with("lib_a") for _ in range(4)] == [False, True, True, True]
    assert imports() == 2
    assert "born with lib_a" in tg.explain("workers")


def test_library_that_the_driver_uses_is_imported_once_more(install):
    imports = install("lib_a")
    import lib_a

    tg.init(num_cpus=2)
    Actor = tg.remote(type("Actor", (), {"importer": lambda _: lib_a.importer}))
    assert len(set(tg.get([Actor.remote().importer.remote() for _ in range(5)]))) == 1
    assert imports() == 2


def test_library_that_no_call_refers_to_is_left_out(install):
    imports = install("lib_a")
    __import__("lib_a")
    tg.init(num_cpus=1)
    assert in_new_worker(lambda: 1) == in_new_worker(lambda: 1)
    assert imports() == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "threads",
        ),
        ("import socket; pair = socket.socketpair()", "is open"),
        ("if 'warm' in open('/proc/self/comm').read(): os._exit(9)", "status 9"),
        ("if 'warm' in open('/proc/self/comm').read(): raise OSError('no')", "raised OSError"),
    ],
)
def test_library_that_spoils_a_template_is_left_out(install, source, reason):
    install("lib_a"), install("lib_bad", source), install("lib_c")
    tg.init(num_cpus=1)
    in_new_worker(lambda: [__import__(name) and 0 for name in ("lib_a", "lib_bad", "lib_c")])
    assert [is_born_with(name) for name in ("lib_a", "lib_bad", "lib_c")] == [True, False, True]
    (sentence,) = [s for s in tg.explain("workers").splitlines() if "lib_bad" in s]
    assert reason in sentence


def test_each_environment_has_its_own_template(install):
    install("lib_a")
    tg.init(num_cpus=1)
    for colour in ["red", "blue", "red", "blue", None] * 2:
        env = {"env_vars": {"COLOUR": colour}} if colour else {}
        assert in_new_worker(lambda: __import__("lib_a").colour, runtime_env=env) == colour
    assert is_born_with("lib_a", runtime_env={"env_vars": {"COLOUR": "red"}})


def test_task_that_sets_a_variable_before_its_import_does_that_import(install):
    install("lib_a")
    __import__("lib_a")
    tg.init(num_cpus=1)

    def colour_after_setting():
        os.environ["COLOUR"] = "green"
        import lib_a

        return lib_a.colour

    assert [in_new_worker(colour_after_setting) for _ in range(3)] == ["green"] * 3


def test_named_modules_are_the_only_ones(install, capfd):
    install("lib_a"), install("lib_b"), install("lib_bad", "file = open(__file__)")
    tg.init(num_cpus=1, preload=["lib_a", "lib_bad"])
    assert [is_born_with(name) for name in ("lib_a", "lib_b", "lib_b")] == [True, False, False]
    printed(capfd, "lib_bad is in preload=, but each worker imports it")


def test_preload_can_be_turned_off(install, monkeypatch):
    install("lib_a")
    monkeypatch.setenv("TIDEGATE_PRELOAD", "0")
    assert [is_born_with("lib_a") for _ in range(2)] == [False, False]


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [("numpy", TypeError, "a list of modules"), (["nmupy"], ValueError, "no such module")],
)
def test_wrong_preload_is_refused(value, error, words):
    with pytest.raises(error, match=words):
        tg.init(preload=value)


def test_death_of_a_template_costs_only_its_workers(install, flag):
    install("lib_a")
    tg.init(num_cpus=1, preload=["lib_a"])
    started, go = flag(), flag()
    ref = tg.remote(lambda: (started.set(), go.wait())[1]).remote()
    started.wait()
    template = only_process("tidegate-warm")
    template.kill()
    started.wait(2)
    go.set()
    assert tg.get(ref) == ["set"]
    assert is_born_with("lib_a")


def test_templates_go_with_their_job(install):
    install("lib_a")
    with tg.cluster_utils.Cluster(True, False, {"num_cpus": 1}) as cluster:
        with tg.init(cluster.address):
            assert [is_born_with("lib_a") for _ in range(2)] == [False, True]
        eventually(lambda: not marked_processes("tidegate-warm"))


def test_library_s_own_generators_differ_by_worker_unless_it_seeded_them(install):
    source = """
        import random
        import numpy as np
        free = random.Random()
        also_free = np.random.default_rng()
        fixed = random.Random(7)
        """
    install("lib_dice", source)
    tg.init(num_cpus=1, preload=["lib_dice"])

    def draw():
        dice = __import__("lib_dice")
        return dice.importer, dice.free.random(), dice.also_free.random(), dice.fixed.random()

    draws = [in_new_worker(draw) for _ in range(3)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [1, 3, 3, 1]
