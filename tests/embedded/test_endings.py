"""What happens to unfinished work when a program ends, or when its reader does."""

import pytest

from tests.support import run_script, start_script

ACTOR = """
import time, tidegate

@tidegate.remote
class Writer:
    def write(self, line, delay_s=0):
        time.sleep(delay_s)
        with open("out", "a") as file:
            print(line, file=file)

    def pass_on(self, other, line):
        time.sleep(0.01)
        other.write.remote(line, 0.02)

    def pester(self, other):
        while True:
            tidegate.get(other.write.remote("again"))

tidegate.init(num_cpus=2)
first, second = Writer.remote(), Writer.remote()
"""


@pytest.mark.parametrize(
    ("sending", "count"),
    [
        ("for n in range(5000): first.write.remote(n)", 5000),
        ("for n in range(5): first.write.remote(n, 0.5)\ntidegate.shutdown()", 5),
        ("for n in range(20): first.pass_on.remote(second, n)", 20),
        (
            "send = lambda: len([first.write.remote(n, 0.01) for n in range(20)])\n"
            "tidegate.get(tidegate.remote(send).remote())",
            20,
        ),
    ],
    ids=["many", "slow", "passed_on", "from_a_task"],
)
def test_calls_that_actors_were_sent_are_finished(tmp_path, sending, count):
    assert run_script(tmp_path, ACTOR + sending, cwd=tmp_path).stderr == ""
    assert (tmp_path / "out").read_text().split() == list(map(str, range(count)))


def test_calls_wait_for_a_slow_constructor(tmp_path):
    source = """
@tidegate.remote
class Model:
    def __init__(self): time.sleep(3)
    def save(self): open("out", "w").close()
Model.remote().save.remote()
"""
    assert run_script(tmp_path, ACTOR + source, cwd=tmp_path).stderr == ""
    assert (tmp_path / "out").exists()


def test_endless_work_is_dropped_and_one_line_says_so(tmp_path):
    source = """
first.pester.remote(second), first.write.remote("never")
naps = [tidegate.remote(lambda: time.sleep(600)).remote() for _ in range(4)]
tidegate.cancel(naps[-1])
"""
    (line,) = run_script(tmp_path, ACTOR + source, cwd=tmp_path).stderr.splitlines()
    # The third is the one that `pester` may be waiting for.
    assert any(f"dropped {n} actor calls and 3 tasks" in line for n in (2, 3))


def test_program_that_fails_waits_for_nothing(tmp_path):
    source = "for n in range(600): first.write.remote(n, 1)\n1 / 0"
    assert "dropped" not in run_script(tmp_path, ACTOR + source, 1, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in tidegate.imap(print, itertools.count()): pass",
        "while True: tidegate.get(tidegate.remote(max_calls=1)(lambda: print(1)).remote())",
    ],
    ids=["map", "new_workers"],
)
def test_print_in_a_task_raises_once_the_programs_reader_has_gone(tmp_path, loop):
    with start_script(tmp_path, f"import itertools, tidegate\n{loop}") as program:
        try:
            program.stdout.readline()
            program.stdout.close()
            assert program.wait(60)
            assert "BrokenPipeError" in program.stderr.read()
        finally:
            program.kill()


@pytest.mark.parametrize("is_joined", [False, True])
def test_detached_actor_that_cannot_outlive_its_program_is_warned_of(tmp_path, embedded, is_joined):
    source = f"""
        import tidegate
        tidegate.init({"auto" if is_joined else "local"!r})
        tidegate.remote(lifetime="detached")(type("Keeper", (), {{}})).remote()
        """
    assert ("Keeper is detached, but ends" in run_script(tmp_path, source).stderr) != is_joined
