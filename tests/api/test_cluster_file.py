"""Cluster files as people type them, and the same mistakes in the options of `init`."""

import os
from pathlib import Path

import pytest

import tidegate as tg
from tidegate.api.cluster_config import read_file
from tidegate.exceptions import TidegateWarning

pytestmark = pytest.mark.filterwarnings("error::tidegate.exceptions.TidegateWarning")

FIRST_FORMAT = Path(__file__).parents[1] / "cli/formats/cluster-v1.yaml"
TYPE = "worker_node_types:\n  small:\n    resources: {CPU: 1}\n    max_workers: 2\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (path := tmp_path / "cluster.yaml").write_text(text, "utf-8")
        return read_file(path)

    return read_text


@pytest.fixture
def node_with(read):
    """Reads a file whose one type of node has these resources."""
    return lambda text: read(TYPE.replace("CPU: 1", text))[1].node_types["small"].node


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
        (TYPE.replace("  small", "\tsmall"), "line 2 has a tab"),
        ("version:\xa01\n" + TYPE, "line 1 has a no-break space"),
        ("idle_timeout_minutes: 1:30", "a number of minutes, with no unit or colon, not '1:30'"),
        ("idle_timeout_minutes: 1:30.5", "a number of minutes"),
        ("idle_timeout_minutes: 0:30", "a number of minutes"),
        ("idle_timeout_minutes: 5m", "a number of minutes"),
        ("idle_timeout_minutes: 30 s", "Write 0.5 for 30 seconds"),
        ("idle_timeout_minutes: -1", "0 or more minutes"),
        ("idle_timeout_minutes: .nan", "0 or more minutes"),
        ("max_workers: 1:30", "max_workers must be a whole number, not '1:30'"),
        ("max_workers: 1e-1", "max_workers must be a whole number"),
        (TYPE.replace("CPU: 1", "Memory: 2GB"), "resources.Memory: write 'memory'"),
        (TYPE.replace("CPU: 1", "CPU:1"), "write 'CPU' instead, with a space after its colon"),
        (TYPE.replace("CPU: 1", "memory: 1e999"), "is not a size"),
        ("object_spilling_directory: ~nobody-at-all/spill", "~nobody-at-all is no user's home"),
        ("version: 2", "reads version 1"),
        ("", "must hold keys"),
    ],
)
def test_mistake_in_a_cluster_file_is_reported_by_key(read, text, message):
    with pytest.raises(ValueError, match=r"cluster\.yaml: ") as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "size", ["1e9", "1E9", "1e+9", "1.0e9", "1.0e+9", "1e3MB", "1_000_000_000"]
)
def test_size_may_have_an_exponent(node_with, size):
    node = node_with(f"memory: {size}, object_store_memory: {size}")
    assert (node.memory_bytes, node.object_store_bytes) == (10**9, 10**9)


def test_numbers_are_decimal_and_labels_stay_text(read):
    _, scaling = read("""
        idle_timeout_minutes: 5e-1
        max_workers: 1e2
        worker_node_types:
          1e3:
            resources: {CPU: 08, slots: 1e3}
            labels: {build: 1e9}
            max_workers: 010
    """)
    kind = scaling.node_types["1e3"]
    assert (scaling.idle_timeout_s, scaling.max_workers, kind.max_workers) == (30, 100, 10)
    assert (kind.node.num_cpus, kind.node.resources) == (8, {"slots": 1000})
    assert kind.node.labels == {"build": "1e9"}


@pytest.mark.parametrize(
    ("meant", "names"),
    [
        ("CPU", "num_cpus num-cpus nCPU CPUS cpu_count vCPUs cores CUP"),
        ("GPU", "num_gpus GPUS n_gpu nvidia.com/gpu"),
        ("memory", "Memory MEMORY mem RAM memory_gb memroy"),
        ("object_store_memory", "object-store-memory objectStoreMemory object_store_size"),
    ],
)
def test_misspelt_resource_stays_custom_and_is_warned_about(node_with, meant, names):
    for name in names.split():
        with pytest.warns(TidegateWarning, match=f"small.resources.{name} .* mean '{meant}'"):
            assert node_with(f"{name}: 2").resources == {name: 2}


def test_real_custom_resources_get_no_warning(node_with):
    for name in ["TPU", "NPU", "gpu_memory", "GPU1", "cpu_node", "neuron_cores", "score", "member"]:
        assert node_with(f"{name}: 2").resources == {name: 2}
    assert node_with("CPU: 2, cores: 1").resources == {"cores": 1}


@pytest.mark.parametrize("folder", ["~/spill", "$HOME/spill", "${HOME}/spill"])
def test_spill_folder_may_start_at_home(read, monkeypatch, folder):
    monkeypatch.setenv("HOME", "/home/someone")
    head, scaling = read(f"object_spilling_directory: {folder}\n{TYPE}")
    folders = {head.spill_folder, scaling.node_types["small"].node.spill_folder}
    assert folders == {"/home/someone/spill"}


@pytest.mark.parametrize(
    ("text", "warning", "folder"),
    [("~", "Write ~/ for your home", None), ("$NOT_SET/x", "NOT_SET is not set", "$NOT_SET/x")],
)
def test_doubtful_spill_folder_is_warned_about(read, text, warning, folder):
    with pytest.warns(TidegateWarning, match=warning):
        assert read(f"object_spilling_directory: {text}")[0].spill_folder == folder


def test_init_expands_the_home_folder_and_warns_of_a_misspelling(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with pytest.warns(TidegateWarning, match="'num_cpus' in resources .* the option num_cpus"):
        tg.init(resources={"num_cpus": 2}, object_spilling_directory=Path("~/spill"))
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "home")) == (["home"], ["spill"])
