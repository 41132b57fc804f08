import dataclasses
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusile.backends import cache
from fusile.passes.target import NAMED_TARGETS

TARGET = NAMED_TARGETS["cpu:avx2"]
KEY = cache.key_of("a program", TARGET)


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(built, key=KEY):
    return cache.fetch(key, lambda: built)


def test_an_entry_is_built_once():
    assert [fetch(b"first"), fetch(b"second")] == [b"first", b"first"]


def test_the_key_covers_the_program_the_target_and_the_compiler(tmp_path):
    others = cache.key_of("another", TARGET), cache.key_of("a program", dataclasses.replace(TARGET, cores=64))
    assert KEY not in others
    (tmp_path / "passes" / "deep").mkdir(parents=True)
    prints = {cache._fingerprint(tmp_path)}
    for name, text in [("a.py", "1"), ("a.py", "2"), ("deep/b.ll", "")]:
        (tmp_path / "passes" / name).write_text(text)
        prints.add(cache._fingerprint(tmp_path))
    assert len(prints) == 4


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?", bytes.swapcase])
def test_a_damaged_entry_is_replaced(damage):
    fetch(b"first")
    path = cache.directory() / KEY
    path.write_bytes(damage(path.read_bytes()))
    assert [fetch(b"second"), fetch(b"third")] == [b"second", b"second"]


def test_an_entry_under_another_name_is_not_used():
    fetch(b"first", "other")
    (cache.directory() / "other").rename(cache.directory() / KEY)
    assert fetch(b"second") == b"second"


def test_a_folder_that_cannot_be_made_costs_only_the_build(root):
    root.write_text("a file is in the way")
    assert [fetch(b"first"), fetch(b"second")] == [b"first", b"second"]


def test_a_full_disk_leaves_nothing_behind(monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert fetch(b"first") == b"first"
    assert list(cache.directory().iterdir()) == []


def test_an_error_of_the_build_is_not_swallowed():
    with pytest.raises(FileNotFoundError):
        cache.fetch(KEY, (cache.directory() / "missing").read_bytes)


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_is_not_used(mode):
    fetch(b"first")
    cache.directory().chmod(mode)
    with pytest.warns(UserWarning, match="another user"):
        assert fetch(b"second") == b"second"


def test_another_users_folder_is_not_used(monkeypatch):
    fetch(b"first")
    ours, someone = cache.directory(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone)
    ours.rename(cache.directory())
    with pytest.warns(UserWarning, match="another user"):
        assert fetch(b"second") == b"second"


def test_the_least_recently_used_entries_go_first(monkeypatch, root):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 3500)
    for age, key in enumerate(["a0", "a1", "a2"]):
        fetch(bytes(1000), key)
        os.utime(cache.directory() / key, (age, age))
    (root / "a-file-of-the-user").write_bytes(bytes(10000))
    fetch(b"unused", "a0")
    fetch(bytes(1000), "a3")
    assert sorted(path.name for path in cache.directory().iterdir()) == ["a0", "a2", "a3"]
    assert (root / "a-file-of-the-user").exists()


def test_writers_may_race():
    code = bytes(range(256)) * 1000
    with ThreadPoolExecutor(8) as executor:
        assert set(executor.map(fetch, [code] * 64)) == {code}
    assert [path.name for path in cache.directory().iterdir()] == [KEY]
