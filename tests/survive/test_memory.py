"""Memory that cannot be had is a MemoryError."""

import resource
import threading

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host, runtime
from tests.frontend.calling import refusal
from tests.survive.processes import compile_one, in_child, limit, mapped_bytes, needs_proc

MIB = 1 << 20
HUNGRY = {
    "results": lambda x: (x[:9] + 1, x + 1, x + 2),
    "temporaries": lambda x: x.cumsum()[::-1].cumsum()[-1],
    "scratch": lambda x: x[: len(x) // 3].argsort(),
}
"""Each takes two arrays like `x` or nearly, and no more than one in any one allocation."""


def ones(count, dtype=np.float64):
    return np.broadcast_to(np.ones((), dtype), count)


def is_refused(function, *arguments, match="memory"):
    with pytest.raises(MemoryError, match=match) as caught:
        function(*arguments)
    return isinstance(caught.value, fs.Error)


@needs_proc
@pytest.mark.parametrize("name", HUNGRY)
def test_what_the_system_would_grant_and_then_kill_for(name):
    def scenario():
        jitted, spare = fs.jit(HUNGRY[name], dynamic={"x": {0: "N"}}), host.spare_memory()
        np.testing.assert_equal(jitted(ones(99)), HUNGRY[name](ones(99)) if name != "scratch" else np.arange(33))
        limit(resource.RLIMIT_AS, mapped_bytes() + 512 * MIB)  # Should the check fail, the machine is still safe.
        assert is_refused(jitted, ones(spare // 10), match=r"They take at least [\d.,]+ GiB")

    in_child(scenario)


@needs_proc
@pytest.mark.parametrize("name", HUNGRY)
def test_a_limit_on_the_address_space(name):
    def scenario():
        jitted, x = fs.jit(HUNGRY[name], dynamic={"x": {0: "N"}}), ones(40 * MIB)
        expected = jitted(ones(99))
        runtime.empty_pool()
        with pytest.raises(MemoryError):  # At its first failure, glibc's malloc may map 64 MiB for another arena.
            np.empty(2**50)
        before = mapped_bytes()
        limit(resource.RLIMIT_AS, before + 400 * MIB)
        assert all(is_refused(jitted, x) for _ in range(20))
        runtime.empty_pool()
        assert mapped_bytes() < before + 32 * MIB
        np.testing.assert_equal(jitted(ones(99)), expected)

    in_child(scenario)


@needs_proc
def test_no_room_for_the_compiler_or_for_threads():
    def scenario():
        x = np.ones(2**20)
        total = fs.jit(np.sum).compile(x)
        threading.stack_size(1 << 30)
        limit(resource.RLIMIT_AS, mapped_bytes() + MIB)
        assert total(x) == 2**20
        assert is_refused(compile_one, 0.25)
        limit(resource.RLIMIT_AS, mapped_bytes() + 100 * MIB)
        compile_one(0.25)

    in_child(scenario)


def test_sizes_that_overflow(target):
    def cubed(x):
        return (x[:, None, None] + x[:, None] + x).ravel()

    assert is_refused(fs.jit(cubed, dynamic={"x": {0: "N"}}), ones(2**22))
    assert "too big" in refusal(fs.jit(cubed), ones(2**19), kind=MemoryError, line="x[:, None, None]")
    assert "too big" in refusal(fs.jit(cubed), ones(2**22), kind=ValueError, line="x[:, None, None]")


def test_a_size_that_overflows_in_a_value_that_is_never_stored():
    total = fs.jit(lambda x: (x[:, None, None] + x[:, None] + x).ravel().max(), dynamic={"x": {0: "N"}})
    assert total(ones(3)) == 3 and is_refused(total, ones(2**22))


def test_arrays_that_are_made_while_tracing_or_copied_for_a_call():
    def needs_values(x):
        return x + int(np.arange(2**50).cumsum()[5])

    def calls_numpy(x):
        return x + np.random.default_rng(0).random(2**50)[0]

    assert "8.00 PiB" in refusal(fs.jit(needs_values), np.ones(3), kind=MemoryError, line="np.arange")
    assert "8.00 PiB" in refusal(fs.jit(calls_numpy), np.ones(3), kind=MemoryError, line="default_rng")
    assert is_refused(fs.jit(lambda x: x[0], static="x"), ones(2**50))
    assert is_refused(fs.jit(lambda x: x[0] + 1), ones(2**50, ">f8"))


@pytest.mark.parametrize(
    "group, folder, limit_file, prefix",
    [("0::/a/b", "a", "memory.max", ""), ("4:memory:/a/b", "memory/a", "memory.limit_in_bytes", "total_")],
)
def test_spare_memory_heeds_the_cgroups(tmp_path, group, folder, limit_file, prefix):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 900 kB\nActive(anon): 60 kB\nInactive(anon): 40 kB\nSwapFree: 1 kB")
    write("proc/self/cgroup", group)
    write(f"sys/fs/cgroup/{folder}/b/{limit_file}", "max")
    assert host.spare_memory(tmp_path) == 801 * 1024
    write(f"sys/fs/cgroup/{folder}/{limit_file}", "5000")
    write(f"sys/fs/cgroup/{folder}/memory.stat", f"{prefix}active_anon 1000\n{prefix}active_file 3000")
    assert (host.total_memory(tmp_path), host.spare_memory(tmp_path)) == (5000, 4000 + 1024)
