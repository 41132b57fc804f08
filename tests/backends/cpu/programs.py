"""Programs for testing the runtime alone: a declared signature, and a `main` written in LLVM IR."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from fusile.backends.cpu import llvm
from fusile.backends.cpu.host import host_target
from fusile.backends.cpu.launcher import Launcher, Signature
from fusile.dialects.types import TensorType, contiguous_strides

# Copies as many bytes as its first buffer says from the second buffer to the last, which is buffer LAST.
COPY = """
declare ptr @memcpy(ptr, ptr, i64)
define i64 @main(ptr %call, ptr %buffers, ptr %symbols) {
  %count_place = load ptr, ptr %buffers
  %count = load i64, ptr %count_place
  %from_place = getelementptr ptr, ptr %buffers, i64 1
  %from = load ptr, ptr %from_place
  %to_place = getelementptr ptr, ptr %buffers, i64 LAST
  %to = load ptr, ptr %to_place
  call ptr @memcpy(ptr %to, ptr %from, i64 %count)
  ret i64 0
}"""

NOTHING = "define i64 @main(ptr %call, ptr %buffers, ptr %symbols) { ret i64 0 }"


def tensor(dtype, *shape):
    return TensorType(shape, np.dtype(dtype))


@functools.cache
def object_code(source):
    return llvm.to_object(source, host_target())


def program(source, arguments=(), results=(), strides=None, written=(), symbols=(), is_tiny=False):
    strides = strides or [contiguous_strides(argument.shape) for argument in arguments]
    return Launcher(object_code(source), Signature(arguments, strides, frozenset(written), results, symbols, is_tiny))


def run_python(source, **environment):
    """What a script prints, in a fresh process."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
