"""Runs the LLVM IR that Triton makes for an AMD GPU on this CPU, a thread at a time.

The interpreter cannot see what Triton's own analyses assume. This can, for maps that need no GPU instruction.
"""

import ctypes
import re

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host, llvm
from fusile.backends.triton import report
from fusile.backends.triton.runtime.architectures import architecture_named
from tests.oracle import define

pytest.importorskip("triton")

TARGET = "rocm:gfx942"
LENGTH = 1 << 19
"""Enough for each thread to have several adjacent elements."""
_CALL = r"(?:tail )?call [^@\n]*@llvm\.amdgcn\."


def for_the_host(text):
    """The kernel as a function `run` that takes its thread's and its program's numbers last; its pointer count."""
    parameters, body = re.search(r"^define [^\n]*@kernel\w*\((.*?)\n(.*?)^}", text, re.S | re.M).groups()
    body = re.sub(r" addrspace\(1\)|, !\S+ !\d+| #\d+", "", body)
    body = re.sub(_CALL + r"workitem\.id\.x.*", "add i32 %thread, 0", body)
    body = re.sub(_CALL + r"workgroup\.id\.x.*", "add i32 %program, 0", body)
    body = re.sub(_CALL + r"readfirstlane\.i32\(i32 (%\d+)\).*", r"add i32 \1, 0", body)
    assert "amdgcn" not in body and "addrspace" not in body
    pointers = [f"ptr %{number}" for number in range(parameters.count("%"))]
    declarations = [re.sub(r" #\d+", "", line) for line in re.findall(r"^declare (?!.*amdgcn).*", text, re.M)]
    function = f"define void @run({', '.join(pointers)}, i32 %thread, i32 %program) {{\n{body}}}"
    return "\n".join([function, *declarations]), len(pointers)


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        ("x + (np.arange(n, dtype=x.dtype) - 64) % 8", "i4"),
        ("x + (np.arange(n) - 64) % -24 + (np.arange(n) - 64) // 8", "i8"),
        ("x + (np.fmod(np.arange(n, dtype=x.dtype) - 64, 8) < 0)", "i4"),
        ("x + np.arange(n).astype(x.dtype) % 16 + np.arange(n).astype(x.dtype) // 16", "i1"),
        ("np.pad(x.reshape(-1, 8)[:, :4].ravel(), 64)", "i4"),
        ("np.roll(x.reshape(-1, 64), 8, 1)", "i4"),
    ],
)
def test_integers_that_count_up_through_zero(code, dtype, monkeypatch):
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    function, x = define(f"n = len(x); {code}", "x"), np.arange(LENGTH).astype(dtype)
    plan = fs.jit(function).compile(x, target=TARGET)._compiled.plan
    ((variant, binary),) = report.chosen(plan, architecture_named(TARGET))
    text, count = for_the_host(binary.texts["llvm-ir"])
    library = llvm.Library(llvm.to_object(text, host.host_target()), ["run"], {})
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count, ctypes.c_int, ctypes.c_int)(library["run"])

    expected = function(x)
    arrays = {"argument": x, "result": np.zeros_like(expected, order="C")}
    pointers = [arrays[place.space].ctypes.data + place.offset for place in plan.steps[0].buffers]
    pointers += [None] * (count - len(pointers))
    for program in range(variant.kernel.grid(variant.config, {})):
        for thread in range(binary.threads):
            run(*pointers, thread, program)
    np.testing.assert_array_equal(arrays["result"], expected)
