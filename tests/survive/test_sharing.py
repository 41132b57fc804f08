"""Threads and processes that share functions and a disk cache, and what can happen to that cache's folder."""

import os
import resource
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile as fs
from fusile.backends import cache, trust
from fusile.backends.cpu import objects
from tests.survive.processes import Child, compile_one, in_child, limit

is_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
SOMEONE = 54321


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    compile_one(-1)  # The runtime's own entry is not to be counted.
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "home" / "cache"))
    return tmp_path / "home" / "cache"


def entries():
    return sorted(cache.directory().iterdir())


def compiles(number):
    """Whether the function has to be compiled, and not just loaded."""
    calls, generate = [], objects.generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "generate", lambda *arguments: calls.append(None) or generate(*arguments))
        compile_one(number)
    return bool(calls)


@pytest.mark.parametrize("rounds", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_eight_threads_compile_and_call(rounds):
    barrier = threading.Barrier(8)
    shared, slope = fs.jit(lambda x, k: (x * k).sum(-1)), fs.grad(lambda x: (x * x).sum())

    def work(thread):
        for turn in range(rounds):
            barrier.wait(120)
            compile_one(8 * turn + thread // 2)
            x = np.full((2 + thread, 40_000), thread + turn, np.float64)
            for k in range(10):
                assert shared(x, k).tolist() == [40_000 * k * (thread + turn)] * len(x)
            assert slope(x[0, : 2 + turn]).tolist() == [2 * (thread + turn)] * (2 + turn)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(8)))


def test_processes_compile_into_one_cache():
    for child in [Child(lambda n=n: [compile_one(k) for k in (0, 1 + n % 2, 3)]) for n in range(4)]:
        child.wait()
    assert len(entries()) == 4 and not any(map(compiles, range(4)))


def test_a_writer_that_is_killed_leaves_no_entry_and_no_lasting_litter():
    def killed(number):
        def die(draft, *_, src_dir_fd, **__):
            os.truncate(cache.directory() / draft, 100)
            os.kill(os.getpid(), signal.SIGKILL)

        os.replace = die
        compile_one(number)

    for number in (0, 0, 1):
        Child(killed, number).wait(-signal.SIGKILL)
    assert [bool(path.suffix) for path in entries()] == [True, True]
    for path in entries():
        os.utime(path, (0, 0))
    assert [compiles(0), compiles(0)] == [True, False]
    assert [path.suffix for path in entries()] == [""]


def on_a_full_disk(dumps):
    assert [compiles(0), compiles(0)] == [True, True] and entries() == []
    os.environ["FUSILE_DUMP"] = str(dumps)
    with pytest.raises(fs.Error, match="FUSILE_DUMP names a folder that cannot be written"):
        compile_one(0)
    assert all(path.read_text().rstrip().endswith(("}", ")")) for path in dumps.glob("*/*"))
    del os.environ["FUSILE_DUMP"]
    compile_one(1)


def test_files_that_cannot_grow(tmp_path):
    def scenario():
        limit(resource.RLIMIT_FSIZE, 1000)
        try:
            on_a_full_disk(tmp_path / "dumps")
        finally:
            limit(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
        assert [compiles(0), compiles(0)] == [True, False]

    in_child(scenario)


@pytest.mark.slow
def test_a_full_file_system(root):
    root.mkdir(0o700, parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=700", "tmpfs", root]).returncode:
        pytest.skip("needs the right to mount a file system")
    try:
        (root / "filler").write_bytes(bytes(64 << 10))
        in_child(on_a_full_disk, root / "dumps")
        (root / "filler").unlink()
        assert [compiles(0), compiles(0)] == [True, False]
    finally:
        subprocess.run(["umount", root], check=True)


def test_the_cache_stays_within_the_size_that_is_set(monkeypatch):
    def fill(names, size):
        for name in names:
            assert cache.store(str(name), lambda: bytes(size), prunes=name % 2 == 0) == bytes(size)
        return sum(path.stat().st_size for path in entries())

    assert fill(range(200), 1000) > 200_000
    monkeypatch.setenv("FUSILE_CACHE_SIZE", "64K")
    assert fill([200], 1000) <= 64 << 10
    assert 32 << 10 < fill(range(300, 500), 1000) <= 64 << 10
    assert fill(range(500, 520), 100_000) <= 64 << 10


def test_a_size_of_zero_turns_the_cache_off(monkeypatch, root):
    monkeypatch.setenv("FUSILE_CACHE_SIZE", "0")
    assert compiles(0) and compiles(0) and not root.exists()


def test_how_a_size_is_spelled(monkeypatch):
    for text, size in {"": 256 << 20, "1000": 1000, "500m": 500 << 20, "1.5 GiB": 3 << 29, "2GB": 2 << 30}.items():
        monkeypatch.setenv("FUSILE_CACHE_SIZE", text)
        assert cache.max_bytes() == size
    for text in ("-1", "lots", "1e9", "G"):
        monkeypatch.setenv("FUSILE_CACHE_SIZE", text)
        with pytest.raises(fs.Error, match="FUSILE_CACHE_SIZE"):
            compile_one(0)


def is_refused(through):
    with pytest.warns(UserWarning, match="another user") as warned:
        return compiles(0) and f"through {through}. " in str(warned[0].message)


@pytest.mark.parametrize("level", range(3))
def test_no_code_is_loaded_from_under_a_folder_that_others_can_write(level):
    compile_one(0)
    folder = [cache.directory(), *cache.directory().parents][level]
    folder.chmod(0o777)
    assert is_refused(folder)
    folder.chmod(0o1777)
    assert compiles(0) == (level == 0)


def test_a_group_may_write_a_parent_only_if_it_is_the_users_own(monkeypatch, root):
    compile_one(0)
    root.chmod(0o775)
    monkeypatch.setattr(trust, "_is_personal", lambda group: True)
    assert not compiles(0)
    monkeypatch.setattr(trust, "_is_personal", lambda group: False)
    assert is_refused(root)


def test_links_are_followed_only_through_safe_folders(root, tmp_path):
    compile_one(0)
    (tmp_path / "elsewhere").mkdir(0o700)
    root.rename(tmp_path / "elsewhere" / "moved")
    root.symlink_to("../elsewhere/moved")
    assert not compiles(0)
    (tmp_path / "elsewhere").chmod(0o777)
    assert is_refused(root.parent / ".." / "elsewhere")
    root.unlink()
    root.symlink_to(root)
    assert compiles(0)


def test_an_entry_that_is_a_link_or_that_others_can_write_is_replaced(tmp_path):
    compile_one(0)
    (entry,) = entries()
    entry.chmod(0o666)
    assert [compiles(0), compiles(0)] == [True, False]
    entry.symlink_to(entry.rename(tmp_path / "entry"))
    assert [compiles(0), compiles(0)] == [True, False]


@is_root
def test_what_another_user_owns_is_not_used(root, tmp_path):
    compile_one(0)
    os.chown(*entries(), SOMEONE, -1)
    assert [compiles(0), compiles(0)] == [True, False]
    root.symlink_to(root.rename(tmp_path / "moved"))
    for path in (root, root.parent):
        os.lchown(path, SOMEONE, -1)
        assert is_refused(path)
