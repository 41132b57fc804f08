"""The time from starting `fusile generate` to its first token, and the memory that it takes."""

from __future__ import annotations

import mmap
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import fusile as fs

_PROMPT, _NEW_TOKENS = "The three most useful things that a compiler can tell you are", 32

# A child's `ru_maxrss` starts from its parent's peak, so the command itself tells its own.
_COMMAND = """
import sys
from fusile.tools.cli import main
status = main()
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


class Start(NamedTuple):
    cold_seconds: float
    warm_seconds: float
    cold_bytes: int
    """The peak of the whole process's resident memory."""
    warm_bytes: int
    weight_bytes: int
    import_bytes: int
    """What a process takes that only imports fusile."""


def measure(name: str, rounds: int) -> Start:
    """The model is downloaded first, and its file is in the system's cache."""
    weights = sum(array.nbytes for array in fs.nn.arrays(fs.models.from_pretrained(name)).values())
    with tempfile.TemporaryDirectory(prefix="fusile-bench-") as cache:
        (cold_seconds, cold_bytes), *warm = (_generate(name, cache) for _ in range(1 + rounds))
    warm_seconds, warm_bytes = min(warm)
    return Start(cold_seconds, warm_seconds, cold_bytes, warm_bytes, weights, _import_bytes())


def _import_bytes() -> int:
    code = "import fusile; print(open('/proc/self/statm').read().split()[1])"
    return int(subprocess.check_output([sys.executable, "-c", code])) * mmap.PAGESIZE


def _generate(name: str, cache: str) -> tuple[float, int]:
    command = [sys.executable, "-c", _COMMAND, "generate", name, _PROMPT, "--max-new-tokens", str(_NEW_TOKENS)]
    before = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"FUSILE_CACHE_DIR": cache}) as process:
        assert process.stdout
        output = b""
        while _PROMPT.encode().startswith(output) and (byte := process.stdout.read(1)):
            output += byte
        seconds = time.perf_counter() - before
        output = process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"fusile generate ended with the status {process.returncode}")
    return seconds, int(output.split()[-2]) * 1024
