import json
import os
import signal
import subprocess
import sys

import pytest

import tidegate as tg
from tests.support import command, eventually, run_script


def start(*arguments):
    full = [sys.executable, "-m", "tidegate", *arguments]
    return subprocess.Popen(full, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("name", ["status", "list nodes", "memory", "logs", "explain"])
def test_without_a_cluster_the_exit_status_is_1(name):
    assert "No cluster of yours was found" in command(*name.split(), status=1)
    assert "--json" in command(*name.split(), "--help")


def test_task_that_dies_again_and_again_hides_no_other_event_in_status(embedded):
    for status, retries in [(3, 0), (4, 11)]:
        tg.wait([tg.remote(max_retries=retries)(lambda code: os._exit(code)).remote(status)])
    deaths = [line for line in command("status").splitlines() if " death " in line]
    endings = [line.partition("exited with ")[2] for line in deaths]
    assert endings == ["status 4. (and 11 before)", "status 3."]


def test_every_view_shows_a_busy_cluster():
    tg.init(num_cpus=1, object_store_memory="8MiB")
    kept = [tg.put(bytes(3 << 20)) for _ in range(4)]
    waiting = [tg.remote(name="big", num_cpus=5)(abs).remote(1)]
    group = tg.util.placement_group([{"CPU": 0.5}] * 2, name="pair")
    group.wait()
    status = command("status")
    assert "CPU 1/1" in status
    assert "6 MiB spilled" in status
    assert "1 x task" in status
    for kind, expected in [
        ("tasks", waiting[0].hex()),
        ("groups", "2 x {CPU: 0.5}"),
        ("objects", kept[0].hex()),
        ("actors", "No actors."),
        ("nodes", "ALIVE (head)"),
        ("clients", "PROGRAM"),
    ]:
        assert expected in command("list", kind)
    assert len(json.loads(command("list", "objects", "--json", "--limit", 2))) == 2
    site = json.loads(command("memory", "--json"))["sites"][0]
    assert (site["objects"], site["made_at"].startswith(__file__)) == (4, True)
    assert site["made_at"] in command("memory")
    assert (
        "The nodes cannot give that" in json.loads(command("explain", "--json"))["explanation"][0]
    )
    assert "knows no task" in command("explain", "nonsense", status=1)
    assert "is not one of" in command("list", "things", status=2)


def test_follow_prints_each_line_once_and_ends_with_ctrl_c():
    tg.init(num_cpus=1, log_to_driver=False)
    say = tg.remote(lambda numbers: print(*numbers, sep="\n"))
    tg.get(say.remote(["before"]))
    eventually(lambda: tg.state.snapshot("logs").logs)
    with start("logs", "--follow", "--json") as follower:
        assert json.loads(follower.stdout.readline())["text"] == "before"
        tg.get(say.remote(range(500)))
        assert [int(json.loads(follower.stdout.readline())["text"]) for _ in range(500)] == [
            *range(500)
        ]
        follower.send_signal(signal.SIGINT)
        assert follower.communicate(timeout=30)[0] == ""


def test_watch_ends_with_an_error_when_the_cluster_does(embedded):
    with start("status", "--watch", "--json") as watcher:
        first, second = (json.loads(watcher.stdout.readline())["taken_at"] for _ in range(2))
        assert first < second
        tg.shutdown()
        assert "The cluster is gone" in watcher.communicate(timeout=30)[1]
        assert watcher.returncode == 1


def test_history_is_bounded():
    tg.init(num_cpus=2, log_to_driver=False)
    tg.get([tg.remote(lambda: print("line\n" * 15_000, end="")).remote()])
    same = tg.remote(lambda: None)
    tg.get([same.remote() for _ in range(11_000)])
    taken = eventually(
        lambda: (t := tg.state.snapshot("history", "logs")).totals["log_lines"] == 15_000 and t
    )
    assert len(taken.history) == 10_000
    assert 0 < len(taken.logs) <= 15_000 - 1
    assert taken.logs[0].number == 15_000


def test_progress_counts_in_a_terminal(tmp_path):
    program = """
        import tidegate as tg
        refs = [tg.remote(abs).remote(-1), tg.put(2)]
        print(tg.get(tg.progress(refs + refs[:1], "[red]\\x1b[2J")))
    """
    done = run_script(tmp_path, program)
    assert done.stdout == "[1, 2, 1]\n"
    assert r"[red]\x1b[2J" in done.stderr
    assert "2/2" in done.stderr


def test_progress_updates_one_output_in_a_notebook(tmp_path):
    program = """
        from jupyter_client.manager import KernelManager

        manager, outputs = KernelManager(transport="ipc"), []
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)
        cell = "import tidegate as tg; tg.progress([tg.put(1)], '<i>'); "
        cell += "list(tg.imap(abs, iter([1, 2]), progress=True)); tg.shutdown()"
        client.execute_interactive(cell, output_hook=outputs.append, timeout=60)
        manager.shutdown_kernel()
        shown = [output for output in outputs if "display_data" in output["msg_type"]]
        print(*(each["msg_type"] for each in shown[:2]), shown[1]["content"]["data"]["text/html"])
        print(shown[-1]["content"]["data"]["text/html"])
    """
    found, of_a_map = run_script(tmp_path, program, cwd=tmp_path).stdout.splitlines()
    assert found.startswith("display_data update_display_data &lt;i&gt; <progress")
    assert found.endswith("1/1")
    assert of_a_map == "abs <progress></progress> 2"
