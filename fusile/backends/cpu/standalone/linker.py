"""From an object file to a shared library: the one step that needs a tool of the system's."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusile.backends.cpu import runtime
from fusile.errors import Error
from fusile.passes.target import CpuTarget

_DRIVERS, _LINKERS = ("cc", "gcc", "clang"), ("ld", "ld.bfd", "ld.gold", "ld.lld")
_OPTIONS = ("-Bsymbolic", "--as-needed", "--eh-frame-hdr", "-z", "defs", "-z", "text", "-z", "relro", "-z", "now")
_LIBRARIES = ("-lm", "-lpthread", "-lc")
_INSTALLED_LIBRARIES = ("-l:libm.so.6", "-l:libpthread.so.0", "-l:libc.so.6")
"""What a machine has without the C library's development files."""


class LinkError(Error):
    """The shared library could not be made. The object file is as it was."""


def link(object_path: str | os.PathLike[str], library_path: str | os.PathLike[str], target: CpuTarget) -> None:
    """Try `$CC`, the C compilers and then the bare linkers. The library appears whole, or not at all."""
    source, library = Path(object_path).absolute(), Path(library_path).absolute()
    machine, failures = runtime.machine_of(target), []
    with tempfile.TemporaryDirectory(prefix=".linking-", dir=library.parent) as folder:
        output = Path(folder, library.name)
        for command in _commands(machine, source, output):
            if (failure := _run(command, output)) is None:
                output.replace(library)
                return
            failures.append(failure)
    library.unlink(missing_ok=True)  # An earlier one would not match the new object and header.
    package = "gcc" if _is_native(machine) else f"gcc-{machine.replace('_', '-')}-linux-gnu"
    names = ", ".join(_named(machine, (*_DRIVERS, _LINKERS[0])))
    cause = failures[0] if failures else f"no linker was found on the PATH (one of {names})."
    raise LinkError(
        f"{library.name} could not be made, because {cause}\nThe object file {source} and its header are complete.\n"
        f"Fix: install a linker (as in `apt install {package}`) or name one in CC, or link on the machine that will "
        f"run it: {shlex.join(['cc', '-shared', source.name, '-o', library.name, '-lm', '-lpthread'])}"
    )


def _commands(machine: str, source: Path, output: Path) -> Iterator[list[str]]:
    files, options = ["-shared", "-o", str(output), str(source)], [*_OPTIONS, "-soname", output.name]
    drivers = [[name] for name in _named(machine, _DRIVERS)]
    if not _is_native(machine):
        drivers.append(["clang", f"--target={machine}-linux-gnu", "-fuse-ld=lld"])
    with contextlib.suppress(ValueError):
        drivers.insert(0, shlex.split(os.environ.get("CC", "")))
    for driver in drivers:
        if driver and shutil.which(driver[0]):
            yield [*driver, *files, *(word for option in options for word in ("-Xlinker", option)), *_LIBRARIES]
    for linker in filter(shutil.which, _named(machine, _LINKERS)):
        for libraries in (_LIBRARIES, _INSTALLED_LIBRARIES):
            yield [linker, *files, *options, *libraries]


def _named(machine: str, tools: tuple[str, ...]) -> list[str]:
    if _is_native(machine):
        return list(tools)
    prefixes = [f"{machine}-{vendor}linux-gnu-" for vendor in ("", "unknown-", "none-")]
    return [prefix + tool for prefix in prefixes for tool in tools if tool in ("gcc", "ld")]


def _is_native(machine: str) -> bool:
    return sys.platform == "linux" and platform.machine() == machine


def _run(command: list[str], output: Path) -> str | None:
    """Why it made no library, if it did not."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"the linker {command[0]} could not be run: {error.strerror}."
    if done.returncode == 0 and output.exists():
        return None
    output.unlink(missing_ok=True)
    said = "".join(f"\n    {line}" for line in (done.stderr or done.stdout).splitlines()[:10])
    return f"the linker {command[0]} failed with status {done.returncode}{':' if said else '.'}{said}"
