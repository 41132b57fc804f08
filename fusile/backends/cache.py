"""The disk cache of object code. Whatever goes wrong with it costs a compile, and nothing more."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import ml_dtypes
import mlir._mlir_libs
import numpy as np
import platformdirs

from fusile.backends import trust
from fusile.errors import Error
from fusile.passes.target import Target

MAX_BYTES = 256 << 20
"""Unless `FUSILE_CACHE_SIZE` says otherwise."""

_SHELVES = "0123456789abcdef"
"""Entries are shelved by the first digit of their key. Each shelf has an equal share, and is quick to look through."""
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_ABANDONED_SECONDS = 60
_FEW_ENTRIES = 64
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _fingerprint(package: Path) -> bytes:
    """A digest of everything, besides a program and a target, that object code depends on."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {np.__version__} {ml_dtypes.__version__}".encode())
    # The bindings do not know their own version, so their library stands for it.
    for library in sorted(Path(mlir._mlir_libs.__file__).parent.glob("*CAPI*")):
        digest.update(f"{library.name} {library.stat().st_size} {library.stat().st_mtime_ns}".encode())
    for layer in ("dialects", "passes", "backends"):
        for path in sorted(path for pattern in ("*.py", "*.ll") for path in (package / layer).rglob(pattern)):
            with contextlib.suppress(OSError):  # Editors leave dangling links under such names.
                digest.update(os.fsencode(path.relative_to(package)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


# Taken on import, so that it describes the code that runs even if the files are then replaced.
_COMPILER = _fingerprint(Path(__file__).parents[1])


def key_of(source: str, target: Target) -> str:
    return hashlib.sha256(_COMPILER + f"{target!r}\n{source}".encode()).hexdigest()


def store(name: str, build: Callable[[], bytes], prunes: bool = True) -> bytes:
    """`fetch`, for an entry whose name says all that it depends on besides this compiler."""
    return fetch(hashlib.sha256(_COMPILER + name.encode()).hexdigest(), build, prunes)


def directory() -> Path:
    """Where this user's entries are. It is a folder of our own, so pruning never removes someone else's file."""
    root = os.path.expanduser(os.environ.get("FUSILE_CACHE_DIR") or platformdirs.user_cache_dir("fusile"))
    return Path(root, f"objects-{os.geteuid()}")


def max_bytes() -> int:
    text = os.environ.get("FUSILE_CACHE_SIZE", "").strip()
    if not text:
        return MAX_BYTES
    if match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.upper()):
        return int(float(match[1]) * _UNITS[match[2] or ""])
    raise Error(
        f"FUSILE_CACHE_SIZE is {text!r}, which is not a size.\n"
        "Fix: give it in bytes, or as in 500M or 2G. With 0 there is no disk cache."
    )


def fetch(key: str, build: Callable[[], bytes], prunes: bool = True) -> bytes:
    """The entry for `key`, which `build` makes if there is no sound one.

    Making room lists the folder. Entries that are small and bounded in number may leave that to the others, unless the
    cache is small too.
    """
    if not (limit := max_bytes()):
        return build()
    with contextlib.suppress(OSError), _opened() as folder:
        if code := _read(folder, key):
            return code
    code = build()
    share, size = limit // len(_SHELVES), len(code) + _CHECKSUM_BYTES
    with contextlib.suppress(OSError), _opened() as folder:
        if prunes or limit < MAX_BYTES:
            _make_room(folder, key, size if size <= share else 0, share)
        if size <= share:
            _write(folder, key, code)
    return code


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    """A descriptor of the folder, through which all access goes."""
    path = directory()
    if exposed := trust.exposed_part(os.fspath(path.absolute())):
        _warn_of(exposed)
        raise PermissionError(exposed)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not trust.is_private(folder):
            _warn_of(os.fspath(path))
            raise PermissionError(path)
        yield folder
    finally:
        os.close(folder)


@functools.cache
def _warn_of(path: str) -> None:
    warnings.warn(
        f"fusile is not using its disk cache, because another user could put machine code in it through {path}. "
        "Set FUSILE_CACHE_DIR to a folder that is yours alone, or let nobody else own or write that one.",
        stacklevel=1,
    )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _opener(folder: int) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)


def _read(folder: int, key: str) -> bytes | None:
    with open(key, "rb", opener=_opener(folder)) as file:
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        if not trust.is_private(file.fileno()) or checksum != _checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(file.fileno())  # Pruning goes by last use.
        return code


def _write(folder: int, key: str, code: bytes) -> None:
    draft = f"{key}.{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", opener=_opener(folder)) as file:
            file.write(_checksum(key, code) + code)
        os.replace(draft, key, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


def _make_room(folder: int, key: str, size: int, share: int) -> None:
    names = os.listdir(folder)
    for draft in (name for name in names if "." in name):
        # Its writer was killed. If it was only slow, it loses nothing but that entry.
        with contextlib.suppress(OSError):
            if draft.startswith(key) or time.time() - os.stat(draft, dir_fd=folder).st_mtime > _ABANDONED_SECONDS:
                os.unlink(draft, dir_fd=folder)
    # A shelf that is over its share shows that the limit was lowered. A few entries are as quick to look through.
    if _prune(folder, names, key[0], share - size) > share or len(names) <= _FEW_ENTRIES:
        for shelf in _SHELVES:
            _prune(folder, names, shelf, share)


def _prune(folder: int, names: list[str], shelf: str, room: int) -> int:
    """Keep the newest `room` bytes of a shelf, and return how many it held."""
    entries = []
    for name in names:
        if name.startswith(shelf):
            with contextlib.suppress(OSError):
                status = os.stat(name, dir_fd=folder)
                entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
    return sum(size for _, size, _ in entries)
