import pytest

from tidegate._os import cgroups


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "150000 100000",
                "pod/app/cpu.max": "max 100000",
                "pod/memory.max": "max",
                "pod/app/memory.max": "536870912",
                "pod/app/memory.current": "1000",
                "pod/app/memory.stat": "active_file 100\ninactive_file 150\nslab_reclaimable 50",
                "pod/app/memory.oom.group": "1",
            },
        ),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "150000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "536870912",
                "memory/memory.usage_in_bytes": "1000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 250",
                "memory/memory.kmem.usage_in_bytes": "50",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_defaults_follow_a_containers_limits(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    limits = cgroups.Cgroups(str(tmp_path), str(tmp_path / "membership"))
    assert (cgroups.cpu_count(limits), cgroups.memory_bytes(limits)) == (1, 1 << 29)
    assert limits.memory_in_use(limits.memory_limit()[1]) == 700
    assert limits.dies_as_a_whole() == ("pod/app/memory.oom.group" in files)
