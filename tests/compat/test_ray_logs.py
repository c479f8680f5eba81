"""`LoggingConfig`, `tqdm_ray`, `ray.util.metrics` and `ray.util.pdb`, in programs written for Ray."""

import fcntl
import json
import os
import re
import struct
import subprocess
import sys
import termios

import pytest

from tests.support import write_script
from tidegate.compat._ray import metrics
from tidegate.compat._ray.settings import LoggingConfig
from tidegate.engine.metrics import MAX_SERIES, Definition, Series, Table
from tidegate.exceptions import TidegateWarning


def test_logging_config_holds_in_driver_and_workers(run):
    program = """
        import logging, ray, ray.util.pdb
        ray.init(num_cpus=1, logging_config=ray.LoggingConfig("JSON", "INFO", ["name"]))

        @ray.remote
        class Speaker:
            def speak(self):
                logging.basicConfig(level=logging.ERROR)
                logging.getLogger("mine").debug("hidden")
                try:
                    1 / 0
                except ZeroDivisionError:
                    logging.getLogger("mine").exception("from %s", "afar", extra={"user": 7})

        logging.info("from here")
        ray.get(Speaker.options(name="sam").remote().speak.remote())
    """
    here, afar = map(json.loads, run(program).stderr.splitlines())
    assert (here["message"], here["levelname"], "task_id" in here) == ("from here", "INFO", False)
    assert (afar["message"], afar["name"], afar["user"]) == ("from afar", "mine", 7)
    assert (afar["actor_name"], afar["job_id"]) == ("sam", here["job_id"])
    assert "ZeroDivisionError" in afar["exc_text"]


@pytest.mark.parametrize(
    "bad", [{"encoding": "XML"}, {"log_level": "LOUD"}, {"additional_log_standard_attrs": ["nme"]}]
)
def test_bad_logging_config_is_refused(bad):
    with pytest.raises(ValueError, match=r"XML|LOUD|nme"):
        LoggingConfig(**bad)


def on_a_screen(text):
    """Return the lines that a terminal without an end would show."""
    rows, row, column, saved = {}, 0, 0, None
    for piece in re.findall(r"(?s)\x1b\[[\d?]*[A-Za-z]|\x1b.|.", text):
        line = rows.get(row, "").ljust(column)
        if piece in ("\n", "\x1bD", "\x1b[B"):
            row += 1
        elif piece == "\r":
            column = 0
        elif piece == "\x1b7":
            saved = row, column
        elif piece == "\x1b8":
            row, column = saved
        elif re.fullmatch(r"\x1b\[\d+A", piece):
            row -= int(piece[2:-1])
        elif piece in ("\x1b[J", "\x1b[K"):
            rows = {n: each for n, each in rows.items() if n < row or piece == "\x1b[K"}
            rows[row] = line[:column]
        elif len(piece) == 1:
            rows[row], column = line[:column] + piece + line[column + 1 :], column + 1
    return [rows[number] for number in sorted(rows) if rows[number]]


def test_bars_are_redrawn_in_place_below_other_output(tmp_path, flag):
    steps = flag()
    program = f"""
        import ray
        from ray.experimental import tqdm_ray
        from tests.support import Flag
        ray.init(num_cpus=2)
        steps = Flag({steps.path!r})

        @ray.remote
        def work(name):
            for step in tqdm_ray.tqdm(range(1, 3), desc=name, flush_interval_s=0):
                steps.wait(step) if step > 1 else None

        refs = [work.remote(name) for name in "ab"]
        steps.wait(1)
        print("hi")
        ray.get(refs)
    """
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "tidegate", "run", write_script(tmp_path, program)]
    env = os.environ | {"TERM": "xterm", "PYTHONPATH": os.getcwd()}
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env),
        open(ours, "rb", 0) as tty,
    ):
        os.close(theirs)
        data = b""

        def until(pattern):
            nonlocal data
            while not re.fullmatch(pattern, "\n".join(on_a_screen(data.decode(errors="replace")))):
                data += tty.read(4096)

        half, full = (rf"\(work pid=\d+\) [ab]: .* {count}/2 .*s\]" for count in (1, 2))
        until(f"{half}\n{half}")
        steps.set()
        until(f"hi\n{half}\n{half}")
        steps.set()
        until(f"hi\n{full}\n{full}")


def test_metrics_refuse_bad_values():
    counter = metrics.Counter("seen", tag_keys=("kind",))
    for error, text, call in (
        (ValueError, "value for the tag 'kind'", counter.inc),
        (ValueError, "more than 0", lambda: counter.inc(-1, {"kind": "a"})),
        (TypeError, "takes a number", lambda: counter.inc("1", {"kind": "a"})),
        (TypeError, "must be a str", lambda: counter.inc(1, {"kind": 1})),
        (ValueError, "no tag 'sort'", lambda: counter.set_default_tags({"sort": "a"})),
        (TypeError, "tuple of strings", lambda: metrics.Gauge("depth", tag_keys="kind")),
        (ValueError, "boundaries of took", lambda: metrics.Histogram("took", boundaries=[0])),
    ):
        with pytest.raises(error, match=text):
            call()
    with pytest.warns(TidegateWarning, match="is not recorded"):
        metrics.Gauge("no good").set(1)


def test_full_table_of_metrics_forgets_the_stalest_series():
    table, seen = Table(), Definition("seen", "counter", "")
    numbers = [*range(MAX_SERIES), 0, MAX_SERIES]
    table.add(Series(seen, (("n", str(number)),), 1) for number in numbers)
    kept = {series.tags[0][1]: series.value for series in table.all()}
    assert (len(kept), kept["0"], "1" in kept) == (MAX_SERIES, 2, False)
