import os

import pytest

from fusile.backends.cpu import host
from fusile.errors import Error
from fusile.passes.target import NAMED_TARGETS


def test_the_host_runs_itself_and_only_one_architecture():
    assert host.can_run(host.host_target())
    assert not (host.can_run(NAMED_TARGETS["cpu:neon"]) and host.can_run(NAMED_TARGETS["cpu:sse4"]))


@pytest.mark.parametrize("name, width", [("sse4", 16), ("avx2", 32), ("avx512", 64), ("neon", 16)])
def test_an_instruction_set_can_be_chosen(monkeypatch, name, width):
    native = host.host_target()
    monkeypatch.setenv("FUSILE_CPU", name)
    if not host.can_run(NAMED_TARGETS[f"cpu:{name}"]):
        with pytest.raises(Error, match="FUSILE_CPU.*cannot run"):
            host.host_target()
        return
    target = host.host_target()
    assert (target.vector_bytes, target.has("avx2"), target.has("avx512f")) == (width, width >= 32, width == 64)
    assert (target.cpu, target.cores) == (native.cpu, native.cores)
    assert host.can_run(target)


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5", "100000"])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("FUSILE_THREADS", text)
    with pytest.raises(Error, match="FUSILE_THREADS.*whole number"):
        host.thread_count()


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("", {}, 8),
    ],
)
def test_a_cgroup_quota_limits_the_cpus(monkeypatch, tmp_path, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cpus(tmp_path) == expected
