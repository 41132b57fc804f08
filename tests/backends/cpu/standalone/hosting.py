"""Builds a library of some functions, and calls them from `host.c`."""

import io
import math
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import runtime, standalone
from fusile.dialects import sizes


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def valgrind():
    return [tool("valgrind"), "-q", "--error-exitcode=9", "--leak-check=full"]


def build_host(folder, machine=None):
    """The command that runs the host, for this machine or under qemu."""
    path, is_native = folder / "host", machine in (None, platform.machine())
    compiler = tool("gcc" if is_native else f"{machine}-linux-gnu-gcc")
    subprocess.run([compiler, Path(__file__).with_name("host.c"), "-o", path, "-pthread", "-ldl", "-lm"], check=True)
    return [path] if is_native else [tool(f"qemu-{machine}"), "-L", f"/usr/{machine}-linux-gnu", path]


class Library:
    """`cases` maps a name to a function and its arguments. `specs` has the types for those with symbolic sizes."""

    def __init__(self, folder, cpu, cases, specs=None):
        self.cases, self.target = cases, standalone.target_named(cpu)
        traced_for = f"cpu:{standalone.instruction_set(self.target).split()[0]}" if cpu else "cpu"
        self.programs = {
            name: fs.jit(function).compile(*(specs or {}).get(name, arguments), target=traced_for)
            for name, (function, *arguments) in cases.items()
        }
        compiled = {f"program{n}": program._compiled for n, program in enumerate(self.programs.values())}
        self.signatures = {name: each.object_code(self.target)[2] for name, each in zip(cases, compiled.values())}
        source = "".join(f"declare i64 @{name}(ptr, ptr, ptr)\n" for name in compiled)
        source += f"@programs = constant [{len(cases)} x ptr] [{', '.join(f'ptr @{name}' for name in compiled)}]"
        self.object, self.path = folder / f"{cpu}.o", folder / f"lib{cpu}.so"
        self.object.write_bytes(standalone.build_object(compiled, self.target, [source], ["programs"]))
        if runtime.machine_of(self.target) == platform.machine():
            tool("cc")
        standalone.link(self.object, self.path, self.target)

    def operands(self, name):
        """The arrays and then the symbols that the frontend launches the case with."""

        def stop(*operands):
            raise _Launched(*operands)

        with pytest.raises(_Launched) as launched:
            self.programs[name]._run(self.cases[name][1:], {}, stop)
        return launched.value.args

    def run(self, host, scenario="once", calls=None, **environment):
        """For each time that the host made the calls, each one's results or else its status and detail; and stderr."""
        calls = calls or [(name, self.operands(name)) for name in self.cases]
        requests = [_Request(list(self.cases).index(name), self.signatures[name], given) for name, given in calls]
        done = subprocess.run(
            [*host, self.path, scenario],
            input=_words(len(calls)) + b"".join(request.encoded for request in requests),
            capture_output=True,
            env=os.environ | {"FUSILE_THREADS": "3"} | environment,
        )
        assert done.returncode == 0, done.stderr.decode()
        stream, rounds = io.BytesIO(done.stdout), []
        while stream.tell() < len(done.stdout):
            rounds.append([request.read_answer(stream) for request in requests])
        return rounds, done.stderr.decode()

    def results(self, answers):
        """What each function returns, given what its launch did."""
        return {
            name: self.programs[name]._run(arguments, {}, lambda *_, answer=answer: answer)
            for (name, (_, *arguments)), answer in zip(self.cases.items(), answers, strict=True)
        }


class _Launched(BaseException):
    pass


class _Request:
    def __init__(self, number, signature, operands):
        arrays = [np.asarray(array, type_.dtype).tobytes() for array, type_ in zip(operands, signature.arguments)]
        symbols = dict(zip(signature.symbols, operands[len(arrays) :], strict=True))
        self._skipped = sum(map(len, arrays))
        self._results = [([sizes.evaluate(n, symbols) for n in shape], dtype) for shape, dtype in signature.results]
        # A call with absurd sizes is refused before it looks at a buffer.
        counts = [*map(len, arrays), *(math.prod(shape) * dtype.itemsize % 2**30 for shape, dtype in self._results)]
        head = _words(number, len(symbols), *symbols.values(), len(arrays), len(counts), *counts)
        self.encoded = head + b"".join(arrays)

    def read_answer(self, stream):
        status, detail = struct.unpack("2q", stream.read(16))
        if status:
            return {"status": status, "detail": detail}
        stream.read(self._skipped)
        return tuple(
            np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            for shape, dtype in self._results
        )


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def assert_close(result, expected, name=""):
    """Floats agree to the rounding of a long sum, relative to the largest finite value."""
    for ours, theirs in zip(fs.tree.leaves(result), fs.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if ours.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs, name)
        else:
            digits = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "complex64": 2e-5}.get(ours.dtype.name, 1e-12)
            ours, theirs = (x.astype(np.result_type(x.dtype, np.float64)) for x in (ours, theirs))
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=digits * largest, err_msg=name)
