"""The disk cache of object code. Whatever goes wrong with it costs a compile, and nothing more."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import ml_dtypes
import mlir._mlir_libs
import numpy as np
import platformdirs

from fusile.passes.target import Target

MAX_BYTES = 256 << 20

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


def fetch(key: str, build: Callable[[], bytes], prunes: bool = True) -> bytes:
    """The entry for `key`, which `build` makes if there is no sound one.

    Making room lists the folder, which entries that are small and bounded in number may leave to the others.
    """
    with contextlib.suppress(OSError), _opened() as folder:
        if code := _read(folder, key):
            return code
    code = build()
    with contextlib.suppress(OSError), _opened() as folder:
        if prunes:
            _prune(folder, key[0], MAX_BYTES // 16 - len(code) - _CHECKSUM_BYTES)
        _write(folder, key, code)
    return code


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    """A descriptor of the folder. All access goes through it, so nobody can swap the folder once it is checked."""
    path = directory()
    path.mkdir(0o700, parents=True, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(folder):
            _warn_of(path)
            raise PermissionError(path)
        yield folder
    finally:
        os.close(folder)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_of(path: Path) -> None:
    warnings.warn(
        f"fusile is not using its disk cache, because another user could write machine code to {path}. "
        "Remove that folder, or set FUSILE_CACHE_DIR to another.",
        stacklevel=1,
    )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _opener(folder: int) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)


def _read(folder: int, key: str) -> bytes | None:
    with open(key, "rb", opener=_opener(folder)) as file:
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        if not _is_private(file.fileno()) or checksum != _checksum(key, code):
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


def _prune(folder: int, digit: str, room: int) -> None:
    """Keep the newest `room` bytes of the entries that start with `digit`: a sixteenth is quick to look through."""
    entries = []
    for name in os.listdir(folder):
        if name.startswith(digit):
            with contextlib.suppress(OSError):
                status = os.stat(name, dir_fd=folder)
                entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
