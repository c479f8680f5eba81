from pathlib import Path

import pytest

import tidegate as tg
from tests.support import command, marked_processes, run_script
from tidegate.api.cluster_config import read_file

FIRST_FORMAT = Path(__file__).parent / "formats/cluster-v1.yaml"
TYPE = "worker_node_types:\n  small:\n    resources: {CPU: 1}\n    max_workers: 2\n"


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cluster_file_saved_on_windows_reads_alike(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text(FIRST_FORMAT.read_text(), encoding, newline="\r\n")
    assert read_file(path) == read_file(FIRST_FORMAT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("idle_timeout_minute: 1", "Did you mean 'idle_timeout_minutes'"),
        ("idle_timeout_minutes: soon", "idle_timeout_minutes must be a number"),
        (TYPE + "    min_workers: 3", "worker_node_types.small.min_workers is 3"),
        (TYPE + "    max_workers: 3", "line 5 repeats 'max_workers'"),
        (TYPE.replace("CPU: 1", "CPU: -1"), "worker_node_types.small.resources: CPU must be"),
        (TYPE.replace("CPU", "cpu"), "resources.cpu: write 'CPU'"),
        (TYPE.replace("    max_workers: 2\n", ""), "small.max_workers is missing"),
        (TYPE.replace("  small", "\tsmall"), "line 2"),
        ("version: 2", "reads version 1"),
        ("", "must hold keys"),
    ],
)
def test_mistake_in_a_cluster_file_is_reported_by_key(tmp_path, text, message):
    (path := tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"cluster\.yaml: ") as caught:
        read_file(path)
    assert message in str(caught.value)
