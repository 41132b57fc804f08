import subprocess
import sys

import numpy as np
import pytest

import fusile as fs

STEPS = 0


def test_fields_and_table():
    def layer(x, w, fn):
        return np.sort(x @ w, axis=fn)

    x, w = np.ones((20, 30), np.float32), np.ones((30, 40), np.float32)
    result = fs.benchmark(fs.jit(layer, dynamic={"x": {0: "B"}}), x, w, fn=0)
    assert result.name == "layer" and result.speedup == result.numpy_seconds / result.seconds
    assert [timed.kernel.kind for timed in result.kernels] == [k.kind for k in fs.jit(layer).compile(x, w, 0).kernels]
    product = result.kernels[0]
    assert product.gflop_per_second * product.seconds * 1e9 == pytest.approx(2 * 20 * 30 * 40)
    assert product.gb_per_second * product.seconds * 1e9 == pytest.approx(x.nbytes + w.nbytes + 20 * 40 * 4)
    assert all(word in str(result) for word in ("layer:", "NumPy", "GB/s", "GFLOP/s", "test_benchmark.py:"))


def test_every_call_starts_from_the_callers_data_and_leaves_it():
    captured = np.zeros(3)

    def step(x, state):
        global STEPS
        STEPS += 1
        x += 1
        captured[x[0]] += 1  # This is out of range unless x is put back.
        state["x"] = x * 2

    x, state = np.zeros(5, np.int64), {}
    assert fs.benchmark(step, x, state).kernels
    assert not x.any() and not captured.any() and state == {} and STEPS == 0


def test_an_exception_passes_and_leaves_the_data():
    def function(x, index):
        x += 1
        return x[index]

    x = np.zeros(3)
    with pytest.raises(IndexError):
        fs.benchmark(function, x, np.array([7]))
    assert not x.any()


def test_a_function_with_no_kernel():
    result = fs.benchmark(lambda x: x.T, np.ones((2, 3)))
    assert result.kernels == () and len(str(result).splitlines()) == 1


def test_importing_fusile_leaves_the_tools_alone():
    code = "import sys, fusile; assert not {'rich', 'fusile.tools'} & set(sys.modules); from fusile import *; check"
    subprocess.run([sys.executable, "-c", code], check=True)
