"""What happens to unfinished work when a program on Ray ends."""

import re

from tests.support import needs_ray, run_script

ACTOR = """
import time, tidegate

@tidegate.remote
class Writer:
    def __init__(self, name, delay_s=0):
        time.sleep(delay_s)
        self.name = name

    def write(self, line, delay_s=0):
        time.sleep(delay_s)
        with open(self.name, "a") as file:
            print(line, file=file)

    def pass_on(self, other, line):
        other.write.remote(line, 0.2)

    def pester(self, other):
        while True:
            tidegate.get(other.write.remote("again"))

tidegate.init(num_cpus=2, engine="ray")
"""


def test_calls_that_actors_were_sent_are_finished(tmp_path):
    needs_ray()
    source = """
late, first, second = Writer.remote("late", 3), Writer.remote("first"), Writer.remote("second")
for n in range(2000): late.write.remote(n)
for n in range(30): first.pass_on.remote(second, n)
del late
"""
    assert "dropped" not in run_script(tmp_path, ACTOR + source, cwd=tmp_path).stderr
    for name, count in ("late", 2000), ("second", 30):
        assert (tmp_path / name).read_text().split() == list(map(str, range(count)))


def test_endless_work_is_dropped_and_one_line_says_so(tmp_path):
    needs_ray()
    source = """
first, second = Writer.remote("first"), Writer.remote("second")
never_placed = Writer.options(num_cpus=50).remote("third")
first.pester.remote(second), first.write.remote("never")
naps = [tidegate.remote(lambda: time.sleep(600)).remote() for _ in range(4)]
tidegate.cancel(naps[-1])

@tidegate.remote(num_cpus=0)
def left_by_its_reader():
    yield
    time.sleep(600)

next(left_by_its_reader.remote())
"""
    printed = run_script(tmp_path, ACTOR + source, cwd=tmp_path).stderr
    # The sixth is the one that `pester` may be waiting for.
    assert re.findall(r"dropped (.) tasks or actor calls", printed) in (["5"], ["6"])


def test_finished_tasks_with_large_results_are_not_called_dropped(tmp_path):
    needs_ray()
    source = """
large = tidegate.remote(lambda *after: bytes(1 << 20))
tidegate.get(held := large.remote(large.remote()))
"""
    assert "dropped" not in run_script(tmp_path, ACTOR + source).stderr
