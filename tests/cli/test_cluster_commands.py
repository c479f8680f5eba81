import os
import subprocess
import sys
from pathlib import Path

import tidegate as tg
from tests.support import command, marked_processes, run_script

FIRST_FORMAT = Path(__file__).parent / "formats/cluster-v1.yaml"


def test_start_join_and_stop_touch_only_their_own_cluster():
    assert "localhost:3001" in command("start", "--head", "--port", 3001, "--num-cpus", 1)
    assert "running at localhost:3001 already" in command(
        "start", "--head", "--port", 3001, status=1
    )
    command("start", "--head", "--port", 3002, "--num-cpus", 4)
    command("start", "--address", "localhost:3001", "--num-cpus", 2, "--resources", '{"disk": 1}')
    tg.init("localhost:3001")
    assert tg.cluster_resources()["CPU"] == 3
    assert "Say which" in command("stop", status=2)
    command("stop", "--address", "localhost:3002")
    assert tg.get(tg.remote(resources={"disk": 1})(lambda: "still here").remote()) == "still here"
    command("stop")
    assert marked_processes() == []


def test_cluster_of_another_version_can_be_stopped(tmp_path):
    command("start", "--head")
    program = """
        import tidegate._version
        tidegate._version.__version__ = "99.0.0"
        from tidegate.cli.main import main
        main(["stop"])
    """
    assert "Stopped" in run_script(tmp_path, program).stdout
    assert marked_processes() == []


def test_stop_leaves_a_scripts_own_cluster_alone(embedded):
    assert "No cluster" in command("stop")
    assert tg.get(tg.remote(abs).remote(-1)) == 1


def test_cluster_file_of_the_first_format_scales():
    command("start", "--head", "--config", FIRST_FORMAT)
    tg.init("auto")
    labels = tg.remote(num_cpus=3)(lambda: tg.get_runtime_context().get_node_labels())
    assert tg.get(labels.remote())["size"] == "large"
    command("stop")


def test_start_expands_the_home_folder_and_shows_warnings(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    options = ["--object-spilling-directory=~/spill", "--memory=1e9", '--resources={"CPUS": 2}']
    subprocess.run([sys.executable, "-m", "tidegate", "start", "--head", *options], check=True)
    tg.init("auto")
    assert tg.cluster_resources()["memory"] == 1e9
    command("stop")
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "home")) == (["home"], ["spill"])
    assert capfd.readouterr().err.startswith("Warning: 'CPUS' in resources is taken for a custom")
